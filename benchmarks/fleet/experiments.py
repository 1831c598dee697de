"""What is measured on the simulated fleet."""

import statistics
from collections.abc import Sequence

from benchmarks.fleet.corral import Corral
from benchmarks.fleet.policies import Policy
from benchmarks.fleet.scenario import Fleet, Scenario

WARM_UP = 300.0
DURATION = 1200.0


def first_token_times(
    scenario: Scenario, policy: type[Policy], rate: float, seeds: Sequence[int]
) -> list[float]:
    times = []
    for seed in seeds:
        fleet = Fleet(scenario, policy, seed)
        fleet.arrive(rate)
        fleet.clock.run(DURATION)
        times += fleet.users.first_token_times(since=WARM_UP)
    return sorted(times)


def saturation(scenario: Scenario, policy: type[Policy], seeds: Sequence[int], highest: float) -> float:
    """The rate of new chats at which queues start to grow without bound, by bisection."""
    low, high = 0.0, highest
    for _ in range(6):
        rate = (low + high) / 2
        growth = statistics.mean(_growth(scenario, policy, rate, seed) for seed in seeds)
        low, high = (low, rate) if growth > 0.01 else (rate, high)
    return (low + high) / 2


def _growth(scenario: Scenario, policy: type[Policy], rate: float, seed: int) -> float:
    """The share of new chats that only add to the queues, in the second half of a 40-minute run."""
    fleet, waiting = Fleet(scenario, policy, seed), []
    fleet.arrive(rate)
    moments = range(int(DURATION), int(2 * DURATION), 10)
    for moment in moments:
        fleet.clock.run(moment)
        waiting.append(fleet.users.waiting)
    return statistics.linear_regression(moments, waiting).slope / rate


def placement_cost(scale: int, seed: int) -> float:
    """The scheduler's CPU seconds for each request placed, with 500 x `scale` requests kept waiting."""
    fleet = Fleet(Scenario(16 * scale, 12 * scale), Corral, seed)
    corral = fleet.policy
    assert isinstance(corral, Corral)
    for second in range(1, 151):
        while fleet.users.waiting < 500 * scale:
            fleet.start_chat()
        fleet.clock.run(second)
        if second == 60:
            corral.seconds, corral.placed = 0.0, 0
    return corral.seconds / corral.placed
