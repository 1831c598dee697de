"""The Secret that holds the seal key and the sealed snapshot, which gateways mount."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from corral_operator.conditions import ConditionState, Reason
from corral_operator.kube import SECRETS, Kube, KubeError, Manifest, secret_entries, with_entries
from corral_operator.last_good import with_access_of
from corral_operator.settings import MANAGED_LABELS
from corral_pool.model_notes import without_notes
from corral_pool.report import Report
from corral_pool.sealing import Seal, SealError, new_seal_key
from corral_pool.snapshot import Snapshot

_POLL_SECONDS = 2.0
_LARGEST_SECRET = 2**20  # bytes, in all its values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SealedSnapshot:
    """A snapshot as it is stored and pushed."""

    revision: int
    digest: str
    seal_key: bytes = field(repr=False)
    sealed: bytes = field(repr=False)

    def open(self) -> Snapshot:
        return Seal(self.seal_key).open_snapshot(self.sealed)

    def is_held_by(self, report: Report) -> bool:
        return (report.revision, report.digest) == (self.revision, self.digest)

    def is_refused_by(self, report: Report) -> bool:
        return report.revision >= self.revision and not self.is_held_by(report)


def next_revision(digest: str, last: SealedSnapshot | None, reports: Iterable[Report]) -> int:
    """The last revision while it has this content and every gateway would take it, else a higher one."""
    reports = list(reports)
    if last and last.digest == digest and not any(last.is_refused_by(report) for report in reports):
        return last.revision
    return 1 + max([last.revision if last else 0, *(report.revision for report in reports)])


@dataclass(frozen=True)
class WriteResult:
    """What came of storing a snapshot."""

    stored: SealedSnapshot | None  # what gateways should hold; None if no snapshot was ever stored
    refusal: ConditionState | None = None  # why that is not the wanted one, or is not in the Secret


class SnapshotStore:
    """Reads and writes the snapshot Secret, and gives each snapshot its revision."""

    def __init__(self, kube: Kube, name: str) -> None:
        self._kube = kube
        self._name = name
        self._last: SealedSnapshot | None = None  # outlives the Secret, so that it can be made again
        self._version = ""  # of the Secret, when it was last read or written

    async def read(self) -> Manifest | None:
        return await self._kube.get(SECRETS, self._name)

    def was_changed(self, secret: Manifest | None) -> bool:
        """Whether someone else has changed the Secret since the last `write`."""
        return (secret["metadata"]["resourceVersion"] if secret else "") != self._version

    async def write(self, secret: Manifest | None, snapshot: Snapshot, reports: list[Report]) -> WriteResult:
        """Makes `secret`, as last read, hold this snapshot. Writes nothing if it already does."""
        secret = secret or {"metadata": {"name": self._name, "labels": MANAGED_LABELS}}
        self._version = secret["metadata"].get("resourceVersion", "")
        data = secret_entries(secret)
        key, sealed = self._choose_key(data.get("seal-key", b"")), data.get("snapshot", b"")
        unchanged = self._last and (self._last.seal_key, self._last.sealed) == (key, sealed)
        known = [stored for stored in (None if unchanged else _open(key, sealed), self._last) if stored]
        last = max(known, key=lambda stored: stored.revision, default=None)

        async def save(wanted: Snapshot) -> tuple[SealedSnapshot, ConditionState | None]:
            """Stores it, without the notes on declared models if only they are in the way."""
            whole = _sealed(wanted, key, last, reports)
            refusal = await self._save(secret, whole)
            if refusal and (bare := without_notes(wanted)) != wanted:
                smaller = _sealed(bare, key, last, reports)
                if not (refusal := await self._save(secret, smaller)):
                    return smaller, None
            return whole, refusal

        stored, refusal = await save(snapshot)
        if refusal:
            if last is None:
                return WriteResult(None, refusal)
            if (last_good := with_access_of(snapshot, last.open())).digest() != stored.digest:
                stored, _ = await save(last_good)  # it is pushed even if this fails too
        self._last = stored
        return WriteResult(stored, refusal)

    async def poll(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` when someone else changes the Secret, and when the API server is back.

        The watch on Secrets selects by a label that this one must not have: it would pass for a key.
        """
        unreachable = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                secret = await self._kube.get(SECRETS, self._name, metadata_only=True)
            except KubeError:  # the reconcile loop reports an API server in trouble
                unreachable = True
                continue
            # A watch that starts again says nothing of what was deleted meanwhile.
            if unreachable or self.was_changed(secret):
                on_change()
            unreachable = False

    async def _save(self, secret: Manifest, stored: SealedSnapshot) -> ConditionState | None:
        """Writes the Secret, and returns why that was refused, if it was."""
        wanted = {"seal-key": stored.seal_key, "snapshot": stored.sealed}
        if secret_entries(secret) == wanted:
            return None
        if sum(map(len, wanted.values())) > _LARGEST_SECRET:
            message = f"The pool's config is over the 1 MiB that Secret {self._name} can hold"
            return ConditionState("False", Reason.SNAPSHOT_TOO_LARGE, message)
        try:
            saved = await self._kube.save(SECRETS, with_entries(secret, wanted))
        except KubeError as error:
            if not error.is_refusal:
                raise
            return ConditionState("False", Reason.STORE_REFUSED, f"Cannot write Secret {self._name}: {error}")
        self._version = saved["metadata"]["resourceVersion"]
        logger.info("Stored revision %d in Secret %s", stored.revision, self._name)
        return None

    def _choose_key(self, in_secret: bytes) -> bytes:
        """The seal key to use: the Secret's, as gateways mount it, or else the one they were last given."""
        with suppress(SealError):
            Seal(in_secret)
            return in_secret
        return self._last.seal_key if self._last else new_seal_key()


def stored_snapshot(secret: Manifest | None) -> Snapshot | None:
    data = secret_entries(secret)
    stored = _open(data.get("seal-key", b""), data.get("snapshot", b""))
    return stored.open() if stored else None


def _sealed(
    snapshot: Snapshot, key: bytes, last: SealedSnapshot | None, reports: list[Report]
) -> SealedSnapshot:
    digest = snapshot.digest()
    revision = next_revision(digest, last, reports)
    if last and (last.revision, last.seal_key) == (revision, key):
        return last
    sealed = Seal(key).seal_snapshot(snapshot.model_copy(update={"revision": revision}))
    return SealedSnapshot(revision, digest, key, sealed)


def _open(key: bytes, sealed: bytes) -> SealedSnapshot | None:
    try:
        snapshot = Seal(key).open_snapshot(sealed)
    except (SealError, ValidationError):
        return None
    return SealedSnapshot(snapshot.revision, snapshot.digest(), key, sealed)
