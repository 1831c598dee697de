"""Prometheus metrics. Label values come from config and inventory, never from a client's text."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.relay.call import Call
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.wire.usage import estimate_tokens

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, inventory: Inventory, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_PoolCollector(inventory, scheduler))
        where = ["model", "ollama_endpoint"]
        self._tokens = Counter(
            "corral_tokens_total", "Tokens used.", [*where, "key", "type", "source"], registry=registry
        )
        self._requests = Counter(
            "corral_requests_total",
            "Requests to run a model, by how they ended.",
            [*where, "key", "path", "status"],
            registry=registry,
        )
        self._first_token = Histogram(
            "corral_time_to_first_token_seconds",
            "From a streamed request's arrival to its first chunk.",
            where,
            buckets=_SECONDS,
            registry=registry,
        )
        self._duration = Histogram(
            "corral_request_duration_seconds",
            "From a request's arrival to its end.",
            where,
            buckets=_SECONDS,
            registry=registry,
        )
        self._queue_wait = Histogram(
            "corral_queue_wait_seconds",
            "How long a request waited for a slot.",
            where,
            buckets=_SECONDS,
            registry=registry,
        )
        self._retries = Counter(
            "corral_retries_total", "Requests moved on after failing here.", where, registry=registry
        )
        self._endpoints: set[str] = set()

    def keep_only(self, endpoints: set[str]) -> None:
        """Drops the series of endpoints that have left the pool."""
        for gone in self._endpoints - endpoints:
            for metric in (
                self._tokens,
                self._requests,
                self._first_token,
                self._duration,
                self._queue_wait,
                self._retries,
            ):
                metric.remove_by_labels({"ollama_endpoint": gone})
        self._endpoints = endpoints

    def refused(self, path: str, key: str, status: int) -> None:
        """A request that never got as far as a model."""
        self._requests.labels("", "", key, path, status).inc()

    def retried(self, target: Target) -> None:
        endpoint = target.server.endpoint.name
        self._retries.labels(target.label, endpoint if endpoint in self._endpoints else "").inc()

    def record(self, call: Call, now: float) -> None:
        target, key = call.target, call.client.caller.name
        model = target.label if target else call.offer.name
        endpoint = target.server.endpoint.name if target else ""
        if endpoint not in self._endpoints:
            endpoint = ""  # removed while it ran: the tokens still count, but must not bring its series back
        self._requests.labels(model, endpoint, key, call.client.path, call.status).inc()
        self._duration.labels(model, endpoint).observe(now - call.began)
        self._queue_wait.labels(model, endpoint).observe(call.waited)
        if call.first_byte is not None:
            self._first_token.labels(model, endpoint).observe(call.first_byte - call.began)
        if (usage := call.usage) is None:
            return
        prompt = estimate_tokens(call.ask.prompt) if usage.prompt is None else usage.prompt
        completion = usage.estimated_completion if usage.completion is None else usage.completion
        for kind, count, reported in (
            ("prompt", prompt, usage.prompt),
            ("completion", completion, usage.completion),
        ):
            if count:
                source = "estimated" if reported is None else "reported"
                self._tokens.labels(model, endpoint, key, kind, source).inc(count)


class _PoolCollector(Collector):
    """Gauges are read at each scrape, so the series of a removed server go with it."""

    def __init__(self, inventory: Inventory, scheduler: Scheduler) -> None:
        self._inventory = inventory
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        snapshot = self._inventory.snapshot
        where = ["ollama_endpoint", "server"]
        up = GaugeMetricFamily("corral_endpoint_up", "1 if the server passes its probes.", labels=where)
        inflight = GaugeMetricFamily("corral_inflight_requests", "Requests on the server now.", labels=where)
        ready = GaugeMetricFamily(
            "corral_endpoint_ready_servers", "The endpoint's servers that are up.", labels=["ollama_endpoint"]
        )
        ready_servers = {endpoint.name: 0 for endpoint in snapshot.endpoints} if snapshot else {}
        for server in self._inventory.servers:
            labels = [server.endpoint.name, server.config.name]
            up.add_metric(labels, server.health == "up")
            inflight.add_metric(labels, server.inflight)
            ready_servers[server.endpoint.name] += server.health == "up"
        for name, count in ready_servers.items():
            ready.add_metric([name], count)
        depth = GaugeMetricFamily("corral_queue_depth", "Requests that wait for a slot.", labels=["model"])
        for name, length in self._scheduler.lines.lengths.items():
            depth.add_metric([name], length)
        yield from (up, inflight, ready, depth)
        yield GaugeMetricFamily(
            "corral_config_revision",
            "The revision of the config in use.",
            snapshot.revision if snapshot else 0,
        )
