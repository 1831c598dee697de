"""How much a model is asked for, and how much waiting that causes with a given number of slots."""

import math

_MEMORY = 60.0
_FULL = 0.9


class Demand:
    """Moving averages of one model's requests: their rate, and their usual size."""

    __slots__ = ("_at", "_count", "_since", "output", "prompt", "returns")

    def __init__(self) -> None:
        self._count = self._at = self._since = 0.0
        # Of a usual request: the prompt tokens that were not cached, and the output tokens.
        self.prompt = 500.0
        self.output = 200.0
        self.returns = 0.7  # the share of requests that continue an earlier one

    def asked(self, now: float, *, continues: bool) -> None:
        self._count *= math.exp((self._at - now) / _MEMORY) if self._count else 0.0
        if self._count < 0.05:
            self._since = now
        self._count += 1
        self._at = now
        self.returns += 0.03 * (continues - self.returns)

    def served(self, prompt: float, output: float, weight: float) -> None:
        self.prompt += weight * (prompt - self.prompt)
        self.output += weight * (output - self.output)

    def rate(self, now: float) -> float:
        """The recent rate, in requests a second."""
        if not self._count:
            return 0.0
        watched = _MEMORY * (1 - math.exp((self._since - now - _MEMORY / 4) / _MEMORY))
        return self._count * math.exp((self._at - now) / _MEMORY) / watched


def queue_length(rate: float, capacity: float, slots: int) -> float:
    """The mean number of waiting requests, by Sakasegawa's M/M/c formula, and linear past its range."""
    load = rate / capacity
    steady = min(load, _FULL)
    return math.pow(steady, math.sqrt(2 * (slots + 1))) / (1 - steady) / 2 + (load - steady) * 10 * slots
