"""Turns an endpoint's servers, the gateways' reports and the pulls into what the decision takes. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from corral_operator.model_status import Pulls
from corral_operator.reports import Reading
from corral_operator.scaling.decision import Observation, Victim
from corral_pool.names import model_key
from corral_pool.report import ServerReport
from corral_pool.snapshot import Endpoint, Server, Snapshot

_DESCRIBE_SECONDS = 60.0  # a stored model with no details by then has none that fit into the snapshot


@dataclass(frozen=True)
class Order:
    """Which Pods a StatefulSet removes. A Deployment's are not known."""

    surplus: tuple[Server, ...] = ()  # beyond the replicas, and not terminating yet
    victim: Server | None = None  # the next


def removal_order(endpoint: Endpoint, replicas: int) -> Order:
    if not endpoint.scale or endpoint.scale.kind != "StatefulSet":
        return Order()
    pattern = re.compile(re.escape(endpoint.scale.name) + "-([0-9]{1,10})")
    pods = {int(found[1]): server for server in endpoint.servers if (found := pattern.fullmatch(server.name))}
    # The subresource does not show `ordinals.start`, but that is at most the lowest ordinal there is.
    end = min(pods, default=0) + replicas
    running = sorted(ordinal for ordinal, server in pods.items() if not server.terminating)
    last = [ordinal for ordinal in running if replicas - 1 <= ordinal < end]
    surplus = tuple(pods[ordinal] for ordinal in running if ordinal >= end)
    return Order(surplus, pods[last[-1]] if last else None)


def observe(
    endpoint: Endpoint,
    replicas: int,
    readings: Sequence[Reading],
    pulls: Pulls,
    drained: Server | None,
    unstored: bool,
) -> Observation:
    """`drained` is the server that the current snapshot drains for the last decision."""
    order = removal_order(endpoint, replicas)
    up = {report.name for report in up_servers(endpoint, readings)}
    staying = [each for each in endpoint.servers if not each.terminating and each not in order.surplus]
    serving = [server for server in staying if server.name in up and endpoint.counts_as_ready(server)]
    victim = None
    if order.victim:
        is_confirmed = all(_confirms(reading, endpoint.name, order.victim.name) for reading in readings)
        victim = Victim(order.victim in serving, order.victim == drained and is_confirmed)
    return Observation(
        replicas,
        len(serving),
        [reading.report.demand.get(endpoint.name) if reading.report else None for reading in readings],
        victim,
        pulling=any(
            # A pull waits for ever on a server that is down, or whose endpoint drains.
            pull.state == "Pulling" or (pull.state == "Waiting" and server.name in up and not endpoint.drain)
            for server in staying
            for pull in pulls(endpoint.name, server.name) or ()
        ),
        unstored=unstored,
    )


def up_servers(endpoint: Endpoint, readings: Sequence[Reading]) -> list[ServerReport]:
    reports = (server for reading in readings if reading.report for server in reading.report.servers)
    return [server for server in reports if server.endpoint == endpoint.name and server.health == "up"]


def _confirms(reading: Reading, endpoint: str, server: str) -> bool:
    reports = reading.report.servers if reading.report and reading.is_current else ()
    return any(report.drained and (report.endpoint, report.name) == (endpoint, server) for report in reports)


class StoredModels:
    """Remembers when each declared model was first seen on a server."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def any_unstored(
        self, endpoint: Endpoint, snapshot: Snapshot, up: Sequence[ServerReport], now: float
    ) -> bool:
        """Whether a server must run for a declared model to be pulled and described."""
        described = {details.name for details in snapshot.model_details}
        awaited = {model_key(model.name) for model in endpoint.models if not model.problem} - described
        held = {model_key(model) for server in up for model in server.models} if awaited else set()
        self._since = {name: self._since.get(name, now) for name in awaited & {*held, *self._since}}
        return not endpoint.drain and any(
            now - self._since.get(name, now) < _DESCRIBE_SECONDS for name in awaited
        )
