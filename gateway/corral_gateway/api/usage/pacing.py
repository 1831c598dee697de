"""Keeps callers' questions from crowding out the ledger's writes."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from corral_gateway import limits
from corral_gateway.errors import GatewayError

T = TypeVar("T")

_LEAST_REST_SECONDS = 0.02
_MOST_REST_SECONDS = 2.0
_REST_PER_SECOND_OF_WORK = 3


@dataclass
class _Queue:
    head: asyncio.Lock = field(default_factory=asyncio.Lock)
    length: int = 0


class Pacer:
    """Runs one call at a time and rests after each. Accounts take turns, so one cannot hold up the others."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._queues: dict[str, _Queue] = {}
        self._running: asyncio.Task[Any] | None = None  # the loop keeps only a weak reference

    async def run(self, account: str, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        queue = self._queues.setdefault(account, _Queue())
        if queue.length >= limits.OPEN_USAGE_QUESTIONS:
            message = f"this key has {queue.length} requests for its usage open already"
            raise GatewayError(429, message, retry_after=1)
        queue.length += 1
        try:
            async with queue.head:
                await self._turn.acquire()
                began = time.monotonic()
                self._running = task = asyncio.create_task(call())
                task.add_done_callback(lambda _: self._rest(task, time.monotonic() - began))
                # The database works on when a client leaves, so the turn ends only with the call.
                return await asyncio.shield(task)
        finally:
            queue.length -= 1
            if not queue.length:
                del self._queues[account]

    def _rest(self, task: asyncio.Task[Any], seconds: float) -> None:
        if not task.cancelled():
            task.exception()  # asyncio would log one that no client waited for
        self._running = None
        rest = min(max(seconds * _REST_PER_SECOND_OF_WORK, _LEAST_REST_SECONDS), _MOST_REST_SECONDS)
        asyncio.get_running_loop().call_later(rest, self._turn.release)
