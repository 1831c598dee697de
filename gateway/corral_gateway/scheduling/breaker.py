"""A circuit breaker: closed, open for a while, then half open for one trial."""

from typing import Literal

State = Literal["closed", "open", "half-open"]

STRIKES = 3
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 120.0
# With no trial for this long, what we knew is too old to act on.
_MEMORY = 600.0


class Breaker:
    __slots__ = ("_pause", "strikes", "trial", "until")

    def __init__(self) -> None:
        self.strikes = 0
        self.until = 0.0
        self.trial = False  # one is under way
        self._pause = _FIRST_PAUSE

    def state(self, now: float) -> State:
        if self.strikes < STRIKES or now >= self.until + _MEMORY:
            return "closed"
        return "open" if now < self.until else "half-open"

    def allows(self, now: float) -> bool:
        state = self.state(now)
        return state == "closed" or (state == "half-open" and not self.trial)

    def failed(self, now: float, strikes: int = 1, at_least: float = 0.0) -> None:
        """`at_least` is the time that the failure cost, which each failed trial would cost again."""
        state = self.state(now)
        if state == "open":
            return  # it began before the breaker opened
        if state == "closed" and self.strikes >= STRIKES:
            self.succeeded()
        self.strikes += strikes
        if self.strikes >= STRIKES:
            self.until = now + max(self._pause, at_least)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def succeeded(self) -> None:
        self.strikes, self._pause = 0, _FIRST_PAUSE
