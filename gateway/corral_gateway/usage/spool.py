"""Unsent usage on disk, so that it outlives its gateway while the ledger is away.

A gateway has at most one file: a line of JSON for its head, then one for each batch. It replaces the file
whole, and holds a lock on it while it lives. So a file that can be locked is left over, and is never torn.
All work on files runs in order on one thread.
"""

import asyncio
import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from corral_gateway import limits
from corral_gateway.slices import in_slices
from corral_gateway.usage.messages import encode
from corral_gateway.usage.records import WRITER_KEPT_SECONDS, Batch

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")
log = logging.getLogger(__name__)

_FORMAT = 1
_PREFIX = "unsent-usage-"
_PARTIAL = ".part"
_CLOCKS_DIFFER_SECONDS = 86400


@dataclass(eq=False)
class Leftover:
    """The file of a gateway that has ended, which this one has locked."""

    path: Path
    batches: list[Batch]  # those that this gateway has yet to send, in order

    @property
    def rows(self) -> int:
        return sum(len(batch.rows) for batch in self.batches)


def is_too_old(batch: Batch) -> bool:
    """Whether the ledger could have stored the batch, and forgotten that."""
    made_at = max(counts.last_at for _, counts in batch.rows)
    return time.time() - made_at > WRITER_KEPT_SECONDS - _CLOCKS_DIFFER_SECONDS


class Spool:
    def __init__(self, folder: Path, ledger_name: Callable[[], bytes]) -> None:
        """`ledger_name` tells this pool's ledger from any other. It may block, and only its hash is kept."""
        self.path = folder / f"{_PREFIX}{os.urandom(8).hex()}.jsonl"
        self._ledger_name = ledger_name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spool")
        self._locked: dict[Path, BinaryIO] = {}
        self._passed_over = {self.path}
        self._has_failed = False

    async def save(self, batches: Iterable[Batch]) -> bool:
        """Makes these the content of this gateway's file. If it cannot, the file stays as it was."""
        lines = [encode(batch) + b"\n" async for batch in in_slices(batches)]
        try:
            await self._run(lambda: self._replace(lines))
        except OSError as error:
            if not self._has_failed:
                log.warning("Cannot keep unsent usage in %s: %s", self.path.parent, error)
            self._has_failed = True
        else:
            self._has_failed = False
        return not self._has_failed

    async def clear(self) -> None:
        await self._run(lambda: self._delete(self.path))

    async def take_leftovers(self, held_rows: int) -> list[Leftover]:
        """Locks and reads the files for this ledger, until their rows and those held fill a buffer."""
        return await self._run(lambda: self._take_all(limits.UNSENT_USAGE_ROWS - held_rows))

    async def discard(self, leftover: Leftover) -> None:
        await self._run(lambda: self._delete(leftover.path))

    def close(self) -> None:
        """Ends the work on files, and frees them for another gateway."""
        self._thread.shutdown()
        for file in self._locked.values():
            file.close()

    async def _run(self, call: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(call)))

    def _ledger(self) -> str:
        return hashlib.sha256(b"ledger " + self._ledger_name()).hexdigest()

    def _replace(self, lines: list[bytes]) -> None:
        head = encode({"format": _FORMAT, "ledger": self._ledger()}) + b"\n"
        partial = self.path.with_suffix(_PARTIAL)
        partial.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as undo:
            file = undo.enter_context(open(partial, "wb", opener=_owner_only))
            undo.callback(partial.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.writelines([head, *lines])
            file.flush()
            os.fsync(file.fileno())
            partial.replace(self.path)
            undo.pop_all()
        self._unlock(self.path)
        self._locked[self.path] = file

    def _delete(self, path: Path) -> None:
        with suppress(OSError):  # a file that stays is sent again, which adds nothing
            path.unlink()
        self._unlock(path)

    def _unlock(self, path: Path) -> None:
        if file := self._locked.pop(path, None):
            file.close()

    def _take_all(self, room: int) -> list[Leftover]:
        try:
            paths = {*self.path.parent.glob(f"{_PREFIX}*")} - self._passed_over
        except OSError:
            return []
        taken = []
        for path in sorted(paths):
            try:
                if room > 0 and (leftover := self._take(path)):
                    taken.append(leftover)
                    room -= leftover.rows
            except (BlockingIOError, FileNotFoundError):
                pass  # another gateway has it, or has sent it
            except (OSError, ValueError, msgspec.ValidationError) as error:
                log.warning("Leaving the usage in %s unsent: %s", path, error)
                self._passed_over.add(path)
        return taken

    def _take(self, path: Path) -> Leftover | None:
        with ExitStack() as undo:
            file = undo.enter_context(path.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return None  # its gateway lives, and has just replaced it
            if path.suffix == _PARTIAL:
                path.unlink()
                return None
            head = msgspec.convert(json.loads(file.readline()), dict[str, object])
            if head.get("format") != _FORMAT:
                raise ValueError("it has the format of another release")
            if head.get("ledger") != self._ledger():
                raise ValueError("it is for another database, gateway or seal key")
            batches = [msgspec.convert(json.loads(line), Batch) for line in file]
            undo.pop_all()
        self._locked[path] = file
        return Leftover(path, [batch for batch in batches if batch.rows])


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
