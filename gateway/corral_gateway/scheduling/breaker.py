"""A circuit breaker: closed, open for a while, then half open for one trial."""

from typing import Literal

State = Literal["closed", "open", "half-open"]

FAILURE_THRESHOLD = 3
_FIRST_COOLDOWN = 2.0
_LONGEST_COOLDOWN = 120.0
# With no trial for this long, what we knew is too old to act on.
_MEMORY = 600.0


class Breaker:
    __slots__ = ("_cooldown", "failures", "trial", "until")

    def __init__(self) -> None:
        self.failures = 0
        self.until = 0.0
        self.trial = False  # the half-open trial request is under way
        self._cooldown = _FIRST_COOLDOWN

    def state(self, now: float) -> State:
        if self.failures < FAILURE_THRESHOLD or now >= self.until + _MEMORY:
            return "closed"
        return "open" if now < self.until else "half-open"

    def allows(self, now: float) -> bool:
        state = self.state(now)
        return state == "closed" or (state == "half-open" and not self.trial)

    def failed(self, now: float, failures: int = 1, at_least: float = 0.0) -> None:
        """Counts failures. The cooldown is `at_least` this long, as a failed trial would cost that again."""
        state = self.state(now)
        if state == "open":
            return  # it began before the breaker opened
        if state == "closed" and self.failures >= FAILURE_THRESHOLD:
            self.succeeded()
        self.failures += failures
        if self.failures >= FAILURE_THRESHOLD:
            self.until = now + max(self._cooldown, at_least)
            self._cooldown = min(2 * self._cooldown, _LONGEST_COOLDOWN)

    def succeeded(self) -> None:
        self.failures, self._cooldown = 0, _FIRST_COOLDOWN
