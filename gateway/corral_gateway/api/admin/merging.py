"""Adding up what each replica has seen into what the pool has, and saying how much of it that is. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from corral_gateway.api.admin.problems import some_of
from corral_gateway.api.admin.schemas import (
    MOST_LISTED,
    MOST_SLOW,
    Activity,
    CallerStatus,
    Plots,
    QueueStatus,
    ReplicaActivity,
    RequestStatus,
    RunningStatus,
    StepTotals,
)
from corral_gateway.telemetry.history import STEP

_Request = TypeVar("_Request", RequestStatus, RunningStatus)
_Named = TypeVar("_Named", QueueStatus, CallerStatus)


def merge(replicas: Sequence[ReplicaActivity]) -> Activity:
    hosts = Counter(replica.host for replica in replicas)
    names = [r.host if hosts[r.host] == 1 else f"{r.host}:{r.port}" for r in replicas]
    callers = _callers(caller for replica in replicas for caller in replica.callers)
    problems = [*_problems(names, replicas)]
    if failures := sum(replica.failures for replica in replicas):
        requests = sum(caller.requests for caller in callers)
        problems.append(f"{failures:,} of {requests:,} requests failed in the last 5 minutes")
    slowest = _with_replica(names, (replica.slowest for replica in replicas))
    running = _with_replica(names, (replica.running for replica in replicas))
    latest = _with_replica(names, (replica.latest for replica in replicas))
    return Activity(
        replicas=sorted(names),
        problems=problems,
        queues=_queues(queue for replica in replicas for queue in replica.queues),
        callers=callers,
        plots=_plots([*zip(*(reversed(replica.steps) for replica in replicas), strict=False)][::-1]),
        slowest=sorted(slowest, key=lambda request: -request.total_ms)[:MOST_SLOW],
        running=sorted(running, key=lambda request: -request.age_ms)[:MOST_LISTED],
        running_count=sum(replica.running_count for replica in replicas),
        latest=sorted(latest, key=lambda request: -request.time)[:MOST_LISTED],
    )


def coverage(
    answered: int, known: int, *, has_valkey: bool, reached_valkey: bool, may_have_peers: bool
) -> tuple[bool, str]:
    """Whether the status is that of the whole pool, and a sentence that says so, or why not."""
    if has_valkey and not reached_valkey:
        return False, "Only this replica is shown: Valkey is away, so the others cannot be asked"
    if not has_valkey and (known > 1 or may_have_peers):
        others = "the others" if known > 1 else "any others"
        return False, f"Only this replica is shown: without --valkey, {others} cannot be asked"
    if answered < known:
        return False, f"Only part of the pool is shown: {answered} of {known} replicas answered"
    return True, "The whole pool: " + ("1 replica" if answered == 1 else f"{answered} replicas")


def _with_replica(names: Sequence[str], lists: Iterable[list[_Request]]) -> Iterator[_Request]:
    for name, requests in zip(names, lists, strict=True):
        yield from (request.model_copy(update={"replica": name}) for request in requests)


def _problems(names: Sequence[str], replicas: Sequence[ReplicaActivity]) -> Iterator[str]:
    """Each problem once, with the replicas that have it, unless all do."""
    having = defaultdict(list)
    ranks: dict[str, int] = {}
    for name, replica in zip(names, replicas, strict=True):
        for rank, problem in enumerate(dict.fromkeys(replica.problems)):
            having[problem].append(name)
            ranks[problem] = min(rank, ranks.get(problem, rank))
    for problem in sorted(having, key=ranks.__getitem__):
        where = sorted(having[problem])
        yield problem if len(where) == len(replicas) else f"On {some_of(where)}: {problem}"


def _by_name(items: Iterable[_Named]) -> dict[str, list[_Named]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.name].append(item)
    return groups


def _queues(queues: Iterable[QueueStatus]) -> list[QueueStatus]:
    merged = (
        QueueStatus(
            name=name,
            waiting=sum(queue.waiting for queue in same),
            limit=sum(queue.limit for queue in same),
            longest_wait_ms=max(queue.longest_wait_ms for queue in same),
        )
        for name, same in _by_name(queues).items()
    )
    return sorted(merged, key=lambda queue: (-queue.longest_wait_ms, queue.name))


def _callers(callers: Iterable[CallerStatus]) -> list[CallerStatus]:
    merged = (
        CallerStatus(
            name=name,
            requests=sum(caller.requests for caller in same),
            tokens=sum(caller.tokens for caller in same),
            waiting=sum(caller.waiting for caller in same),
        )
        for name, same in _by_name(callers).items()
    )
    return sorted(merged, key=lambda caller: (-caller.tokens, caller.name))


def _plots(steps: Sequence[Sequence[StepTotals]]) -> Plots:
    """`steps` has each replica's totals for each step. They are lined up by age, as clocks differ."""
    plots = Plots(step_seconds=STEP, tokens_per_second=[], mean_first_token_ms=[], worst_first_token_ms=[])
    for same in steps:
        timed = sum(step.first_tokens for step in same)
        plots.tokens_per_second.append(round(sum(step.output_tokens for step in same) / STEP, 1))
        plots.mean_first_token_ms.append(
            sum(step.first_token_ms for step in same) // timed if timed else None
        )
        plots.worst_first_token_ms.append(max(step.worst_first_token_ms for step in same) if timed else None)
    return plots
