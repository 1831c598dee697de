"""Simulated servers, a policy in front of them, and their users."""

import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.policies import Policy
from benchmarks.fleet.server import Machine, Server
from benchmarks.fleet.users import Users
from benchmarks.fleet.workloads import Step

Arrivals = Iterable[tuple[float, Sequence[Step]]]  # when each conversation starts


@dataclass(frozen=True)
class Pool:
    machines: tuple[Machine, ...]
    load_seconds: Mapping[str, float]  # of each model; all are on every disk


@dataclass(frozen=True)
class Result:
    """One run's first-token times, and its loads."""

    mean: float
    p95: float
    loads: int
    requests: int

    def __str__(self) -> str:
        return f"{self.mean:.2f} s | {self.p95:.2f} s | {self.loads}"


class World:
    def __init__(self, pool: Pool, policy: type[Policy], seed: int) -> None:
        self.clock = clock = Clock()
        self.servers = [Server(clock, pool.load_seconds, machine) for machine in pool.machines]
        self.policy = policy(clock, self.servers, random.Random(seed))
        self.users = Users(clock, self.policy.send)

    def play(self, arrivals: Arrivals, until: float) -> None:
        for moment, steps in arrivals:
            self.clock.after(moment - self.clock.now, partial(self.users.converse, steps))
        self.clock.run(until)

    def result(self, since: float) -> Result:
        times, loads = self.users.first_token_times(since), sum(server.loads for server in self.servers)
        return Result(statistics.fmean(times), percentile(times, 0.95), loads, len(times))


def percentile(times: Sequence[float], share: float) -> float:
    """Of sorted values."""
    return times[int(share * len(times))]
