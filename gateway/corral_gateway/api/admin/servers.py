"""The state of each server, and what is known of its slots."""

import re
from collections.abc import Sequence
from typing import get_args

from corral_gateway.api.admin.schemas import ServerStatus, Slots, Source, State
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.scheduler import Scheduler
from corral_pool.report import Report, ServerReport

_STATES = get_args(State)


def server_statuses(inventory: Inventory, scheduler: Scheduler, report: Report) -> list[ServerStatus]:
    """Worst first."""
    servers = (
        _server(server, reported, scheduler, inventory.listings_of(server))
        for server, reported in zip(inventory.servers, report.servers, strict=True)
    )
    return sorted(servers, key=_worst_first)


def _server(
    server: LiveServer, reported: ServerReport, scheduler: Scheduler, listings: Sequence[LiveServer]
) -> ServerStatus:
    slots = _slots(server, scheduler, listings)
    status = ServerStatus(**vars(reported), state=_state(server, reported), slots=slots)
    if declared := min(filter(None, (each.endpoint.max_loaded_models for each in listings)), default=None):
        status.models_fit, status.models_fit_source = declared, "declared"
    elif (host := scheduler.hosts.get(server.host_name)) and host.fits:
        status.models_fit, status.models_fit_source = host.fits, "learned"
    return status


def _worst_first(server: ServerStatus) -> tuple[int, str]:
    """Orders by state and then by name, with gpu-2 before gpu-10."""
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(9), f"{server.endpoint} {server.name}")
    return _STATES.index(server.state), name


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
