"""How the operator's loops sleep."""

import asyncio
from contextlib import suppress


class Alarm:
    """Any number of rings wake the sleeper once. A ring while it works wakes it again."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._rung.wait()
        self._rung.clear()
