"""Ending a request from outside its task: the client left, its server vanished, or its time is up.

One timer serves all requests, and most are over before it first looks at them. That is much
cheaper than a timer and a listening task for each.
"""

import asyncio
from time import monotonic
from types import TracebackType

from starlette.types import Receive

from corral_gateway.errors import ClientLeft, GatewayError, Unreachable, UpstreamTimeout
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
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self.guards else None
        now = monotonic()
        for guard in self.guards:
            guard.check(now)


class Guard:
    """Inside `with guard.waiting(...)` or `with guard.calling(...)`, `interrupt(cause)` raises the cause
    at whatever the task awaits.

    Call `interrupt` from other tasks only. A guard can be entered again, for the next attempt.
    """

    __slots__ = (
        "_cause",
        "_limit",
        "_listener",
        "_receive",
        "_server",
        "_since",
        "_streaming",
        "_task",
        "_watchdog",
        "heard",
        "writing",
    )

    def __init__(self, watchdog: Watchdog, receive: Receive) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watchdog = watchdog
        self._receive = receive
        self._listener: asyncio.Task[None] | None = None
        self._cause: GatewayError | None = None
        self._server: LiveServer | None = None
        self._since = self._limit = 0.0
        self._streaming = False
        self.heard = False  # set at each chunk, which is cheaper than reading the clock
        self.writing = False  # it is the client that we wait for

    def waiting(self, seconds: float) -> "Guard":
        self._server, self._limit = None, seconds
        return self

    def calling(self, server: LiveServer, seconds: float) -> "Guard":
        self._server, self._limit = server, seconds
        return self

    def expect_chunks(self, seconds: float) -> None:
        """From now on the limit is on the gap between chunks."""
        self._streaming, self._limit = True, seconds

    def __enter__(self) -> "Guard":
        self._since = monotonic()
        self._watchdog.add(self)
        if self._server is not None:
            self._server.inflight += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watchdog.guards.discard(self)
        if self._server is not None:
            self._server.inflight -= 1
        if self._listener is not None:
            self._listener.cancel()
        cause, self._cause, self._listener = self._cause, None, None
        if cause is not None and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise cause from None

    def interrupt(self, cause: GatewayError) -> None:
        if self._cause is None and self in self._watchdog.guards:
            self._cause = cause
            self._task.cancel()

    def check(self, now: float) -> None:
        if self.heard and self._streaming:
            self.heard, self._since = False, now
        quiet, server = now - self._since, self._server
        if quiet > self._limit:
            self.interrupt(self._overdue())
        elif server and server.silent and (quiet > probe.TIMEOUT or not self._streaming):
            self.interrupt(Unreachable(503, server.probe_problem, retry_after=2))
        if self._listener is None:
            self._listener = asyncio.create_task(self._listen())

    def _overdue(self) -> GatewayError:
        if self._server is None:
            return GatewayError(
                503,
                "no server had a free slot within the route's queue timeout",
                retry_after=5,
                cause="queue_timeout",
            )
        if self.writing:
            return GatewayError(408, f"the client read nothing for {self._limit:g} s")
        return UpstreamTimeout(
            504, f"it sent {'nothing more' if self._streaming else 'no response'} for {self._limit:g} s"
        )

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientLeft())
