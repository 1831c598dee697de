"""The assumed fleet, under steady demand."""

import itertools
import random
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.policies import Policy
from benchmarks.fleet.server import Machine
from benchmarks.fleet.workloads import AGENT, CHAT, FIRST_PRIVATE, Workload, conversation
from benchmarks.fleet.world import Pool, World


@dataclass(frozen=True)
class Scenario:
    servers: int = 16  # one in four runs at a quarter of the speed
    models: int = 12
    workloads: tuple[Workload, ...] = (CHAT, CHAT, CHAT, CHAT, AGENT)
    profile: str = "0.24"


class Fleet(World):
    """For one seed, every policy meets the same chats and pauses."""

    def __init__(self, scenario: Scenario, policy: type[Policy], seed: int) -> None:
        self._scenario, self._rng = scenario, random.Random(seed)
        self._numbers, count = itertools.count(FIRST_PRIVATE), scenario.models
        # The names decide what a server evicts, so they must not follow popularity.
        self._models = [f"model-{number:03}" for number in self._rng.sample(range(count), count)]
        self._popularity = list(itertools.accumulate(1 / rank for rank in range(1, count + 1)))
        load_seconds = {model: self._rng.uniform(3, 15) for model in self._models}
        speeds = [0.25 if number % 4 == 3 else 1.0 for number in range(scenario.servers)]
        self._rng.shuffle(speeds)
        machines = tuple(Machine(speed, profile=scenario.profile) for speed in speeds)
        super().__init__(Pool(machines, load_seconds), policy, seed)

    def arrive(self, rate: float) -> None:
        """Starts chats as a Poisson process, from now on."""
        self.start_chat()
        self.clock.after(self._rng.expovariate(rate), partial(self.arrive, rate))

    def start_chat(self) -> None:
        workload = self._rng.choice(self._scenario.workloads)
        (model,) = self._rng.choices(self._models, cum_weights=self._popularity)
        self.users.converse(conversation(workload, model, self._numbers, self._rng))
