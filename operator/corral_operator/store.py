"""The Secret that holds the seal key and the sealed snapshot, which gateways mount."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from corral_operator.conditions import Finding, Reason
from corral_operator.kube import SECRETS, Kube, KubeError, Manifest, secret_entries, with_entries
from corral_operator.settings import MANAGED_LABELS
from corral_operator.unstored import with_access_of
from corral_pool.report import Report
from corral_pool.sealing import Seal, SealError, new_seal_key
from corral_pool.snapshot import Snapshot

_GUARD_SECONDS = 2.0
_LARGEST_SECRET = 2**20  # bytes, in all its values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Edition:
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


def next_revision(digest: str, last: Edition | None, reports: Iterable[Report]) -> int:
    """The last revision while it has this content and every gateway would take it, else a higher one."""
    reports = list(reports)
    if last and last.digest == digest and not any(last.is_refused_by(report) for report in reports):
        return last.revision
    return 1 + max([last.revision if last else 0, *(report.revision for report in reports)])


@dataclass(frozen=True)
class Outcome:
    edition: Edition | None  # what gateways should hold; None if no snapshot was ever stored
    refusal: Finding | None = None  # why that is not the wanted one, or is not in the Secret


class SnapshotStore:
    def __init__(self, kube: Kube, name: str) -> None:
        self._kube = kube
        self._name = name
        self._last: Edition | None = None  # outlives the Secret, so that it can be made again
        self._version = ""  # of the Secret, when it was last read or written

    async def read(self) -> Manifest | None:
        return await self._kube.get(SECRETS, self._name)

    def was_changed(self, secret: Manifest | None) -> bool:
        """By someone else, since the last `write`."""
        return (secret["metadata"]["resourceVersion"] if secret else "") != self._version

    async def write(self, secret: Manifest | None, snapshot: Snapshot, reports: list[Report]) -> Outcome:
        """Make `secret`, as last read, hold this snapshot. Writes nothing if it already does."""
        secret = secret or {"metadata": {"name": self._name, "labels": MANAGED_LABELS}}
        self._version = secret["metadata"].get("resourceVersion", "")
        data = secret_entries(secret)
        key, sealed = self._choose_key(data.get("seal-key", b"")), data.get("snapshot", b"")
        unchanged = self._last and (self._last.seal_key, self._last.sealed) == (key, sealed)
        known = [edition for edition in (None if unchanged else _open(key, sealed), self._last) if edition]
        last = max(known, key=lambda edition: edition.revision, default=None)

        edition = _edition(snapshot, key, last, reports)
        if refusal := await self._save(secret, edition):
            if last is None:
                return Outcome(None, refusal)
            refused, edition = edition, _edition(with_access_of(snapshot, last.open()), key, last, reports)
            if edition.digest != refused.digest:
                await self._save(secret, edition)  # it is pushed even if this fails too
        self._last = edition
        return Outcome(edition, refusal)

    async def guard(self, on_change: Callable[[], None]) -> None:
        """Tell when someone else changes or deletes the Secret, and when the API server is back.

        The watch on Secrets selects by a label that this one must not have: it would pass for a key.
        """
        away = False
        while True:
            await asyncio.sleep(_GUARD_SECONDS)
            try:
                secret = await self._kube.get(SECRETS, self._name, metadata_only=True)
            except KubeError:  # the reconcile loop reports an API server in trouble
                away = True
                continue
            # A watch that starts again says nothing of what was deleted meanwhile.
            if away or self.was_changed(secret):
                on_change()
            away = False

    async def _save(self, secret: Manifest, edition: Edition) -> Finding | None:
        """Returns the refusal, if there is one."""
        wanted = {"seal-key": edition.seal_key, "snapshot": edition.sealed}
        if secret_entries(secret) == wanted:
            return None
        if sum(map(len, wanted.values())) > _LARGEST_SECRET:
            message = f"The pool's config is over the 1 MiB that Secret {self._name} can hold"
            return Finding("False", Reason.SNAPSHOT_TOO_LARGE, message)
        try:
            saved = await self._kube.save(SECRETS, with_entries(secret, wanted))
        except KubeError as error:
            if not error.is_refusal:
                raise
            return Finding("False", Reason.STORE_REFUSED, f"Cannot write Secret {self._name}: {error}")
        self._version = saved["metadata"]["resourceVersion"]
        logger.info("Stored revision %d in Secret %s", edition.revision, self._name)
        return None

    def _choose_key(self, stored: bytes) -> bytes:
        """The Secret's key wins, since gateways mount it; then the one they were last given."""
        with suppress(SealError):
            Seal(stored)
            return stored
        return self._last.seal_key if self._last else new_seal_key()


def stored_snapshot(secret: Manifest | None) -> Snapshot | None:
    data = secret_entries(secret)
    edition = _open(data.get("seal-key", b""), data.get("snapshot", b""))
    return edition.open() if edition else None


def _edition(snapshot: Snapshot, key: bytes, last: Edition | None, reports: list[Report]) -> Edition:
    digest = snapshot.digest()
    revision = next_revision(digest, last, reports)
    if last and (last.revision, last.seal_key) == (revision, key):
        return last
    sealed = Seal(key).seal_snapshot(snapshot.model_copy(update={"revision": revision}))
    return Edition(revision, digest, key, sealed)


def _open(key: bytes, sealed: bytes) -> Edition | None:
    try:
        snapshot = Seal(key).open_snapshot(sealed)
    except (SealError, ValidationError):
        return None
    return Edition(snapshot.revision, snapshot.digest(), key, sealed)
