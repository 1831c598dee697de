"""Giving freed memory back to the system.

Fresh memory costs more than the copy that fills it. So glibc is told to keep what large bodies free, for the
next ones, and its heap is trimmed now and then.
"""

import asyncio
import ctypes
import platform

_EVERY_SECONDS = 1.0
_OPTIONS = {
    -1: 2**26,  # M_TRIM_THRESHOLD and
    -3: 2**25,  # M_MMAP_THRESHOLD, both as high as glibc would ever raise them itself
    -8: 1,  # M_ARENA_MAX, as trimming misses the end of a thread's own heap
}


def keep_trimming(loop: asyncio.AbstractEventLoop) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option, value in _OPTIONS.items():
        libc.mallopt(option, value)

    def trim() -> None:
        libc.malloc_trim(0)
        loop.call_later(_EVERY_SECONDS, trim)

    loop.call_later(_EVERY_SECONDS, trim)
