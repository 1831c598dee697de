"""The assumed fleet and its users."""

import itertools
import random
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.policies import Policy
from benchmarks.fleet.server import Request, Server


@dataclass(frozen=True)
class Workload:
    """The sizes of a kind of chat."""

    system_tokens: int
    input_tokens: int
    output_tokens: int
    pause: float  # mean seconds between turns
    turns: int = 8


CHAT = Workload(system_tokens=500, input_tokens=50, output_tokens=200, pause=15)
AGENT = Workload(system_tokens=6000, input_tokens=500, output_tokens=100, pause=1)
ONE_OFF = Workload(system_tokens=500, input_tokens=50, output_tokens=200, pause=0, turns=1)


@dataclass(frozen=True)
class Scenario:
    servers: int = 16  # one in four runs at a quarter of the speed
    models: int = 12
    workloads: tuple[Workload, ...] = (CHAT, CHAT, CHAT, CHAT, AGENT)


@dataclass(eq=False)
class Turn:
    sent: float
    first_token: float | None = None


class World:
    """A fleet, a policy and its users. For one seed, every policy meets the same chats and pauses."""

    def __init__(self, scenario: Scenario, policy: type[Policy], seed: int) -> None:
        self.clock = clock = Clock()
        self.turns: list[Turn] = []
        self.waiting = 0  # turns that have no first token yet
        self._scenario, self._rng, self._chats = scenario, random.Random(seed), itertools.count(seed * 10**7)
        count = scenario.models
        # The names decide what a server evicts, so they must not follow popularity.
        self._models = [f"model-{number:03}" for number in self._rng.sample(range(count), count)]
        self._popularity = list(itertools.accumulate(1 / rank for rank in range(1, count + 1)))
        load_seconds = {model: self._rng.uniform(3, 15) for model in self._models}
        speeds = [0.25 if number % 4 == 3 else 1.0 for number in range(scenario.servers)]
        self._rng.shuffle(speeds)
        self.servers = [Server(clock, load_seconds, 2000 * speed, 50 * speed) for speed in speeds]
        self.policy = policy(clock, self.servers, random.Random(seed))

    def arrive(self, rate: float) -> None:
        """Starts chats as a Poisson process, from now on."""
        self.start_chat()
        self.clock.after(self._rng.expovariate(rate), partial(self.arrive, rate))

    def start_chat(self) -> None:
        workload = self._rng.choice(self._scenario.workloads)
        (model,) = self._rng.choices(self._models, cum_weights=self._popularity)
        pauses = [workload.pause * self._rng.expovariate(1) for _ in range(workload.turns - 1)]
        self._take_turn(
            workload,
            Request(
                model,
                next(self._chats),
                workload.system_tokens + workload.input_tokens,
                workload.output_tokens,
            ),
            pauses,
        )

    def first_token_times(self, since: float) -> list[float]:
        """Each turn's time to first token, sorted. One that still waits counts with its wait so far."""
        now = self.clock.now
        return sorted((turn.first_token or now) - turn.sent for turn in self.turns if turn.sent >= since)

    def _take_turn(self, workload: Workload, request: Request, pauses: list[float]) -> None:
        turn = Turn(self.clock.now)
        self.turns.append(turn)
        self.waiting += 1

        def first_token() -> None:
            turn.first_token = self.clock.now
            self.waiting -= 1

        def done() -> None:
            if pauses:
                after = Request(
                    request.model,
                    request.chat,
                    request.prompt + workload.output_tokens + workload.input_tokens,
                    workload.output_tokens,
                )
                self.clock.after(pauses[0], partial(self._take_turn, workload, after, pauses[1:]))

        request.on_first_token, request.on_done = first_token, done
        self.policy.send(request)
