"""Long work on the event loop, cut into slices between which other tasks run."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.002


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a pause whenever a slice's time has gone into making and using them."""
    pause_at = monotonic() + _SLICE_SECONDS
    for item in items:
        yield item
        if monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = monotonic() + _SLICE_SECONDS
