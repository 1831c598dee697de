"""A simulated server's GPU, which its running requests share."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial

from benchmarks.fleet.clock import Clock


class Processor:
    """With n pieces of work at once, each goes 1 + `slowdown` x (n - 1) times slower than alone."""

    def __init__(self, clock: Clock, slowdown: float) -> None:
        self._clock, self._slowdown = clock, slowdown
        self._work: list[tuple[float, int, Callable[[], None]]] = []  # by the `_progress` at which each ends
        self._order = itertools.count()
        self._progress = self._progress_at = 0.0
        self._timer = 0  # the number of the only timer that still counts

    def run(self, seconds: float, then: Callable[[], None]) -> None:
        """Does work that would take `seconds` alone."""
        if not self._slowdown:
            self._clock.after(seconds, then)
            return
        self._advance()
        heapq.heappush(self._work, (self._progress + seconds, next(self._order), then))
        self._set_timer()

    def _factor(self) -> float:
        return 1 + self._slowdown * max(len(self._work) - 1, 0)

    def _advance(self) -> None:
        now = self._clock.now
        self._progress += (now - self._progress_at) / self._factor()
        self._progress_at = now

    def _set_timer(self) -> None:
        self._timer += 1
        if self._work:
            left = max(self._work[0][0] - self._progress, 0.0)
            self._clock.after(left * self._factor(), partial(self._end_first, self._timer))

    def _end_first(self, timer: int) -> None:
        if timer == self._timer:
            self._advance()
            then = heapq.heappop(self._work)[2]
            self._set_timer()
            then()
