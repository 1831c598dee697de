"""The reconcile loop: it lists, compiles and stores the pool, then starts pushes and status writes.

It waits for the API server only. Pushes and status writes run in other tasks, so neither a dead
gateway nor a thousand patches delay the next change.
"""

import asyncio
import logging

from corral_operator.conditions import ConditionState
from corral_operator.events import Event, post_event
from corral_operator.gateways import SnapshotPusher
from corral_operator.keys import KeyReconciler
from corral_operator.kube import SECRETS, Kube, KubeError, Manifest
from corral_operator.last_good import not_served
from corral_operator.listing import Lister
from corral_operator.metrics import Metrics
from corral_operator.scaling.scaler import Scaler
from corral_operator.settings import Settings
from corral_operator.sidecar.workloads import WorkloadSource
from corral_operator.status_writer import StatusWriter
from corral_operator.store import SnapshotStore, stored_snapshot
from corral_operator.targets import find_targets
from corral_operator.trigger import Trigger
from corral_pool.compiler import compile_pool
from corral_pool.model_notes import without_notes
from corral_pool.snapshot import Snapshot

_PAUSE_SECONDS = 0.05  # between passes, so that a burst of changes becomes few revisions
_LONGEST_BACKOFF_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Reconciler:
    """Reconciles the whole pool at each trigger, and on a timer."""

    def __init__(
        self,
        settings: Settings,
        kube: Kube,
        pusher: SnapshotPusher,
        status_writer: StatusWriter,
        scaler: Scaler,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._kube = kube
        self._refusal: ConditionState | None = None
        self._pusher = pusher
        self._status_writer = status_writer
        self._scaler = scaler
        self._metrics = metrics
        self.store = SnapshotStore(kube, settings.snapshot_secret)
        self._keys = KeyReconciler(kube, settings)
        self.lister = Lister(kube, settings.service_namespaces)
        self.workloads = WorkloadSource(kube, settings.sidecar)

    async def run(self, trigger: Trigger, synced: asyncio.Event) -> None:
        pause = _PAUSE_SECONDS
        while True:
            try:
                with self._metrics.reconcile_seconds.time():
                    delivered = await self._reconcile()
            except Exception as error:
                # Gateways keep what they hold, and trying again is all that a restart would do.
                logger.error("Cannot reconcile: %s", error, exc_info=not isinstance(error, KubeError))
                self._metrics.reconcile_failures.inc()
                pause = min(pause * 3, _LONGEST_BACKOFF_SECONDS)
                trigger.fire()
            else:
                if delivered:
                    synced.set()
                pause = _PAUSE_SECONDS
            await asyncio.sleep(pause)
            # No watch tells when a refusal ends.
            await trigger.wait(
                _LONGEST_BACKOFF_SECONDS if self._refusal else self.lister.cache.seconds_to_resync
            )

    async def _reconcile(self) -> bool:
        """Reconciles once, and returns whether there is a snapshot for the gateways."""
        # Read before the list: if another operator stores a later view meanwhile, our write conflicts.
        secret = await self.store.read()
        await self._keys.ensure_first_key(
            snapshot_stored=bool(secret and "snapshot" in secret.get("data", {}))
        )
        if self.store.was_changed(secret):  # perhaps by an operator whose watches are ahead of ours
            self.lister.cache.invalidate()
        listing = await self.lister.read()
        compiled = compile_pool(
            listing.manifests(), listing.unreadable, pruned=True, has_ledger=self._settings.has_ledger
        )
        snapshot = self.workloads.added_to(compiled.snapshot, secret)
        self._status_writer.puller.resume(lambda: stored_snapshot(secret))
        snapshot = self._status_writer.puller.added_to(snapshot)
        await self._scaler.follow(snapshot, listing.endpoints)
        snapshot = self._scaler.added_to(snapshot)
        result = await self.store.write(secret, snapshot, self._pusher.last_reports())
        stored, refusal = result.stored, result.refusal
        store_errors = {}
        if refusal:
            served = without_notes(stored.open()) if stored else Snapshot()
            store_errors = dict.fromkeys(not_served(without_notes(snapshot), served), refusal)

        # No await between these two: status must pair a snapshot with the views of that snapshot.
        if stored:
            self._pusher.deliver(stored, find_targets(listing.gateway_pods, self._settings.gateway_urls))
            self._scaler.delivered()
        self._status_writer.update([*listing.endpoints, *listing.routes], compiled, store_errors)

        self._metrics.revision.set(stored.revision if stored else 0)
        if refusal:
            self._metrics.reconcile_failures.inc()
        else:
            self._metrics.last_sync.set_to_current_time()
        await self._post_events(secret, refusal)
        await self._keys.post_events(listing.secrets, compiled.verdicts)
        return stored is not None

    async def _post_events(self, secret: Manifest | None, refusal: ConditionState | None) -> None:
        """Posts one Event when storing starts to fail, and one when it works again."""
        before, self._refusal = self._refusal, refusal
        about = SECRETS.reference(secret["metadata"] if secret else {"name": self._settings.snapshot_secret})
        if refusal and (before is None or before.reason != refusal.reason):
            await post_event(self._kube, about, Event("Warning", refusal.reason, refusal.message))
        elif before and not refusal:
            await post_event(
                self._kube, about, Event("Normal", "Stored", "The pool's config is stored again")
            )
