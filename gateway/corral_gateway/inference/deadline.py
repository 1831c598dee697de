"""Ending a wait from outside its task, when its time is up or its server has vanished.

One timer serves all calls, and most are over before it first looks at them. That is much cheaper than a
timer for each. A wait in the queue has its own, as thousands may be open for minutes.
"""

import asyncio
from time import monotonic
from types import TracebackType
from typing import Self

from corral_gateway.errors import GatewayError, Unreachable, UpstreamTimeout
from corral_gateway.inventory.servers import LiveServer
from corral_pool import probe

_TICK = 0.05
_NO_SLOT = "no server had a free slot within the route's queue timeout"


def queue_timeout(message: str = _NO_SLOT) -> GatewayError:
    return GatewayError(503, message, retry_after=5, cause="queue_timeout")


class Watchdog:
    """The timer that checks the deadline of every open call."""

    def __init__(self) -> None:
        self.deadlines: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, deadline: "Deadline") -> None:
        self.deadlines.add(deadline)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self.deadlines else None
        now = monotonic()
        for deadline in self.deadlines:
            deadline.check(now)


class Deadline:
    """Inside `with deadline.waiting(...)` or `with deadline.calling(...)`, an overdue await raises a
    GatewayError. It can be entered again, for the next attempt."""

    __slots__ = (
        "_error",
        "_limit",
        "_message",
        "_server",
        "_since",
        "_streaming",
        "_task",
        "_timer",
        "_watchdog",
        "heard",
        "paused",
    )

    def __init__(self, watchdog: Watchdog) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watchdog = watchdog
        self._error: GatewayError | None = None
        self._server: LiveServer | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._message = _NO_SLOT
        self._since = self._limit = 0.0
        self._streaming = False
        self.heard = False  # set at each chunk, which is cheaper than reading the clock
        self.paused = False  # while it is the sink that is slow, and not the server

    def waiting(self, seconds: float, message: str = _NO_SLOT) -> Self:
        """For a wait in the queue. However little time is left, Valkey gets a moment to confirm a slot."""
        self._server, self._limit, self._message = None, max(seconds, _TICK), message
        return self

    def calling(self, server: LiveServer, seconds: float) -> Self:
        """For a call to a server, which counts as in flight there meanwhile."""
        self._server, self._limit = server, seconds
        return self

    def expect_chunks(self, seconds: float) -> None:
        """From now on the limit is on the gap between chunks."""
        self._streaming, self._limit = True, seconds

    def __enter__(self) -> Self:
        self._since, self._streaming, self.paused = monotonic(), False, False
        if self._server is None:
            self._timer = asyncio.get_running_loop().call_later(self._limit, self._end_wait)
        else:
            self._watchdog.add(self)
            self._server.inflight += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._server is not None:
            self._watchdog.deadlines.discard(self)
            self._server.inflight -= 1
        if self._error is not None:
            try:
                if self._task.uncancel() == 0 and kind is asyncio.CancelledError:
                    raise self._error from None
            finally:
                self._error = None

    def check(self, now: float) -> None:
        if self.paused or self._error is not None:
            return
        if self.heard and self._streaming:
            self.heard, self._since = False, now
        quiet, server = now - self._since, self._server
        if quiet > self._limit:
            self._error = self._overdue()
        elif server and server.silent and (quiet > probe.TIMEOUT or not self._streaming):
            self._error = Unreachable(503, server.probe_problem, retry_after=2)
        else:
            return
        self._task.cancel()

    def _end_wait(self) -> None:
        self._error = queue_timeout(self._message)
        self._task.cancel()

    def _overdue(self) -> GatewayError:
        what = "nothing more" if self._streaming else "no response"
        return UpstreamTimeout(504, f"it sent {what} for {self._limit:g} s")
