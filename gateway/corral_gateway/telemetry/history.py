"""The last five minutes of requests, in steps of five seconds. Pure."""

from collections import Counter
from dataclasses import dataclass, field

from corral_gateway.telemetry.entry import Entry

STEP = 5
STEPS = 60


@dataclass(slots=True)
class Step:
    number: int  # the time at its start, divided by STEP
    output_tokens: float = 0.0
    first_tokens: int = 0  # how many were timed
    first_token_ms: int = 0  # their sum
    worst_first_token_ms: int = 0
    failures: int = 0
    slowest: Entry | None = None
    # Both by caller.
    requests: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)


class History:
    def __init__(self) -> None:
        self._ring = [Step(-1) for _ in range(STEPS + 1)]

    def add(self, entry: Entry, now: float) -> None:
        step = self._step(int(now // STEP))
        step.requests[entry.caller] += 1
        step.tokens[entry.caller] += entry.prompt_tokens + entry.completion_tokens
        step.failures += entry.status >= 500
        if entry.first_token_ms is not None:
            step.first_tokens += 1
            step.first_token_ms += entry.first_token_ms
            step.worst_first_token_ms = max(step.worst_first_token_ms, entry.first_token_ms)
        if entry.total_ms > (step.slowest.total_ms if step.slowest else 0):
            step.slowest = entry
        if entry.completion_tokens:
            writing_ms = entry.total_ms - entry.wait_ms if entry.output_ms is None else entry.output_ms
            if (began := now - max(writing_ms, 1) / 1000) >= step.number * STEP:
                step.output_tokens += entry.completion_tokens
            else:
                self._spread(entry.completion_tokens, began, now)

    def steps(self, now: float) -> list[Step]:
        """Oldest first. The last is still under way."""
        last = int(now // STEP)
        return [self._step(number) for number in range(last - STEPS, last + 1)]

    def _spread(self, tokens: int, began: float, now: float) -> None:
        """Shares a long answer out over its steps. Counted at its end, it would look like a burst."""
        rate, last = tokens / (now - began), int(now // STEP)
        for number in range(max(int(began // STEP), last - STEPS), last + 1):
            seconds = min(now, (number + 1) * STEP) - max(began, number * STEP)
            self._step(number).output_tokens += rate * seconds

    def _step(self, number: int) -> Step:
        place = number % len(self._ring)
        if self._ring[place].number != number:
            self._ring[place] = Step(number)
        return self._ring[place]
