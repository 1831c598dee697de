"""Wires the operator's parts together, and runs them until a signal comes or one of them dies."""

import asyncio
import logging
import signal

import httpx2
from kubernetes.aio.client import ApiClient

from corral_operator.election import LeaderElector
from corral_operator.gateways import SnapshotPusher
from corral_operator.kube import Kube, load_credentials
from corral_operator.metrics import Metrics, serve_metrics
from corral_operator.reconciler import Reconciler
from corral_operator.scaling.scaler import Scaler
from corral_operator.scaling.worker import Links
from corral_operator.settings import Settings
from corral_operator.sidecar.webhook import run_webhook
from corral_operator.status_writer import StatusWriter
from corral_operator.trigger import Trigger
from corral_operator.valkey_password import ensure_valkey_password
from corral_operator.watching import watch

_WATCH_START_SECONDS = 2.0

logger = logging.getLogger(__name__)


class _Stopped(Exception):
    """Ends a task group, and with it the tasks that would run forever."""


async def run_operator(settings: Settings) -> None:
    stop, synced, ready = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    metrics = Metrics()
    async with (
        ApiClient(await load_credentials(settings.kubeconfig)) as api,
        # Each call has its own deadline. Gateways are reached directly, whatever HTTP_PROXY says.
        httpx2.AsyncClient(
            timeout=None, trust_env=False, limits=httpx2.Limits(max_connections=None)
        ) as client,
        serve_metrics(metrics, ready, settings.metrics_host, settings.metrics_port),
    ):
        logger.info("Running pool %s in namespace %s", settings.name, settings.namespace)
        kube = Kube(api, settings.namespace)
        relist, rewrite_status = Trigger(), Trigger()
        watcher: asyncio.Task[None] | None = None
        reconciler: Reconciler | None = None

        def mark_ready() -> None:
            # With a webhook, only its certificate counts: no trouble with the pool may stop admission.
            if not settings.sidecar:
                ready.set()

        async def lead() -> None:
            """Runs all that only the leader may do. Losing the Lease cancels it."""
            nonlocal reconciler
            with metrics.as_leader():
                async with asyncio.TaskGroup() as tasks:
                    pusher = SnapshotPusher(
                        tasks, client, metrics, on_change=rewrite_status.fire, on_gateway_ahead=relist.fire
                    )
                    status_writer = StatusWriter(kube, pusher, metrics, rewrite_status, on_stale=relist.fire)
                    pulls, set_scale = status_writer.puller.pulls, status_writer.set_scale
                    scaler = Scaler(tasks, Links(kube, pusher.readings, pulls, relist.fire, set_scale))
                    pusher.on_reading = scaler.wake
                    former = reconciler
                    reconciler = Reconciler(settings, kube, pusher, status_writer, scaler, metrics)
                    if former:  # the watches go by the lister, and the store remembers the seal key
                        reconciler.lister, reconciler.store = former.lister, former.store
                    tasks.create_task(reconciler.run(relist, synced))
                    tasks.create_task(reconciler.store.poll(relist.fire))
                    tasks.create_task(status_writer.run())
                    tasks.create_task(reconciler.workloads.run(relist.fire))

        async def start_watching() -> None:
            # kopf never notices a CRD that comes late, and a first sync proves that both are there.
            nonlocal watcher
            await synced.wait()
            assert reconciler
            mark_ready()
            watcher = asyncio.create_task(watch(settings, reconciler.lister, relist.fire, stop))
            watcher.add_done_callback(lambda _: stop.set())
            # What was deleted between that sync and the start of the watches causes no event.
            await asyncio.sleep(_WATCH_START_SECONDS)
            relist.fire()

        try:
            async with asyncio.TaskGroup() as tasks:
                if settings.sidecar:
                    tasks.create_task(run_webhook(kube, settings.sidecar, settings.metrics_host, ready))
                if settings.valkey_secret:
                    tasks.create_task(ensure_valkey_password(kube, settings.valkey_secret))
                elector = LeaderElector(kube, settings)
                tasks.create_task(elector.run(lead, mark_ready) if settings.leader_elect else lead())
                tasks.create_task(start_watching())
                await stop.wait()
                raise _Stopped
        except* _Stopped:
            logger.info("Stopping; the gateways keep serving")
        except* OSError as errors:  # such as the webhook's port being taken
            raise errors.exceptions[0] from None
    if watcher:
        # kopf is already on its way out, unless the signal came just before it took them over.
        await asyncio.wait([watcher], timeout=3)
        if watcher.done():
            watcher.result()
