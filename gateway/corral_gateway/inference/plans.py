"""Puts jobs and the inventory into the scheduler's terms."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from corral_gateway.inference.job import Job
from corral_gateway.inference.routing import ModelSource, Tiers, embedding_tiers, generation_tiers, may_embed
from corral_gateway.inventory.catalog import UNLISTED, ServedModel, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import Host, HostConfig, LoadOptions, ServerModel
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.ticket import Lease, Plan, Ticket
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.wire.ollama import LOAD_OPTIONS
from corral_pool.names import model_key
from corral_pool.probe import Entry
from corral_pool.snapshot import DEFAULT_QUEUE_LENGTH, Backend, Options, Queue

# Ollama gives these one slot, whatever OLLAMA_NUM_PARALLEL says.
_SERIAL_FAMILIES = frozenset(
    """mllama qwen3vl qwen3vlmoe qwen35 qwen35moe qwen3next lfm2 lfm2moe nemotron_h nemotron_h_moe
    nemotron_h_omni""".split()  # noqa: SIM905
)
MOST_EMBEDDINGS = 4  # short ones that are sent at once to their one slot
_MOST_PLANS = 4096
_FREE_OPTIONS = ("num_thread", "use_mmap")  # load options that take no memory
_LARGEST_NUM_CTX = 2**31


class JobTicket(Ticket, kw_only=True):
    """A job's ticket, with what the dispatcher needs to place it anew and to wake it."""

    job: Job
    served_model: ServedModel  # as the latest config has it
    load_options: LoadOptions  # the client's
    source: ModelSource | None = None  # of a split batch and each of its parts, or of a resumed answer
    decided: asyncio.Future[None] | None = None
    waited: float = 0.0  # seconds, for its key's turn and for slots
    rejections: int = 0  # error replies that were not shown to be the server's fault
    awaited: str = ""  # what it last waited for with no server to take it


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TargetCandidate(Candidate):
    """A candidate, with the model and server that it stands for."""

    target: Target
    reaches_api: bool = True  # false for a route that can carry no load options
    has_free_options: bool = False  # load options that only the client asks for, and that take no memory

    def options_to_send(self, num_ctx: int | None) -> Options:
        """The load options of a request of our own, which is to find the runner of those of clients."""
        options: Options = {
            name: bool(value) if name == "use_mmap" else int(value) for name, value in self.load_options
        }
        return options | {"num_ctx": num_ctx} if num_ctx else options

    def context_to_report(self, stated: int | None) -> int | None:
        """The most context that it can have, if known. A route's `contextLength` may state less."""
        server, model = self.target.server, self.target.model
        if self.fixed and server.is_ollama:
            return self.usual
        is_known = model.longest_context or (server.is_ollama and server.endpoint.max_context)
        return min(self.most, stated or self.most) if is_known else stated

    @property
    def usual_options(self) -> Options:
        """The load options when no client sets any, and the context has not grown."""
        return {name: value for name, value in self.target.backend.options.items() if name in LOAD_OPTIONS}


def candidate_of(lease: Lease) -> TargetCandidate:
    """For a lease of this gateway's own, whose plan came from here."""
    assert isinstance(lease.candidate, TargetCandidate)
    return lease.candidate


def may_use(ticket: JobTicket, target: Target) -> bool:
    """Whether a target is of a model that the job may run on. Its content may yet rule it out."""
    if ticket.source:
        return ticket.source.key == target.key
    return not ticket.job.operation.embeds or may_embed(ticket.served_model, target)


def targets_of(plan: Plan) -> list[Target]:
    return [c.target for candidates in plan.backends for c in candidates if isinstance(c, TargetCandidate)]


class Plans:
    """Makes and caches the plan of each served model: the candidates that its jobs may run on."""

    def __init__(self, inventory: Inventory, scheduler: Scheduler, coordinator: LocalCoordinator) -> None:
        self._coordinator = coordinator
        self._inventory = inventory
        self._scheduler = scheduler
        self._plans: dict[object, Plan] = {}
        self._plain: dict[Target, TargetCandidate] = {}
        self.warm: dict[str, list[TargetCandidate]] = {}  # by server

    def rebuild(self) -> None:
        """Forgets every plan, after the servers or their models have changed."""
        self._plans.clear()
        self._plain.clear()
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
        for declared in () if self._is_passed_over(server) else server.endpoint.models:
            key = model_key(declared.name)
            if declared.warm and (model := server.models.get(key)) and model.show is not None:
                candidate = self._usual_candidate(server, key)
                candidate.server_model.warm = True
                yield candidate

    def oversized(self, server: LiveServer) -> Iterator[TargetCandidate]:
        """The server's loaded models whose grown context nobody needs any more."""
        if self._is_passed_over(server):
            return
        for key in server.loaded.keys() & server.models.keys():
            server_model = self._server_model(server, server.models[key])
            if (runner := server_model.host.runners.get(server_model.model)) and runner.is_unneeded:
                yield self._usual_candidate(server, key)

    def _usual_candidate(self, server: LiveServer, key: str) -> TargetCandidate:
        """A stored model, with the options of the first route that runs it there."""
        routes = self._inventory.snapshot.routes if self._inventory.snapshot else ()
        model = server.models[key]
        backends = (backend for route in routes for backend in route.backends if backend.weight)
        uses = (b for b in backends if model_key(b.model) == key and b.selects(server.endpoint))
        return self.candidate(Target(server, model, next(uses, Backend(model=key)), key, model.listed))

    def host(self, server: LiveServer) -> Host:
        listings = self._inventory.listings_of(server)
        endpoint = listings[0].endpoint
        config = HostConfig(
            up=any(each.health == "up" for each in listings),
            drain=all(each.drains for each in listings),
            max_loaded=_lowest(each.endpoint.max_loaded_models for each in listings),
            loads=server.is_ollama,
            accepts_control=not endpoint.forward_client,
            max_context=endpoint.max_context if len(listings) == 1 else None,
            endpoint=endpoint.name,
            kind=(endpoint.max_context, endpoint.priority),
            last_resort=all(each.is_last_resort for each in listings),
        )
        return self._scheduler.set_host(server.host_name, config)

    def _is_passed_over(self, server: LiveServer) -> bool:
        """Whether its endpoint may send it nothing while another may, which the host's config cannot say."""
        return not _is_open(server) and any(map(_is_open, self._inventory.listings_of(server)))

    def _distinct(self, targets: tuple[Target, ...]) -> Iterable[Target]:
        """One backend's targets. A server that several endpoints offer alike stays in the preferred one."""
        best: dict[object, Target] = {}
        for target in targets:
            endpoint = target.server.endpoint
            key = target.server.host_name, endpoint.max_context
            is_better = key not in best or endpoint.priority < best[key].server.endpoint.priority
            if is_better and not self._is_passed_over(target.server):
                best[key] = target
        return best.values()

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
                context if isinstance(context, int) else None, now + seconds_left(entry), _gpu_share(entry)
            )
        return seen

    def plan_for(self, ticket: JobTicket) -> Plan:
        served_model, job = ticket.served_model, ticket.job
        tiers = None if job.operation.embeds or ticket.source else generation_tiers(served_model, job.request)
        order = None if tiers is None else tiers is served_model.choices or tuple(tier[0] for tier in tiers)
        key = served_model, order, ticket.load_options, job.operation.reaches_api, ticket.source
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if tiers is None:
                tiers = ticket.source.tiers(served_model) if ticket.source else embedding_tiers(served_model)
            plan = self._plans[key] = self._plan(served_model, tiers, ticket)
        return plan

    def _plan(self, served_model: ServedModel, tiers: Tiers, ticket: JobTicket) -> Plan:
        queue = served_model.route.queue if served_model.route else Queue()
        load_options, reaches_api = ticket.load_options, ticket.job.operation.reaches_api
        backends = tuple(
            tuple(
                self.candidate(target, load_options, reaches_api=reaches_api)
                for target in self._distinct(tier)
            )
            for tier in tiers
        )
        return Plan(queue_name(served_model), backends, queue.limit, queue.overflow_after)

    def plain_candidate(self, target: Target) -> TargetCandidate:
        """The candidate for a request that asks for no options. It is kept, as a listing needs every one."""
        if (found := self._plain.get(target)) is None:
            found = self.candidate(target)
            if target.label != UNLISTED:  # which is made anew for each request
                self._plain[target] = found
        return found

    def candidate(
        self, target: Target, asked: LoadOptions = (), *, reaches_api: bool = True
    ) -> TargetCandidate:
        """`asked` is the client's load options. The route's win over them, and they over the model's own."""
        server, model = target.server, target.model
        server_model = self._server_model(server, None if server.unlisted else model)
        priority = server.endpoint.priority
        if not server.is_ollama:
            return TargetCandidate(
                server_model, (), model.longest_context, priority, fixed=True, target=target
            )
        routes, clients = target.backend.options if reaches_api else {}, dict(asked)
        usual = model.parameters | routes
        fixed = "num_ctx" in routes or not reaches_api
        floor = clients.pop("num_ctx", None)
        options = model.parameters | clients | routes
        load_options = tuple(
            (name, float(value))
            for name in LOAD_OPTIONS
            if name != "num_ctx" and isinstance(value := options.get(name), int | float)
        )
        own = [(name, value) for name, value in load_options if usual.get(name) != value]
        num_ctx = usual.get("num_ctx")
        return TargetCandidate(
            server_model,
            load_options,
            num_ctx if isinstance(num_ctx, int) and num_ctx > 0 else None,
            priority,
            fixed,
            0 if fixed or floor is None else int(min(max(floor, 1), _LARGEST_NUM_CTX)),
            tuple((name, value) for name, value in own if name not in _FREE_OPTIONS),
            server.endpoint.max_context,
            target=target,
            reaches_api=reaches_api,
            has_free_options=any(name in _FREE_OPTIONS for name, _ in own),
        )

    def _server_model(self, server: LiveServer, model: StoredModel | None) -> ServerModel:
        listings = self._inventory.listings_of(server)
        declared = _lowest(each.endpoint.parallel for each in listings)
        parallel, ahead = declared or _lowest(each.endpoint.parallel_on(each.config) for each in listings), 0
        if model and _writes_no_text(server, model):
            parallel, ahead = 1, min(parallel or MOST_EMBEDDINGS, MOST_EMBEDDINGS) - 1
        elif model and model.info.get("general.architecture") in _SERIAL_FAMILIES:
            parallel = 1
        host = self._scheduler.hosts.get(server.host_name) or self.host(server)
        server_model = self._scheduler.server_model(
            host, model.weights if model else UNLISTED, parallel, self._coordinator.split, ahead
        )
        server_model.contexts.trained = model.longest_context if model else None
        return server_model


def _is_open(server: LiveServer) -> bool:
    return server.config.ready and not server.drains


def _lowest(limits: Iterable[int | None]) -> int | None:
    return min(filter(None, limits), default=None)


def _writes_no_text(server: LiveServer, model: StoredModel) -> bool:
    """Whether it is one of the models, such as embedders, for which Ollama ignores OLLAMA_NUM_PARALLEL."""
    return server.is_ollama and bool(model.capabilities) and "completion" not in model.capabilities


def queue_name(served_model: ServedModel) -> str:
    """The name of the model's queue. A route's aliases share one."""
    return served_model.route.names[0] if served_model.route else served_model.name


def queue_limit(served_model: ServedModel) -> int:
    """How many requests may wait in the model's queue."""
    return served_model.route.queue.limit if served_model.route else DEFAULT_QUEUE_LENGTH


def _gpu_share(entry: Entry) -> float | None:
    size, on_gpu = entry.get("size"), entry.get("size_vram")
    return on_gpu / size if isinstance(size, int) and isinstance(on_gpu, int) and size > 0 else None


def seconds_left(entry: Entry) -> float:
    """How long a model that /api/ps lists will stay loaded."""
    try:
        return datetime.fromisoformat(str(entry.get("expires_at"))).timestamp() - time.time()
    except (ValueError, OverflowError):
        return math.inf
