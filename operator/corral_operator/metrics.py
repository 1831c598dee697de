"""The operator's own metrics, and the port that serves them with its health checks."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.leading = Gauge(
            "corral_operator_leader", "1 on the replica that reconciles, 0 on a standby", registry=registry
        )
        self.last_sync = Gauge(
            "corral_operator_last_sync_timestamp_seconds",
            "When the pool was last listed, compiled and stored; 0 before the first time",
            registry=registry,
        )
        self.reconcile_seconds = Histogram(
            "corral_operator_reconcile_duration_seconds",
            "Time to list, compile and store the pool",
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
            registry=registry,
        )
        self.reconcile_failures = Counter(
            "corral_operator_reconcile_failures_total", "Reconciles that failed", registry=registry
        )
        self.revision = Gauge(
            "corral_operator_config_revision", "Revision of the stored snapshot", registry=registry
        )
        self.pushes = Counter(
            "corral_operator_pushes_total", "Snapshots sent to a gateway", registry=registry
        )
        self.push_failures = Counter(
            "corral_operator_push_failures_total",
            "Failed tries to bring a gateway to the stored snapshot",
            registry=registry,
        )
        self.status_writes = Counter(
            "corral_operator_status_writes_total", "Changes written to a status", registry=registry
        )
        self.status_failures = Counter(
            "corral_operator_status_failures_total", "Status writes that failed", registry=registry
        )
        self.desired_servers = Gauge(
            "corral_operator_desired_servers",
            "The servers that an endpoint that scales should have",
            ["ollama_endpoint"],
            registry=registry,
        )

    @contextmanager
    def as_leader(self) -> Iterator[None]:
        try:
            with self.leading.track_inprogress():
                yield
        finally:
            self.desired_servers.clear()


@asynccontextmanager
async def serve_metrics(
    metrics: Metrics, is_ready: asyncio.Event, host: str, port: int
) -> AsyncIterator[None]:
    # Neither check follows the API server's health: a restart would not help, and would lose the seal key.
    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if is_ready.is_set():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="no snapshot or webhook certificate yet; the log says why\n")

    app = web.Application()
    app.router.add_get("/livez", live)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/metrics", make_aiohttp_handler(metrics.registry))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
