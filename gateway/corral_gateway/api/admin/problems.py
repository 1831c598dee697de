"""The pool's problems, as sentences for someone on call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from corral_gateway.api.admin.schemas import QueueStatus, ServerStatus
from corral_gateway.inventory.inventory import Inventory
from corral_pool.report import Report
from corral_pool.snapshot import Endpoint

_LONG_WAIT_MS = 10_000
_NEARLY_FULL = 0.8
_MOST_NAMES = 5


def find_problems(
    inventory: Inventory,
    own_problems: Iterable[str],
    report: Report,
    servers: Sequence[ServerStatus],
    queues: Sequence[QueueStatus],
) -> Iterator[str]:
    """One replica's problems, worst first. Those with one cause share a sentence, to keep an outage short."""
    if (snapshot := inventory.snapshot) is None:
        yield "The gateway has no config yet"
        return
    yield from own_problems
    if not snapshot.endpoints:
        yield "The pool has no endpoints"
    yield from _unhealthy(servers)
    if empty := [e.name for e in snapshot.endpoints if not (e.servers or _may_be_empty(e))]:
        yield f"Endpoints with no servers: {some_of(empty)}"
    unserved = {
        served_model.name
        for served_model in inventory.catalog.values()
        if not any(server.health != "down" and not server.endpoint.drain for server in served_model.servers)
        and not (served_model.may_sleep or served_model.on_demand)
    }
    if unserved:
        yield f"No server can run: {some_of(sorted(unserved))}"
    if missing := sorted({model for route in report.routes for model in route.missing}):
        yield f"Routes name models that no server has: {some_of(missing)}"
    for queue in sorted(queues, key=lambda queue: -queue.longest_wait_ms):
        if queue.longest_wait_ms >= _LONG_WAIT_MS or queue.waiting >= _NEARLY_FULL * queue.limit:
            seconds = queue.longest_wait_ms // 1000
            yield f"Queue {queue.name}: {queue.waiting} of {queue.limit} waiting, for up to {seconds} s"
    if report.mixed_digests:
        yield f"Servers hold different content for: {some_of(report.mixed_digests)}"


def _may_be_empty(endpoint: Endpoint) -> bool:
    return endpoint.optional or endpoint.drain or endpoint.scales_to_zero


def _unhealthy(servers: Sequence[ServerStatus]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for server in servers:
        if server.state in ("down", "degraded"):
            title = f"{server.endpoint}/{server.name}"
            by_cause[server.state, server.problem or server.degraded].append(title)
    for (state, cause), titles in by_cause.items():
        if len(titles) == 1:
            yield f"{titles[0]} is {state}: {cause}"
        else:
            yield f"{len(titles)} servers are {state} ({cause}): {some_of(titles)}"


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
