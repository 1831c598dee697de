"""How fast a model runs on a server, learned from replies."""

from msgspec import Struct

# A mid-range GPU with a mid-sized model: seconds for a prompt token, an output token, and a load.
_GUESS = (1 / 1000, 1 / 40, 5.0)
# A sample of this many tokens, or one load, has the full weight.
_FULL_SAMPLE = (1000, 100, 1)
_WEIGHT = 0.3
_USUAL_SLOWDOWN = 0.3
_MOST_SLOWDOWN = 1.2
_SHORTEST_COMPARED = 8  # tokens; the pace of a shorter answer is mostly chance
PROMPT, OUTPUT, LOAD = range(3)


class Timing(Struct):
    """What one reply took. None where it cannot be told."""

    load: float | None = None
    prompt: float | None = None
    output: float | None = None
    total: float | None = None  # with any wait inside the server
    cached_share: float | None = None  # of the prompt, from a server that reports it


class SpeedProfile:
    """A number for each of PROMPT, OUTPUT and LOAD: a model's usual seconds, or a server's factor on them."""

    __slots__ = ("known", "values")

    def __init__(self, values: tuple[float, float, float] = _GUESS) -> None:
        self.values = list(values)
        self.known = [0.0] * 3  # the weight of the samples so far, up to 1

    def learn(self, kind: int, value: float, weight: float) -> None:
        old, known = self.values[kind], self.known[kind]
        if known >= _WEIGHT:  # one stall moves it a little, and a lasting change moves it all the way
            value = min(value, 4 * old)
        self.known[kind] = known = min(known + weight, 1.0)
        self.values[kind] = max(old + weight / known * (value - old), 1e-9)


class Slowdown:
    """The share by which each further request on a server lengthens the others."""

    __slots__ = ("_effect", "_weight", "value")

    def __init__(self) -> None:
        self._effect = self._weight = 0.0
        self.value = _USUAL_SLOWDOWN

    def learn(self, others: float, usual_others: float, ratio: float) -> None:
        """Takes a request that ran beside `others`, and took `ratio` times as long as is usual for a token.

        It fits ratio = (1 + value * others) / (1 + value * usual_others), and forgets only as it learns.
        """
        change = others - usual_others
        kept = 1 / (1 + 0.03 * change * change)
        self._effect = kept * self._effect + change * (ratio - 1)
        self._weight = kept * self._weight + change * (others - ratio * usual_others)
        fitted = (self._effect + _USUAL_SLOWDOWN / 4) / (max(self._weight, 0.0) + 1 / 4)
        self.value = min(max(fitted, 0.0), _MOST_SLOWDOWN)


class SpeedEstimate:
    """One model's speed on one server, alone. Until it has run there, that is inferred from other pairs."""

    __slots__ = ("_host", "_model", "_own", "_slowdown", "_usual")

    def __init__(self, model: SpeedProfile, host: SpeedProfile, slowdown: Slowdown) -> None:
        self._model, self._host, self._own, self._slowdown = model, host, SpeedProfile(), slowdown
        self._usual: tuple[float, float] | None = None  # requests beside one, and its seconds for a token

    @property
    def slowdown(self) -> float:
        return self._slowdown.value

    def seconds(self, kind: int) -> float:
        own = self._own
        return own.values[kind] if own.known[kind] else self._model.values[kind] * self._host.values[kind]

    def is_measured(self, kind: int) -> bool:
        return self._own.known[kind] > 0

    def learn(self, kind: int, seconds: float, units: float) -> None:
        model, host = self._model, self._host
        value, weight = seconds / units, _WEIGHT * min(1.0, units / _FULL_SAMPLE[kind])
        self._own.learn(kind, value, weight)
        if model.known[kind]:
            host.learn(kind, value / model.values[kind], weight)
        model.learn(kind, value / host.values[kind], weight / 4)

    def learn_output(self, seconds: float, tokens: int, others: float, *, is_steady: bool) -> None:
        """Takes an answer that was written beside `others`. With `is_steady`, that number can be trusted."""
        if is_steady and seconds > 0 and tokens >= _SHORTEST_COMPARED:
            each = seconds / tokens
            usual_others, usual = self._usual or (others, each)
            each = min(each, 4 * usual)
            self._slowdown.learn(others, usual_others, each / usual)
            self._usual = usual_others + 0.2 * (others - usual_others), usual + 0.2 * (each - usual)
        self.learn(OUTPUT, seconds / (1 + self.slowdown * others), tokens)

    def decay(self) -> None:
        """Moves the estimate halfway to the model's usual speed, so that no server is shunned for good."""
        own, usual = self._own.values, self._model.values
        own[:] = [(mine * theirs) ** 0.5 for mine, theirs in zip(own, usual, strict=True)]
