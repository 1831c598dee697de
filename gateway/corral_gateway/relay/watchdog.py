"""Ending a request from outside its task: the client left, or its server vanished.

One timer serves all requests, and most are over before it first looks at them. That is much
cheaper than a timer and a listening task for each.
"""

import asyncio
from types import TracebackType

from starlette.types import Receive

from corral_gateway.errors import ClientLeft, Refusal, ServerFault
from corral_gateway.inventory.servers import LiveServer
from corral_pool import probe

_TICK = 0.05


class Watchdog:
    def __init__(self) -> None:
        self.guards: set[Guard] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, guard: "Guard") -> None:
        self.guards.add(guard)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_TICK, self._tick) if self.guards else None
        for guard in self.guards:
            guard.check(loop.time())


class Guard:
    """Inside `with guard:`, `interrupt(cause)` raises the cause at whatever the task awaits.

    Call `interrupt` from other tasks only. A guard can be entered again, for the next attempt.
    """

    __slots__ = ("_cause", "_heard_at", "_listener", "_receive", "_task", "_watchdog", "heard", "server")

    def __init__(self, watchdog: Watchdog, receive: Receive) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watchdog = watchdog
        self._receive = receive
        self._listener: asyncio.Task[None] | None = None
        self._cause: Refusal | None = None
        self._heard_at = 0.0
        self.heard = False  # set at each chunk, which is cheaper than reading the clock
        self.server: LiveServer | None = None

    def __enter__(self) -> "Guard":
        self._watchdog.add(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watchdog.guards.discard(self)
        if self._listener is not None:
            self._listener.cancel()
        cause, self._cause, self._listener = self._cause, None, None
        if cause is not None and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise cause from None

    def interrupt(self, cause: Refusal) -> None:
        if self._cause is None and self in self._watchdog.guards:
            self._cause = cause
            self._task.cancel()

    def check(self, now: float) -> None:
        if self.heard:
            self.heard, self._heard_at = False, now
        if self.server and self.server.silent and now - self._heard_at > probe.TIMEOUT:
            self.interrupt(ServerFault(503, self.server.probe_problem, retry_after=2))
        if self._listener is None:
            self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientLeft())
