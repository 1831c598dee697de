"""Giving freed memory back to the system.

Once glibc has seen a large body freed, it keeps the next ones on its heap, and holds on to that memory for
good. Making it map each one anew would slow every large request, so the heap is trimmed now and then.
"""

import asyncio
import ctypes
import platform

_EVERY_SECONDS = 1.0


def keep_trimming(loop: asyncio.AbstractEventLoop) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    malloc_trim = ctypes.CDLL(None).malloc_trim

    def trim() -> None:
        malloc_trim(0)
        loop.call_later(_EVERY_SECONDS, trim)

    loop.call_later(_EVERY_SECONDS, trim)
