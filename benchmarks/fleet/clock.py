"""Virtual time, which runs as fast as it can or at the pace of real time."""

import asyncio
import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, delay: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def run(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = until


class RealClock(Clock):
    """Keeps pace with the running event loop. Call `catch_up` before anything that reads the time."""

    def after(self, delay: float, action: Callable[[], None]) -> None:
        super().after(delay, action)
        due = self.now + delay
        # The loop may wake a little early.
        asyncio.get_running_loop().call_at(due, self.catch_up, due)

    def catch_up(self, at_least: float = 0.0) -> None:
        self.run(max(asyncio.get_running_loop().time(), at_least, self.now))
