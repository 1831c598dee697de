"""The pool's state, read at each scrape, so that the series of a removed server go with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from time import monotonic

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corral_gateway.inference.admission import Admission
from corral_gateway.inference.endpoint_demand import DemandMeter
from corral_gateway.inference.plans import queue_limit, queue_name
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import OUTPUT
from corral_gateway.sharing.local import LocalCoordinator
from corral_pool.snapshot import Snapshot

_BREAKER = {"closed": 0, "half-open": 1, "open": 2}


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"corral_{name}", text, labels=labels)


class ConfigErrors(Collector):
    """The manifest files whose latest content is not in use."""

    def __init__(self, files: Callable[[], Iterable[str]]) -> None:
        self._files = files

    def collect(self) -> Iterator[Metric]:
        errors = _gauge("config_errors", "1 for each manifest file that is broken.", "file")
        errors.add_metric([""], 0)  # so that a sum over it is 0, not absent
        for file in self._files():
            errors.add_metric([file], 1)
        yield errors


class Gauges(Collector):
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

    def collect(self) -> Iterator[Metric]:
        snapshot = self._inventory.snapshot or Snapshot()
        yield from self._endpoints(snapshot)
        yield from self._scaling(snapshot)
        yield from self._servers()
        yield from self._queues()
        ready = _gauge("model_ready_servers", "The servers that have it and take requests.", "model")
        for name, count in ready_servers(self._inventory.catalog).items():
            ready.add_metric([name], count)
        yield ready
        yield GaugeMetricFamily(
            "corral_config_revision", "The revision of the config in use.", snapshot.revision
        )
        if self._valkey is not None:
            connected = self._valkey.connected
            yield GaugeMetricFamily("corral_valkey_up", "0 while it goes on without Valkey.", connected)

    def _endpoints(self, snapshot: Snapshot) -> Iterator[Metric]:
        ready = _gauge("endpoint_ready_servers", "The endpoint's servers that are up.", "ollama_endpoint")
        optional = _gauge("endpoint_optional", "1 if the endpoint may be down.", "ollama_endpoint")
        counts = {endpoint.name: 0 for endpoint in snapshot.endpoints}
        for server in self._inventory.servers:
            counts[server.endpoint.name] += server.health == "up"
        for endpoint in snapshot.endpoints:
            ready.add_metric([endpoint.name], counts[endpoint.name])
            optional.add_metric([endpoint.name], endpoint.optional)
        yield from (ready, optional)

    def _scaling(self, snapshot: Snapshot) -> Iterator[Metric]:
        wanted = _gauge("endpoint_wanted", "If it scales to zero: 1 after recent demand.", "ollama_endpoint")
        idle = self._demand.idle_seconds()
        for endpoint in snapshot.endpoints:
            if endpoint.scale and endpoint.scales_to_zero:
                wanted.add_metric([endpoint.name], idle[endpoint.name] < endpoint.scale.down_after)
        on_demand = _gauge("model_on_demand", "1 if a request for it starts a server from zero.", "model")
        for name in {queue_name(each) for each in self._inventory.catalog.values() if each.on_demand}:
            on_demand.add_metric([name], 1)
        yield from (wanted, on_demand)

    def _servers(self) -> Iterator[Metric]:
        where, scheduler, now = ("ollama_endpoint", "server"), self._scheduler, monotonic()
        up = _gauge("endpoint_up", "1 if the server passes its probes.", *where)
        inflight = _gauge("inflight_requests", "This gateway's requests on the server now.", *where)
        breaker = _gauge("breaker_state", "0 closed, 1 half open, 2 open.", *where, "model")
        loaded = _gauge("model_loaded", "1 while the model is loaded.", *where, "model")
        vram = _gauge("model_vram_bytes", "The GPU memory of a loaded model.", *where, "model")
        speed = _gauge("output_tokens_per_second", "How fast one slot has been writing.", *where, "model")
        for server in self._inventory.servers:
            labels = [server.endpoint.name, server.config.name]
            up.add_metric(labels, server.health == "up")
            inflight.add_metric(labels, server.inflight)
            host = scheduler.hosts.get(server.host_name)
            breaker.add_metric([*labels, ""], _BREAKER[host.breaker.state(now)] if host else 0)
            if server.same_as:  # or sums over these would count its models twice
                continue
            for key, model in server.models.items():
                if (entry := server.loaded.get(key)) is not None:
                    loaded.add_metric([*labels, model.listed], 1)
                    size = entry.get("size_vram")
                    vram.add_metric([*labels, model.listed], size if isinstance(size, int) else 0)
                if server_model := scheduler.find_server_model(server.title, model.weights):
                    if state := _BREAKER[server_model.breaker.state(now)]:
                        breaker.add_metric([*labels, model.listed], state)
                    if server_model.speed.is_measured(OUTPUT):
                        speed.add_metric([*labels, model.listed], 1 / server_model.speed.seconds(OUTPUT))
        yield from (up, inflight, breaker, loaded, vram, speed)

    def _queues(self) -> Iterator[Metric]:
        depth = _gauge("queue_depth", "Requests that wait for a slot or for their key's turn.", "model")
        limit = _gauge("queue_limit", "How many may wait.", "model")
        lengths = self._scheduler.queues.lengths + self._admission.lengths()
        served_models = {
            queue_name(served_model): served_model for served_model in self._inventory.catalog.values()
        }
        for name in served_models.keys() | lengths.keys():
            depth.add_metric([name], lengths[name])
        for name, served_model in served_models.items():
            limit.add_metric([name], queue_limit(served_model))
        yield from (depth, limit)


def ready_servers(catalog: Mapping[str, ServedModel]) -> dict[str, int]:
    """The servers that take each model's requests. A declared model with none has a 0, to alert on."""
    return {
        queue_name(served_model): count
        for served_model in catalog.values()
        if (count := served_model.ready_servers) or not served_model.may_sleep
    }
