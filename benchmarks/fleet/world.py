"""The assumed fleet and its users."""

import itertools
import random
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.policies import Policy
from benchmarks.fleet.server import Request, Server


@dataclass(frozen=True)
class Kind:
    system: int  # tokens
    says: int
    hears: int
    pause: float  # the mean
    turns: int = 8


CHAT = Kind(system=500, says=50, hears=200, pause=15)
AGENT = Kind(system=6000, says=500, hears=100, pause=1)
ONE_OFF = Kind(system=500, says=50, hears=200, pause=0, turns=1)


@dataclass(frozen=True)
class Scenario:
    servers: int = 16  # one in four runs at a quarter of the speed
    models: int = 12
    kinds: tuple[Kind, ...] = (CHAT, CHAT, CHAT, CHAT, AGENT)


@dataclass(eq=False)
class Turn:
    sent: float
    first_token: float | None = None


class World:
    """For one seed, every policy meets the same chats, with the same pauses."""

    def __init__(self, scenario: Scenario, policy: type[Policy], seed: int) -> None:
        self.clock = clock = Clock()
        self.turns: list[Turn] = []
        self.waiting = 0  # for a first token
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
        kind = self._rng.choice(self._scenario.kinds)
        (model,) = self._rng.choices(self._models, cum_weights=self._popularity)
        pauses = [kind.pause * self._rng.expovariate(1) for _ in range(kind.turns - 1)]
        self._take_turn(kind, Request(model, next(self._chats), kind.system + kind.says, kind.hears), pauses)

    def first_token_times(self, since: float) -> list[float]:
        """A turn that still waits counts with its wait so far."""
        now = self.clock.now
        return sorted((turn.first_token or now) - turn.sent for turn in self.turns if turn.sent >= since)

    def _take_turn(self, kind: Kind, request: Request, pauses: list[float]) -> None:
        turn = Turn(self.clock.now)
        self.turns.append(turn)
        self.waiting += 1

        def first_token() -> None:
            turn.first_token = self.clock.now
            self.waiting -= 1

        def done() -> None:
            if pauses:
                after = Request(
                    request.model, request.chat, request.prompt + kind.hears + kind.says, kind.hears
                )
                self.clock.after(pauses[0], partial(self._take_turn, kind, after, pauses[1:]))

        request.on_first_token, request.on_done = first_token, done
        self.policy.send(request)
