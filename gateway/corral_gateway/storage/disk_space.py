"""The disk space of an SQLite file: how far it may grow, and a reserve for when the disk is full.

SQLite needs space even to delete, and to open a file: each change goes to its write-ahead log (WAL) first.
"""

import math
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RESERVE_BYTES = 4 << 20
_BLOCK_BYTES = 64 << 10


class DiskSpace:
    """Keeps the reserve, a file beside the database that only takes up space."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lent_whole: bool | None = None  # while the reserve is lent, whether all of it was there

    @property
    def reserve_bytes(self) -> int:
        """The size of a whole reserve, which is at most a quarter of a small disk."""
        capacity = shutil.disk_usage(self._reserve.parent).total or math.inf
        return int(min(_RESERVE_BYTES, capacity / 4, _file_size_limit() / 4))

    def largest_file(self) -> float:
        """The size that the database can grow to without taking from the reserve."""
        size = self._file.stat().st_size
        if not self.fill_reserve():
            return size
        disk = shutil.disk_usage(self._reserve.parent)
        free = disk.free if disk.total else math.inf  # some file systems do not say
        lent = 0 if self._lent_whole is None else self.reserve_bytes
        return min(size + max(free - lent, 0), _file_size_limit())

    def fill_reserve(self) -> bool:
        """Takes as much of the reserve's space as there is, and says whether that is all of it."""
        if self._lent_whole is not None:
            return self._lent_whole
        wanted = self.reserve_bytes
        try:
            with open(self._reserve, "ab", buffering=0, opener=_private) as reserve:
                while (missing := wanted - os.fstat(reserve.fileno()).st_size) > 0:
                    # Zeros would take no space on a disk that compresses.
                    reserve.write(os.urandom(min(missing, _BLOCK_BYTES)))
        except OSError:
            return False
        return True

    @contextmanager
    def reserve_lent(self) -> Iterator[None]:
        """Frees the reserve's space for the block, and then takes it back before another program can."""
        self._lent_whole = self.fill_reserve()
        try:
            self._reserve.unlink(missing_ok=True)
            yield
        finally:
            self._lent_whole = None
            self.fill_reserve()

    @property
    def _reserve(self) -> Path:
        return Path(f"{self._file.resolve()}-reserve")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _file_size_limit() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return math.inf if limit == resource.RLIM_INFINITY else limit
