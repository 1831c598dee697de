"""How fast a model runs on a server, learned from replies."""

from dataclasses import dataclass

# A mid-range GPU with a mid-sized model: seconds for a prompt token, an output token, and a load.
_GUESS = (1 / 1000, 1 / 40, 5.0)
# A sample of this many tokens, or one load, has the full weight.
_FULL_SAMPLE = (1000, 100, 1)
_WEIGHT = 0.3
PROMPT, OUTPUT, LOAD = range(3)


@dataclass(slots=True)
class Timing:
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
        self.known = [False] * 3

    def learn(self, kind: int, value: float, weight: float) -> None:
        if self.known[kind]:
            # One stall moves it a little, and a lasting change moves it all the way.
            old = self.values[kind]
            value = old + weight * (min(value, 4 * old) - old)
        self.values[kind], self.known[kind] = max(value, 1e-9), True


class SpeedEstimate:
    """One model's speed on one server. Until it has run there, that is inferred from other pairs."""

    __slots__ = ("_host", "_model", "_own")

    def __init__(self, model: SpeedProfile, host: SpeedProfile) -> None:
        self._model, self._host, self._own = model, host, SpeedProfile()

    def seconds(self, kind: int) -> float:
        own = self._own
        return own.values[kind] if own.known[kind] else self._model.values[kind] * self._host.values[kind]

    def is_measured(self, kind: int) -> bool:
        return self._own.known[kind]

    def learn(self, kind: int, seconds: float, units: float) -> None:
        model, host = self._model, self._host
        value, weight = seconds / units, _WEIGHT * min(1.0, units / _FULL_SAMPLE[kind])
        self._own.learn(kind, value, weight)
        if model.known[kind]:
            host.learn(kind, value / model.values[kind], weight)
        model.learn(kind, value / host.values[kind], weight / 4)

    def decay(self) -> None:
        """Moves the estimate halfway to the model's usual speed, so that no server is shunned for good."""
        own, usual = self._own.values, self._model.values
        own[:] = [(mine * theirs) ** 0.5 for mine, theirs in zip(own, usual, strict=True)]
