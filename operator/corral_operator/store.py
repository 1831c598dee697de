"""The Secret that holds the seal key and the sealed snapshot, which gateways mount."""

import asyncio
import base64
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from corral_operator.kube import SECRETS, Kube, KubeError, Manifest
from corral_operator.settings import MANAGED_LABELS
from corral_pool.report import Report
from corral_pool.sealing import Seal, SealError, new_seal_key
from corral_pool.snapshot import Snapshot

_GUARD_SECONDS = 2.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Edition:
    """A snapshot as it is stored and pushed."""

    revision: int
    digest: str
    seal_key: bytes = field(repr=False)
    sealed: bytes = field(repr=False)

    def is_held_by(self, report: Report) -> bool:
        return (report.revision, report.digest) == (self.revision, self.digest)

    def is_refused_by(self, report: Report) -> bool:
        return report.revision >= self.revision and not self.is_held_by(report)


def next_revision(digest: str, last: Edition | None, reports: Iterable[Report]) -> int:
    """The last revision while it has this content and every gateway would take it, else a higher one."""
    reports = list(reports)
    if last and last.digest == digest and not any(last.is_refused_by(report) for report in reports):
        return last.revision
    return 1 + max([last.revision if last else 0, *(report.revision for report in reports)])


class SnapshotStore:
    def __init__(self, kube: Kube, name: str) -> None:
        self._kube = kube
        self._name = name
        self._last: Edition | None = None  # outlives the Secret, so that it can be made again
        self._version = ""  # of the Secret, when it last held that edition

    async def read(self) -> Manifest | None:
        return await self._kube.get(SECRETS, self._name)

    async def write(self, secret: Manifest | None, snapshot: Snapshot, reports: Iterable[Report]) -> Edition:
        """Make `secret`, as last read, hold this snapshot. Writes nothing if it already does."""
        secret = secret or {"metadata": {"name": self._name, "labels": MANAGED_LABELS}}
        data = {name: base64.b64decode(value) for name, value in secret.get("data", {}).items()}
        key = self._choose_key(data.get("seal-key", b""))
        stored = _open(key, data.get("snapshot", b""))
        known = [edition for edition in (stored, self._last) if edition]
        last = max(known, key=lambda edition: edition.revision, default=None)

        digest = snapshot.digest()
        revision = next_revision(digest, last, reports)
        if last and (last.revision, last.seal_key) == (revision, key):
            edition = last
        else:
            sealed = Seal(key).seal_snapshot(snapshot.model_copy(update={"revision": revision}))
            edition = Edition(revision, digest, key, sealed)

        wanted = {"seal-key": key, "snapshot": edition.sealed}
        if data != wanted:
            encoded = {name: base64.b64encode(value).decode() for name, value in wanted.items()}
            secret = await self._kube.save(SECRETS, {**secret, "data": encoded})
            logger.info("Stored revision %d in Secret %s", revision, self._name)
        self._last, self._version = edition, secret["metadata"]["resourceVersion"]
        return edition

    async def guard(self, on_change: Callable[[], None]) -> None:
        """Tell when someone else changes or deletes the Secret.

        The watch on Secrets selects by a label that this one must not have: it would pass for a key.
        """
        while True:
            await asyncio.sleep(_GUARD_SECONDS)
            with suppress(KubeError):  # the reconcile loop reports an API server in trouble
                secret = await self._kube.get(SECRETS, self._name, metadata_only=True)
                if secret is None or secret["metadata"]["resourceVersion"] != self._version:
                    on_change()

    def _choose_key(self, stored: bytes) -> bytes:
        """The Secret's key wins, since gateways mount it; then the one they were last given."""
        with suppress(SealError):
            Seal(stored)
            return stored
        return self._last.seal_key if self._last else new_seal_key()


def _open(key: bytes, sealed: bytes) -> Edition | None:
    try:
        snapshot = Seal(key).open_snapshot(sealed)
    except (SealError, ValidationError):
        return None
    return Edition(snapshot.revision, snapshot.digest(), key, sealed)
