"""Gathers what the status page and `corral status` show."""

import re
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import get_args

from corral_gateway.api.admin.gaps import find_gaps
from corral_gateway.api.admin.problems import find_problems
from corral_gateway.api.admin.schemas import (
    CallerStatus,
    Plots,
    QueueStatus,
    RequestStatus,
    ServerStatus,
    Slots,
    Source,
    State,
    Status,
)
from corral_gateway.inference.admission import Admission
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.plans import JobTicket, queue_limit, queue_name
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.telemetry.history import STEP, Step
from corral_gateway.telemetry.recorder import Recorder
from corral_pool.report import Report, ServerReport

_SLOWEST = 3


def build_status(
    report: Report,
    inventory: Inventory,
    admission: Admission,
    dispatcher: Dispatcher,
    recorder: Recorder,
    own_problems: Iterable[str],
) -> Status:
    scheduler, now = dispatcher.scheduler, monotonic()
    steps = recorder.history.steps(now)
    servers = [
        _server(server, reported, scheduler, inventory.listings_of(server))
        for server, reported in zip(inventory.servers, report.servers, strict=True)
    ]
    servers.sort(key=_worst_first)
    waiting = [*admission.waiting(), *dispatcher.waiting()]
    queues = _queues(waiting, now)
    slowest = sorted((step.slowest for step in steps if step.slowest), key=lambda entry: -entry.total_ms)
    return Status(
        **dict(report, servers=servers),
        replica=socket.gethostname(),
        problems=[*find_problems(inventory, own_problems, report, servers, queues, steps)],
        gaps=find_gaps(inventory.servers, inventory.snapshot.routes if inventory.snapshot else ()),
        queues=queues,
        callers=_callers(steps, waiting),
        plots=_plots(steps[:-1]),
        slowest=[*map(RequestStatus.model_validate, slowest[:_SLOWEST])],
        latest=[*map(RequestStatus.model_validate, reversed(recorder.latest))],
    )


def _server(
    server: LiveServer, reported: ServerReport, scheduler: Scheduler, listings: Sequence[LiveServer]
) -> ServerStatus:
    slots = _slots(server, scheduler, listings)
    status = ServerStatus(**dict(reported), state=_state(server, reported), slots=slots)
    if declared := min(filter(None, (each.endpoint.max_loaded_models for each in listings)), default=None):
        status.models_fit, status.models_fit_source = declared, "declared"
    elif (host := scheduler.hosts.get(server.host_name)) and host.fits:
        status.models_fit, status.models_fit_source = host.fits, "learned"
    return status


def _worst_first(server: ServerStatus) -> tuple[int, str]:
    """Orders by state and then by name, with gpu-2 before gpu-10."""
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(9), f"{server.endpoint} {server.name}")
    return get_args(State).index(server.state), name


def _state(server: LiveServer, reported: ServerReport) -> State:
    if reported.health == "unknown":
        return "probing"
    if server.drains or server.config.terminating:
        return "draining"
    if reported.health == "down":
        return "asleep" if server.endpoint.optional else "down"
    return "degraded" if reported.degraded else "up"


def _slots(server: LiveServer, scheduler: Scheduler, listings: Sequence[LiveServer]) -> list[Slots]:
    if server.same_as:
        return []
    # An OpenAI-style server holds all that it lists.
    loaded = server.loaded if server.endpoint.protocol == "Ollama" else server.models
    found: dict[str, Slots] = {}
    # Names that share weights share their slots. The one that the server calls loaded stands for them.
    for key, model in sorted(server.models.items(), key=lambda item: item[0] not in loaded):
        server_model = scheduler.find_server_model(server.title, model.weights)
        runner = server_model.host.runners.get(server_model.model) if server_model else None
        if model.weights in found or not (runner or key in loaded):
            continue
        given = server_model.slots.declared if server_model else server.endpoint.parallel_on(server.config)
        found[model.weights] = Slots(
            model=model.listed,
            busy=len(runner.busy) if runner else 0,
            total=server_model.parallel if server_model else given or 1,
            loading=runner is not None and runner.loading_since is not None and key not in loaded,
            total_source=_slots_source(listings, given),
            slowdown=round(server_model.speed.slowdown, 2) if server_model else None,
            prompts_kept=runner.prompts_kept if runner else None,
        )
    return sorted(found.values(), key=lambda slots: (-slots.busy, slots.model))


def _slots_source(listings: Sequence[LiveServer], given: int | None) -> Source:
    """`given` is the number that the scheduler was told."""
    if given is None:
        return "learned"
    declared = (server.endpoint.parallel or server.config.parallel for server in listings)
    return "declared" if given in declared else "assumed"


def _queues(waiting: list[JobTicket], now: float) -> list[QueueStatus]:
    by_name: defaultdict[str, list[JobTicket]] = defaultdict(list)
    for ticket in waiting:
        by_name[queue_name(ticket.served_model)].append(ticket)
    queues = [
        QueueStatus(
            name=name,
            waiting=len(tickets),
            limit=queue_limit(tickets[-1].served_model),
            longest_wait_ms=int(1000 * (now - min(ticket.arrived for ticket in tickets))),
        )
        for name, tickets in by_name.items()
    ]
    return sorted(queues, key=lambda queue: -queue.longest_wait_ms)


def _callers(steps: list[Step], tickets: list[JobTicket]) -> list[CallerStatus]:
    requests: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for step in steps:
        requests.update(step.requests)
        tokens.update(step.tokens)
    waiting = Counter(ticket.job.caller.name for ticket in tickets)
    return [
        CallerStatus(name=name, requests=requests[name], tokens=tokens[name], waiting=waiting[name])
        for name in sorted(requests.keys() | waiting.keys(), key=lambda name: (-tokens[name], name))
    ]


def _plots(steps: list[Step]) -> Plots:
    return Plots(
        step_seconds=STEP,
        tokens_per_second=[round(step.output_tokens / STEP, 1) for step in steps],
        mean_first_token_ms=[s.first_token_ms // s.first_tokens if s.first_tokens else None for s in steps],
        worst_first_token_ms=[s.worst_first_token_ms if s.first_tokens else None for s in steps],
    )
