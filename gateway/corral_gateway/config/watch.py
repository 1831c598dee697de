"""Noticing that files changed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from corral_pool.manifests import files_in

_INTERVAL = 0.5


async def changes(paths: Sequence[Path]) -> AsyncIterator[None]:
    """Yields once at first, then whenever the files have changed and come to rest.

    It compares what the paths lead to. Change notices would miss the symlink swap of a mounted
    Secret, a folder that is replaced, and a file mounted into a container.
    """
    reported = previous = None
    while True:
        current = await asyncio.to_thread(_fingerprint, paths)
        if current == previous != reported:
            reported = current
            yield
        previous = current
        await asyncio.sleep(_INTERVAL)


def _fingerprint(paths: Sequence[Path]) -> dict[Path, tuple[int, int, int]]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # what is missing differs from what was there
            for file in files_in(path) if path.is_dir() else [path]:
                with contextlib.suppress(OSError):
                    stat = file.stat()
                    found[file] = (stat.st_ino, stat.st_ctime_ns + stat.st_mtime_ns, stat.st_size)
    return found
