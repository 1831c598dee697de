"""How much a model is asked for, how much waiting that should cause, and how much its requests have lost."""

import math
from bisect import bisect_left
from collections import deque
from operator import itemgetter

_MEMORY = 60.0
_SHORT_MEMORY = 8.0
_CHANCE = 1.5  # standard deviations by which a count may differ without meaning a change
_FULL = 0.9
# How far ahead the effects of a load or an eviction are counted.
HORIZON = 45.0
# The kinds of request, as flags. A front end's title and tag requests are plain, and continue nothing.
STREAMS, CONTINUES = 1, 2
_USUAL_RETURNS = (0.3, 0.7, 0.8, 0.8)  # by kind
_PRIOR_WEIGHT = 5.0
_KEPT = 0.95  # of the counts of a kind, at each request
_REGRET_WINDOW = 300.0
_REGRET_STEP = 0.2
_time = itemgetter(0)


class Demand:
    """Moving averages of one model's requests: their rate, their usual size, and how often a turn follows."""

    __slots__ = ("_asked", "_at", "_continued", "_count", "_recent", "_since", "output", "prompt")

    def __init__(self) -> None:
        self._count = self._recent = self._at = self._since = 0.0
        # Of a usual request: the prompt tokens that were not cached, and the output tokens.
        self.prompt = 500.0
        self.output = 200.0
        self._asked, self._continued = [0.0] * 4, [0.0] * 4  # by kind

    def asked(self, now: float, kind: int, earlier_kind: int | None) -> None:
        """Counts a request, and the kind of the one that it continues."""
        self._count *= math.exp((self._at - now) / _MEMORY) if self._count else 0.0
        if self._count < 0.05:
            self._since = now
        self._count += 1
        self._recent = self._recent * math.exp(min(self._at - now, 0.0) / _SHORT_MEMORY) + 1
        self._at = now
        self._asked[kind] = _KEPT * self._asked[kind] + 1
        self._continued[kind] *= _KEPT
        if earlier_kind is not None:
            self._continued[earlier_kind] += 1

    def returns(self, kind: int) -> float:
        """The chance that a later request continues one of this kind."""
        continued = self._continued[kind] + _PRIOR_WEIGHT * _USUAL_RETURNS[kind]
        return min(continued / (self._asked[kind] + _PRIOR_WEIGHT), 1.0)

    def served(self, prompt: float, output: float, weight: float) -> None:
        self.prompt += weight * (prompt - self.prompt)
        self.output += weight * (output - self.output)

    def rate(self, now: float) -> float:
        """The last minute's requests a second, unless the last seconds' differ by more than chance."""
        if not self._count:
            return 0.0
        watched = _MEMORY * (1 - math.exp((self._since - now - _MEMORY / 4) / _MEMORY))
        rate = self._count * math.exp((self._at - now) / _MEMORY) / watched
        recent = self._recent * math.exp((self._at - now) / _SHORT_MEMORY)
        margin = _CHANCE * math.sqrt(recent + 2)
        return min(max(rate, (recent - margin) / _SHORT_MEMORY), (recent + margin) / _SHORT_MEMORY)


class Regret:
    """The seconds that a model's requests have lost for lack of one more runner, since its last load."""

    __slots__ = ("_before", "_total")

    def __init__(self) -> None:
        self._total = 0.0
        self._before: deque[tuple[float, float]] = deque()  # times of losses, each with the total before it

    def add(self, seconds: float, now: float) -> None:
        before = self._before
        if not before or now > before[-1][0] + _REGRET_STEP:
            before.append((now, self._total))
            while before[0][0] < now - _REGRET_WINDOW:
                before.popleft()
        self._total += seconds

    def since(self, moment: float, now: float) -> float:
        at = bisect_left(self._before, max(moment, now - _REGRET_WINDOW), key=_time)
        return self._total - self._before[at][1] if at < len(self._before) else 0.0

    def clear(self) -> None:
        self._before.clear()


def queue_length(rate: float, capacity: float, slots: int) -> float:
    """The mean number waiting: by Sakasegawa's M/M/c formula, plus the backlog that an overload builds up."""
    load = rate / capacity
    steady = min(load, _FULL)
    backlog = (load - steady) * capacity * HORIZON / 2
    return math.pow(steady, math.sqrt(2 * (slots + 1))) / (1 - steady) / 2 + backlog
