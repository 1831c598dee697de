"""Puts the inventory into the scheduler's terms."""

import math
import time
from collections.abc import Iterator
from datetime import datetime

from corral_gateway.inventory.catalog import UNLISTED, Offer, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_gateway.relay.call import Call
from corral_gateway.scheduling.fleet import Host, HostConfig, Lane, Shape
from corral_gateway.scheduling.routing import Tiers, embedding_tiers, generation_tiers
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.sightings import Sighting
from corral_gateway.scheduling.ticket import Option, Plan
from corral_gateway.sharing.alone import Alone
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


class Plans:
    def __init__(self, inventory: Inventory, scheduler: Scheduler, sharing: Alone) -> None:
        self._sharing = sharing
        self._inventory = inventory
        self._scheduler = scheduler
        self._plans: dict[object, Plan] = {}
        self.warm: dict[str, list[Option]] = {}  # by server

    def rebuild(self) -> None:
        """After the servers or their models have changed."""
        self._plans.clear()
        servers = [*self._inventory.servers]
        lanes = [self._lane(server, model) for server in servers for model in server.models.values()]
        lanes += [self._lane(server, None) for server in servers if server.unlisted]
        self._scheduler.keep_only([self.host(server).name for server in servers], lanes)
        for lane in lanes:
            lane.warm = False
        self.warm = {server.title: [*self._warm_options(server)] for server in servers}

    def _warm_options(self, server: LiveServer) -> Iterator[Option]:
        """With the options of the first route that runs the model there, so that its requests find it."""
        routes = self._inventory.snapshot.routes if self._inventory.snapshot else ()
        for declared in server.endpoint.models:
            key = model_key(declared.name)
            if declared.warm and (model := server.models.get(key)) and model.show is not None:
                backends = (backend for route in routes for backend in route.backends if backend.weight)
                uses = (b for b in backends if model_key(b.model) == key and b.selects(server.endpoint))
                option = self.option(Target(server, model, next(uses, Backend(model=key)), key, model.listed))
                option.lane.warm = True
                yield option

    def host(self, server: LiveServer) -> Host:
        endpoint = server.endpoint
        config = HostConfig(
            up=server.health == "up",
            drain=endpoint.drain,
            max_loaded=endpoint.max_loaded_models,
            loads=server.is_ollama,
            errands=not endpoint.forward_client,
        )
        return self._scheduler.set_host(server.title, config)

    def sightings(self, server: LiveServer, now: float) -> dict[Lane, Sighting]:
        host, seen = self.host(server), {}
        for key, entry in server.loaded.items():
            # A model that was deleted while loaded still takes its room.
            model = server.models.get(key)
            lane = self._lane(server, model) if model else self._scheduler.lane(host, key, 1)
            context = entry.get("context_length")
            seen[lane] = Sighting(context if isinstance(context, int) else None, now + _seconds_left(entry))
        return seen

    def plan_for(self, call: Call) -> Plan:
        offer = call.offer
        tiers = None if call.operation.embeds else generation_tiers(offer, call.ask)
        order = None if tiers is None else tiers is offer.choices or tuple(tier[0] for tier in tiers)
        key = offer, order, call.load_options
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(
                offer, embedding_tiers(offer) if tiers is None else tiers, call
            )
        return plan

    def _plan(self, offer: Offer, tiers: Tiers, call: Call) -> Plan:
        queue = offer.route.queue if offer.route else Queue()
        backends = tuple(tuple(self.option(target, call.load_options) for target in tier) for tier in tiers)
        return Plan(queue_name(offer), backends, queue.max_length, queue.overflow_after)

    def option(self, target: Target, load_options: Shape = ()) -> Option:
        server, model = target.server, target.model
        lane = self._lane(server, None if server.unlisted else model)
        if not server.is_ollama:
            return Option(lane, (), model.longest_context, server.endpoint.priority, target)
        options = model.parameters | dict(load_options) | target.backend.options
        shape = {n: float(v) for n in LOAD_OPTIONS if isinstance(v := options.get(n), int | float)}
        num_ctx = int(shape["num_ctx"]) if shape.get("num_ctx", 0) > 0 else None
        return Option(lane, tuple(shape.items()), num_ctx, server.endpoint.priority, target)

    def _lane(self, server: LiveServer, model: StoredModel | None) -> Lane:
        parallel = math.ceil(server.endpoint.parallel_on(server.config) / self._sharing.split)
        if model and model.info.get("general.architecture") in _SERIAL_FAMILIES:
            parallel = 1
        host = self._scheduler.hosts.get(server.title) or self.host(server)
        lane = self._scheduler.lane(host, model.weights if model else UNLISTED, parallel)
        lane.trained_context = model.longest_context if model else None
        return lane


def queue_name(offer: Offer) -> str:
    """A route's aliases share its queue."""
    return offer.route.names[0] if offer.route else offer.name


def _seconds_left(entry: Entry) -> float:
    try:
        return datetime.fromisoformat(str(entry.get("expires_at"))).timestamp() - time.time()
    except (ValueError, OverflowError):
        return math.inf
