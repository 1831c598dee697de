"""Follows files that are replaced while a process runs: certificates, tokens, manifests and snapshots.

A change is found by comparing what a path leads to. Change notices would miss the symlink swap of a
mounted Secret, a folder that is replaced, and a file mounted into a container.
"""

import asyncio
import logging
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.5
_MOST_POLLS = 3  # that a change waits for other files to come to rest
_TICK_NS = 100_000_000  # more than one step of the clock that stamps files


class Fingerprint(NamedTuple):
    """What `stat` says of a file: it differs once the content may."""

    inode: int = 0
    changed_ns: int = 0
    modified_ns: int = 0
    size: int = 0


Fingerprints = dict[Path, Fingerprint | None]  # None: the path leads nowhere


def fingerprints(paths: Iterable[Path]) -> Fingerprints:
    return {path: _fingerprint(path) for path in paths}


def _fingerprint(path: Path) -> Fingerprint | None:
    try:
        found = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(found.st_mode):  # a pipe can be read only once, so it never counts as changed
        return Fingerprint(found.st_ino)
    return Fingerprint(found.st_ino, found.st_ctime_ns, found.st_mtime_ns, found.st_size)


class Reloader(Generic[T]):
    """What `load` makes of some files, as they are now. While they are unusable, the last good value."""

    def __init__(self, name: str, load: Callable[..., T], *paths: Path) -> None:
        """Loads the files. Raises OSError or ValueError, as `load` does, if they are unusable."""
        self._name, self._load, self._paths = name, load, paths
        self._failing = False
        self._reload(fingerprints(paths))

    def current(self) -> T:
        found = fingerprints(self._paths)
        changed = found != self._loaded
        try:
            if changed or self._too_fresh:
                self._reload(found)
        except (OSError, ValueError) as error:
            if not self._failing:
                log.error("Keeping the last good %s: %s", self._name, error)
            self._failing = True
        else:
            self._failing = False
            if changed:
                log.info("Read %s again", self._name)
        return self._value

    def _reload(self, found: Fingerprints) -> None:
        """Loads the value. `found` is taken before, so that a change during the load causes another."""
        # A second write within one tick of the clock would leave the fingerprint as it is.
        now = time.time_ns()
        too_fresh = any(each and abs(now - each.changed_ns) < _TICK_NS for each in found.values())
        self._value = self._load(*self._paths)
        self._loaded, self._too_fresh = found, too_fresh


async def changes(
    files: Callable[[], Iterable[Path]], retry: Callable[[], bool] = lambda: False
) -> AsyncIterator[Fingerprints]:
    """Polls `files`. Yields at first, after each change, and for as long as `retry` asks for it.

    It waits for the files to come to rest, but not for long, so that one busy file holds up no other.
    It yields the fingerprints of the poll before: a file that no longer has its own is being written.
    """
    reported = previous = None
    waited = 0
    while True:
        current = await asyncio.to_thread(lambda: fingerprints(files()))
        if previous is not None and (current != reported or retry()):
            waited += 1
            if current == previous or waited >= _MOST_POLLS:
                reported, waited = previous, 0
                yield previous
        previous = current
        await asyncio.sleep(_POLL_SECONDS)
