"""A pool that an operator delivers: by push, and through the mounted Secret."""

import logging
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from corral_gateway.config.settings import CannotStart
from corral_pool.reloading import changes
from corral_pool.sealing import Seal, SealError
from corral_pool.snapshot import Snapshot

log = logging.getLogger(__name__)


class StaleSnapshot(Exception):
    """A snapshot was refused, as the gateway holds a later revision."""


class PushedSource:
    """Serves the latest sealed snapshot, whether it was pushed or read from the file."""

    def __init__(self, key_file: Path, snapshot_file: Path | None, apply: Callable[[Snapshot], None]) -> None:
        self._key_file = key_file
        self._snapshot_file = snapshot_file
        self._apply = apply
        self._current: Snapshot | None = None
        try:
            self.seal = Seal(key_file.read_bytes())
        except (OSError, SealError) as error:
            raise CannotStart(f"--seal-key-file: {error}") from None
        self._reread()

    def take(self, sealed: bytes) -> None:
        snapshot = self.seal.open_snapshot(sealed)
        if snapshot == self._current:
            return
        if self._current is not None and snapshot.revision <= self._current.revision:
            raise StaleSnapshot(f"revision {snapshot.revision} is not later than {self._current.revision}")
        self._current = snapshot
        self._apply(snapshot)
        log.info("Serving revision %d", snapshot.revision)

    async def follow(self) -> None:
        async for _ in changes(lambda: [path for path in (self._key_file, self._snapshot_file) if path]):
            self._reread()

    def _reread(self) -> None:
        try:
            self.seal = Seal(self._key_file.read_bytes())
            if self._snapshot_file:
                self.take(self._snapshot_file.read_bytes())
        except StaleSnapshot:
            pass  # the kubelet updates the mount well after the push
        except (OSError, SealError, ValidationError) as error:
            log.warning("Cannot read the stored snapshot, so waiting for a push: %s", error)
