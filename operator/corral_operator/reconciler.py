"""The one loop that decides what the pool is: list, compile, store, then hand on.

It waits for the API server only. Pushes and status writes run in other tasks, so neither a dead
gateway nor a thousand patches delay the next change.
"""

import asyncio
import logging

from corral_operator.gateways import Fleet
from corral_operator.keys import KeyKeeper
from corral_operator.kube import Kube, KubeError
from corral_operator.listing import Lister
from corral_operator.metrics import Metrics
from corral_operator.publisher import Publisher
from corral_operator.settings import Settings
from corral_operator.store import SnapshotStore
from corral_operator.targets import find_targets
from corral_operator.waking import Alarm
from corral_pool.compiler import compile_pool

_RESYNC_SECONDS = 30.0  # the longest that a change which no watch saw goes unnoticed
_PAUSE_SECONDS = 0.05  # between passes, so that a burst of changes becomes few revisions
_LONGEST_BACKOFF_SECONDS = 5.0

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self, settings: Settings, kube: Kube, fleet: Fleet, publisher: Publisher, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._publisher = publisher
        self._metrics = metrics
        self.store = SnapshotStore(kube, settings.snapshot_secret)
        self._keys = KeyKeeper(kube, settings)
        self.lister = Lister(kube)

    async def run(self, alarm: Alarm, synced: asyncio.Event) -> None:
        pause = _PAUSE_SECONDS
        while True:
            try:
                with self._metrics.reconcile_seconds.time():
                    await self._reconcile()
            except Exception as error:
                # Gateways keep what they hold, and trying again is all that a restart would do.
                logger.error("Cannot reconcile: %s", error, exc_info=not isinstance(error, KubeError))
                self._metrics.reconcile_failures.inc()
                pause = min(pause * 3, _LONGEST_BACKOFF_SECONDS)
                alarm.ring()
            else:
                synced.set()
                pause = _PAUSE_SECONDS
            await asyncio.sleep(pause)
            await alarm.wait(_RESYNC_SECONDS)

    async def _reconcile(self) -> None:
        # Read before the list: if another operator stores a later view meanwhile, our write conflicts.
        secret = await self.store.read()
        await self._keys.ensure_first_key(
            snapshot_stored=bool(secret and "snapshot" in secret.get("data", {}))
        )
        listing = await self.lister.read()
        compiled = compile_pool(listing.manifests())
        edition = await self.store.write(secret, compiled.snapshot, self._fleet.last_reports())

        # No await between these two: status must pair a snapshot with the views of that snapshot.
        self._fleet.deliver(edition, find_targets(listing.gateway_pods, self._settings.gateway_urls))
        self._publisher.follow([*listing.endpoints, *listing.routes], compiled)

        self._metrics.revision.set(edition.revision)
        self._metrics.last_sync.set_to_current_time()
        await self._keys.announce(listing.secrets, compiled.verdicts)
