"""The pool's state, read at each scrape, so that the series of a removed server go with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic

from corral_gateway.inference.admission import Admission
from corral_gateway.inference.endpoint_demand import DemandMeter
from corral_gateway.inference.plans import queue_limit, queue_name
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import OUTPUT
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.telemetry.families import Family, gauge
from corral_pool.snapshot import Snapshot

_BREAKER = {"closed": 0, "half-open": 1, "open": 2}


class ConfigErrors:
    """The manifest files whose latest content is not in use."""

    def __init__(self, files: Callable[[], Iterable[str]]) -> None:
        self._files = files

    def collect(self) -> Iterator[Family]:
        errors = gauge("config_errors", "1 for each manifest file that is broken.", "file")
        errors.add(0, "")  # so that a sum over it is 0, not absent
        for file in self._files():
            errors.add(1, file)
        yield errors


class Gauges:
    def __init__(
        self,
        inventory: Inventory,
        admission: Admission,
        scheduler: Scheduler,
        demand: DemandMeter,
        valkey: LocalCoordinator | None,
    ) -> None:
        self._inventory = inventory
        self._admission = admission
        self._scheduler = scheduler
        self._demand = demand
        self._valkey = valkey

    def collect(self) -> Iterator[Family]:
        snapshot = self._inventory.snapshot or Snapshot()
        yield from self._endpoints(snapshot)
        yield from self._scaling(snapshot)
        yield from self._servers()
        yield from self._queues()
        ready = gauge("model_ready_servers", "The servers that have it and take requests.", "model")
        for name, count in ready_servers(self._inventory.catalog).items():
            ready.add(count, name)
        yield ready
        yield gauge("config_revision", "The revision of the config in use.").add(snapshot.revision)
        if self._valkey is not None:
            yield gauge("valkey_up", "0 while it goes on without Valkey.").add(self._valkey.connected)

    def _endpoints(self, snapshot: Snapshot) -> Iterator[Family]:
        ready = gauge("endpoint_ready_servers", "The endpoint's servers that are up.", "ollama_endpoint")
        optional = gauge("endpoint_optional", "1 if the endpoint may be down.", "ollama_endpoint")
        counts = {endpoint.name: 0 for endpoint in snapshot.endpoints}
        for server in self._inventory.servers:
            counts[server.endpoint.name] += server.health == "up"
        for endpoint in snapshot.endpoints:
            ready.add(counts[endpoint.name], endpoint.name)
            optional.add(endpoint.optional, endpoint.name)
        yield from (ready, optional)

    def _scaling(self, snapshot: Snapshot) -> Iterator[Family]:
        wanted = gauge("endpoint_wanted", "If it scales to zero: 1 after recent demand.", "ollama_endpoint")
        idle = self._demand.idle_seconds()
        for endpoint in snapshot.endpoints:
            if endpoint.scale and endpoint.scales_to_zero:
                wanted.add(idle[endpoint.name] < endpoint.scale.down_after, endpoint.name)
        on_demand = gauge("model_on_demand", "1 if a request for it starts a server from zero.", "model")
        for name in {queue_name(each) for each in self._inventory.catalog.values() if each.on_demand}:
            on_demand.add(1, name)
        yield from (wanted, on_demand)

    def _servers(self) -> Iterator[Family]:
        where, scheduler, now = ("ollama_endpoint", "server"), self._scheduler, monotonic()
        up = gauge("endpoint_up", "1 if the server passes its probes.", *where)
        inflight = gauge("inflight_requests", "This gateway's requests on the server now.", *where)
        breaker = gauge("breaker_state", "0 closed, 1 half open, 2 open.", *where, "model")
        loaded = gauge("model_loaded", "1 while the model is loaded.", *where, "model")
        vram = gauge("model_vram_bytes", "The GPU memory of a loaded model.", *where, "model")
        speed = gauge("output_tokens_per_second", "How fast one slot has been writing.", *where, "model")
        for server in self._inventory.servers:
            labels = [server.endpoint.name, server.config.name]
            up.add(server.health == "up", *labels)
            inflight.add(server.inflight, *labels)
            host = scheduler.hosts.get(server.host_name)
            breaker.add(_BREAKER[host.breaker.state(now)] if host else 0, *labels, "")
            if server.same_as:  # or sums over these would count its models twice
                continue
            for key, model in server.models.items():
                if (entry := server.loaded.get(key)) is not None:
                    loaded.add(1, *labels, model.listed)
                    size = entry.get("size_vram")
                    vram.add(size if isinstance(size, int) else 0, *labels, model.listed)
                if server_model := scheduler.find_server_model(server.title, model.weights):
                    if state := _BREAKER[server_model.breaker.state(now)]:
                        breaker.add(state, *labels, model.listed)
                    if server_model.speed.is_measured(OUTPUT):
                        speed.add(1 / server_model.speed.seconds(OUTPUT), *labels, model.listed)
        yield from (up, inflight, breaker, loaded, vram, speed)

    def _queues(self) -> Iterator[Family]:
        depth = gauge("queue_depth", "Requests that wait for a slot or for their key's turn.", "model")
        limit = gauge("queue_limit", "How many may wait.", "model")
        lengths = self._scheduler.queues.lengths + self._admission.lengths()
        served_models = {
            queue_name(served_model): served_model for served_model in self._inventory.catalog.values()
        }
        for name in served_models.keys() | lengths.keys():
            depth.add(lengths[name], name)
        for name, served_model in served_models.items():
            limit.add(queue_limit(served_model), name)
        yield from (depth, limit)


def ready_servers(catalog: Mapping[str, ServedModel]) -> dict[str, int]:
    """The servers that take each model's requests. A declared model with none has a 0, to alert on."""
    return {
        queue_name(served_model): count
        for served_model in catalog.values()
        if (count := served_model.ready_servers) or not served_model.may_sleep
    }
