"""Puts jobs and the inventory into the scheduler's terms."""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from corral_gateway.inference.job import Job
from corral_gateway.inference.routing import Tiers, embedding_tiers, generation_tiers
from corral_gateway.inventory.catalog import UNLISTED, ServedModel, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_gateway.scheduling.fleet import Host, HostConfig, LoadOptions, ServerModel
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.ticket import Candidate, Lease, Plan, Ticket
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.wire.ollama import LOAD_OPTIONS
from corral_pool.names import model_key
from corral_pool.probe import Entry
from corral_pool.snapshot import Backend, Queue

# Ollama gives these one slot, whatever OLLAMA_NUM_PARALLEL says.
_SERIAL_FAMILIES = frozenset(
    """mllama qwen3vl qwen3vlmoe qwen35 qwen35moe qwen3next lfm2 lfm2moe nemotron_h nemotron_h_moe
    nemotron_h_omni""".split()  # noqa: SIM905
)
_MOST_PLANS = 4096


@dataclass(slots=True, eq=False, kw_only=True)
class JobTicket(Ticket):
    """A job's ticket, with what the dispatcher needs to place it anew and to wake it."""

    job: Job
    served_model: ServedModel  # as the latest config has it
    load_options: LoadOptions  # the client's
    decided: asyncio.Future[None] | None = None
    waited: float = 0.0  # seconds, for slots


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TargetCandidate(Candidate):
    """A candidate, with the model and server that it stands for."""

    target: Target
    client_options: LoadOptions = ()  # those of `load_options` that only the client asks for


def candidate_of(lease: Lease) -> TargetCandidate:
    """For a lease of this gateway's own, whose plan came from here."""
    assert isinstance(lease.candidate, TargetCandidate)
    return lease.candidate


class Plans:
    """Makes and caches the plan of each served model: the candidates that its jobs may run on."""

    def __init__(self, inventory: Inventory, scheduler: Scheduler, coordinator: LocalCoordinator) -> None:
        self._coordinator = coordinator
        self._inventory = inventory
        self._scheduler = scheduler
        self._plans: dict[object, Plan] = {}
        self.warm: dict[str, list[TargetCandidate]] = {}  # by server

    def rebuild(self) -> None:
        """Forgets every plan, after the servers or their models have changed."""
        self._plans.clear()
        servers = [*self._inventory.servers]
        server_models = [
            self._server_model(server, model) for server in servers for model in server.models.values()
        ]
        server_models += [self._server_model(server, None) for server in servers if server.unlisted]
        self._scheduler.keep_only([self.host(server).name for server in servers], server_models)
        for server_model in server_models:
            server_model.warm = False
        self.warm = {server.title: [*self._warm_candidates(server)] for server in servers}

    def _warm_candidates(self, server: LiveServer) -> Iterator[TargetCandidate]:
        """The server's warm models, each with the options of the first route that runs it there."""
        routes = self._inventory.snapshot.routes if self._inventory.snapshot else ()
        for declared in server.endpoint.models:
            key = model_key(declared.name)
            if declared.warm and (model := server.models.get(key)) and model.show is not None:
                backends = (backend for route in routes for backend in route.backends if backend.weight)
                uses = (b for b in backends if model_key(b.model) == key and b.selects(server.endpoint))
                candidate = self.candidate(
                    Target(server, model, next(uses, Backend(model=key)), key, model.listed)
                )
                candidate.server_model.warm = True
                yield candidate

    def host(self, server: LiveServer) -> Host:
        endpoint = server.endpoint
        config = HostConfig(
            up=server.health == "up",
            drain=endpoint.drain,
            max_loaded=endpoint.max_loaded_models,
            loads=server.is_ollama,
            accepts_control=not endpoint.forward_client,
        )
        return self._scheduler.set_host(server.title, config)

    def loaded_models(self, server: LiveServer, now: float) -> dict[ServerModel, LoadedModel]:
        host, seen = self.host(server), {}
        for key, entry in server.loaded.items():
            # A model that was deleted while loaded still takes its room.
            model = server.models.get(key)
            server_model = (
                self._server_model(server, model) if model else self._scheduler.server_model(host, key, 1)
            )
            context = entry.get("context_length")
            seen[server_model] = LoadedModel(
                context if isinstance(context, int) else None, now + _seconds_left(entry)
            )
        return seen

    def plan_for(self, ticket: JobTicket) -> Plan:
        served_model, job = ticket.served_model, ticket.job
        tiers = None if job.operation.embeds else generation_tiers(served_model, job.request)
        order = None if tiers is None else tiers is served_model.choices or tuple(tier[0] for tier in tiers)
        key = served_model, order, ticket.load_options
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(
                served_model, embedding_tiers(served_model) if tiers is None else tiers, ticket.load_options
            )
        return plan

    def _plan(self, served_model: ServedModel, tiers: Tiers, load_options: LoadOptions) -> Plan:
        queue = served_model.route.queue if served_model.route else Queue()
        backends = tuple(tuple(self.candidate(target, load_options) for target in tier) for tier in tiers)
        return Plan(queue_name(served_model), backends, queue.max_length, queue.overflow_after)

    def candidate(self, target: Target, load_options: LoadOptions = ()) -> TargetCandidate:
        server, model = target.server, target.model
        server_model = self._server_model(server, None if server.unlisted else model)
        if not server.is_ollama:
            return TargetCandidate(
                server_model, (), model.longest_context, server.endpoint.priority, target=target
            )
        options = model.parameters | dict(load_options) | target.backend.options
        merged = {n: float(v) for n in LOAD_OPTIONS if isinstance(v := options.get(n), int | float)}
        num_ctx = int(merged["num_ctx"]) if merged.get("num_ctx", 0) > 0 else None
        usual = model.parameters | target.backend.options
        own = tuple((name, value) for name, value in merged.items() if usual.get(name) != value)
        return TargetCandidate(
            server_model,
            tuple(merged.items()),
            num_ctx,
            server.endpoint.priority,
            target=target,
            client_options=own,
        )

    def _server_model(self, server: LiveServer, model: StoredModel | None) -> ServerModel:
        parallel = math.ceil(server.endpoint.parallel_on(server.config) / self._coordinator.split)
        if model and model.info.get("general.architecture") in _SERIAL_FAMILIES:
            parallel = 1
        host = self._scheduler.hosts.get(server.title) or self.host(server)
        server_model = self._scheduler.server_model(host, model.weights if model else UNLISTED, parallel)
        server_model.trained_context = model.longest_context if model else None
        return server_model


def queue_name(served_model: ServedModel) -> str:
    """The name of the model's queue. A route's aliases share one."""
    return served_model.route.names[0] if served_model.route else served_model.name


def _seconds_left(entry: Entry) -> float:
    try:
        return datetime.fromisoformat(str(entry.get("expires_at"))).timestamp() - time.time()
    except (ValueError, OverflowError):
        return math.inf
