"""One endpoint's servers on a virtual clock, whose replicas the operator's real decision sets."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.clock import Clock
from corral_operator.scaling.decision import History, Observation, Victim, decide
from corral_pool.report import Demand
from corral_pool.snapshot import Scale

SLOTS = 4
REPORT_SECONDS = 2.0  # and at once when a request has to wait
STOP_SECONDS = 10.0  # for which a removed server is still paid

Requests = Sequence[tuple[float, float]]  # when each arrives, in order, and how long it holds a slot


@dataclass(frozen=True)
class Result:
    server_hours: float
    waits: list[float]  # sorted
    starts: int

    def wait(self, quantile: float) -> float:
        return self.waits[math.ceil(quantile * len(self.waits)) - 1] if self.waits else 0.0


@dataclass
class _Server:
    serving: bool
    running: int = 0


class Day:
    """A StatefulSet and one gateway's queue. It begins with `scale.min` servers, which serve at once."""

    def __init__(self, scale: Scale, start_seconds: float) -> None:
        self._scale, self._start_seconds = scale, start_seconds
        self._clock = Clock()
        self._servers = [_Server(serving=True) for _ in range(scale.min)]
        self._queue: deque[tuple[float, float]] = deque()
        self._history = History()
        self._draining = False
        self._used_at: float | None = None
        self._waits: list[float] = []
        self._starts = 0
        self._paid = self._paid_until = 0.0

    def play(self, requests: Requests, seconds: float) -> Result:
        """Servers are paid for until `seconds`. What still waits then is served, and its wait counts."""
        if self._scale.min < self._scale.max:
            self._report()
        for request in requests:
            self._clock.run(request[0])
            self._queue.append(request)
            self._dispatch()
            if self._queue:
                self._decide()
        self._clock.run(seconds)
        self._pay()
        hours = self._paid / 3600
        while self._queue:
            self._clock.run(self._clock.now + REPORT_SECONDS)
        return Result(hours, sorted(self._waits), self._starts)

    def _dispatch(self) -> None:
        while self._queue:
            usable = self._servers[:-1] if self._draining else self._servers
            server = min((each for each in usable if each.serving), key=lambda s: s.running, default=None)
            if server is None or server.running == SLOTS:
                return
            arrived, seconds = self._queue.popleft()
            self._waits.append(self._clock.now - arrived)
            server.running += 1
            self._clock.after(seconds, partial(self._finish, server))

    def _finish(self, server: _Server) -> None:
        server.running -= 1
        self._used_at = self._clock.now
        self._dispatch()

    def _started(self, server: _Server) -> None:
        server.serving = True
        self._dispatch()

    def _report(self) -> None:
        self._decide()
        self._clock.after(REPORT_SECONDS, self._report)

    def _decide(self) -> None:
        decision = decide(self._scale, self._history, self._observe(), self._clock.now)
        self._history, self._draining = decision.history, decision.drain
        self._pay()
        while len(self._servers) < decision.replicas:
            self._servers.append(server := _Server(serving=False))
            self._clock.after(self._start_seconds, partial(self._started, server))
            self._starts += 1
        while len(self._servers) > decision.replicas:
            self._servers.pop()
            self._paid += STOP_SECONDS
        self._dispatch()

    def _observe(self) -> Observation:
        servers, running = self._servers, sum(server.running for server in self._servers)
        idle = None if self._used_at is None else self._clock.now - self._used_at
        demand = Demand(
            running=running,
            waiting=len(self._queue),
            slots=SLOTS,
            idle_seconds=0 if running or self._queue else idle,
        )
        victim = Victim(servers[-1].serving, self._draining and not servers[-1].running) if servers else None
        return Observation(len(servers), sum(server.serving for server in servers), [demand], victim)

    def _pay(self) -> None:
        self._paid += len(self._servers) * (self._clock.now - self._paid_until)
        self._paid_until = self._clock.now
