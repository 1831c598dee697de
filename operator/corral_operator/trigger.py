"""The signal that wakes one of the operator's loops."""

import asyncio
from contextlib import suppress


class Trigger:
    """Wakes a loop once, however often it fires. Firing while the loop works wakes it again."""

    def __init__(self) -> None:
        self._fired = asyncio.Event()

    def fire(self) -> None:
        self._fired.set()

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._fired.wait()
        self._fired.clear()
