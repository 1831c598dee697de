"""Sends conversations, and notes how long each request waits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.server import Request
from benchmarks.fleet.workloads import Step


@dataclass(eq=False, slots=True)
class Turn:
    request: Request
    sent: float
    first_token: float | None = None  # for a plain reply too, though its client sees only the end


class Users:
    def __init__(self, clock: Clock, send: Callable[[Request], None]) -> None:
        self.turns: list[Turn] = []
        self.waiting = 0  # turns that have no first token yet
        self._clock, self._send = clock, send

    def converse(self, steps: Sequence[Step]) -> None:
        """Sends each step's request in its turn."""
        if steps and steps[0].pause:
            self._clock.after(steps[0].pause, partial(self._take_turn, steps))
        elif steps:
            self._take_turn(steps)

    def first_token_times(self, since: float = 0.0, until: float = float("inf")) -> list[float]:
        """Each turn's time to first token, sorted. One that still waits counts with its wait so far."""
        now = self._clock.now
        return sorted((t.first_token or now) - t.sent for t in self.turns if since <= t.sent < until)

    def _take_turn(self, steps: Sequence[Step]) -> None:
        request = steps[0].request
        turn = Turn(request, self._clock.now)
        self.turns.append(turn)
        self.waiting += 1

        def first_token() -> None:
            turn.first_token = self._clock.now
            self.waiting -= 1

        def done() -> None:
            self.converse(steps[0].aside)
            self.converse(steps[1:])

        request.on_first_token, request.on_done = first_token, done
        self._send(request)
