"""Pools and shifting workloads, drawn from a seed. Seeds below 1,000 are for tuning."""

import itertools
import random
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from benchmarks.fleet import workloads
from benchmarks.fleet.policies import BASELINES, STRONGEST, Policy
from benchmarks.fleet.server import EMBEDDER, Machine
from benchmarks.fleet.workloads import FIRST_PRIVATE, Workload, conversation
from benchmarks.fleet.world import Arrivals, Pool, Result, World

T = TypeVar("T")

REPORTED_SEEDS = range(1000, 1200)
WARM_UP = 60.0
LONGEST_MEAN = 20.0  # seconds to a first token, in a phase that a policy sustains
_DRAIN = 120.0  # how long a run goes on after its last conversation has started
_SPREAD = 0.6
_REQUESTS = 400  # in a phase, as far as its length allows
_SHORTEST_PHASE, _LONGEST_PHASE = 150.0, 900.0
_BACK_OFF, _MOST_BACK_OFFS = 0.8, 12
_KINDS = {
    workloads.CHAT: 4,
    workloads.TITLED: 2,
    workloads.AGENT: 3,
    workloads.ONE_OFF: 2,
    workloads.PLAIN: 1,
    workloads.PREAMBLE: 2,
}


@dataclass(frozen=True)
class Phase:
    load: float  # the share of the pool's nominal capacity that it asks for
    popularity: Mapping[str, float]
    mix: Mapping[Workload, float]  # shares of the new conversations


@dataclass(frozen=True)
class Case:
    seed: int
    pool: Pool
    phases: tuple[Phase, ...]

    def rate(self, phase: Phase) -> float:
        """New conversations a second. Nominally, one model fills each server's slots and caches hit."""
        capacity = sum(m.speed * m.parallel / (1 + m.slowdown * (m.parallel - 1)) for m in self.pool.machines)
        return phase.load * capacity / sum(share * _seconds(kind) for kind, share in phase.mix.items())

    def spans(self) -> list[tuple[float, float]]:
        """When each phase begins and ends."""
        lengths = (
            _REQUESTS / self.rate(phase) / sum(share * kind.turns for kind, share in phase.mix.items())
            for phase in self.phases
        )
        bounded = (min(max(seconds, _SHORTEST_PHASE), _LONGEST_PHASE) for seconds in lengths)
        return list(itertools.pairwise(itertools.accumulate(bounded, initial=0.0)))

    def arrivals(self) -> Arrivals:
        rng, numbers = random.Random(f"arrivals {self.seed}"), itertools.count(FIRST_PRIVATE)
        for phase, (moment, end) in zip(self.phases, self.spans(), strict=True):
            rate = self.rate(phase)
            while moment < end:
                kind, model = _pick(rng, phase.mix), _pick(rng, phase.popularity)
                yield moment, conversation(kind, model, numbers, rng, _SPREAD)
                moment += rng.expovariate(rate)

    def run(self, policy: type[Policy]) -> World:
        world = World(self.pool, policy, self.seed)
        world.play(self.arrivals(), self.spans()[-1][1] + _DRAIN)
        return world

    def phase_means(self, world: World, skip: float = 0.0) -> list[float]:
        """The mean first-token time in each phase, without the share `skip` of it at its start."""
        spans = [(begin + skip * (end - begin), end) for begin, end in self.spans()]
        return [statistics.fmean(world.users.first_token_times(*span) or [0.0]) for span in spans]


def draw(seed: int) -> Case:
    """A case whose load may be more than any policy sustains."""
    rng = random.Random(f"case {seed}")
    models = [f"model-{number}" for number in range(rng.randint(1, 8))]
    load_seconds = {model: rng.uniform(1, 15) for model in models}
    embeds, unloads = rng.random() < 0.3, rng.random() < 0.2
    if embeds:
        load_seconds[EMBEDDER] = rng.uniform(1, 2)
    peak = rng.uniform(0.2, 1.2)
    levels = [1.0, *(rng.uniform(0.3, 1) for _ in range(rng.randint(1, 3)))]
    rng.shuffle(levels)
    phases = [Phase(peak * level, _popularity(rng, models), _mix(rng, embeds, unloads)) for level in levels]
    return Case(seed, Pool(_machines(rng), load_seconds), tuple(phases))


def sustained(seed: int) -> tuple[Case, dict[str, Result]]:
    """The seed's case and the baselines' results. Each phase is lightened until one of them sustains it."""
    case = draw(seed)
    for tries_left in reversed(range(_MOST_BACK_OFFS)):
        worlds = {name: case.run(policy) for name, policy in STRONGEST.items()}
        means = min((case.phase_means(world, skip=0.5) for world in worlds.values()), key=max)
        if max(means) <= LONGEST_MEAN or not tries_left:
            break
        phases = (
            replace(phase, load=phase.load * _BACK_OFF ** (1 + (mean > 3 * LONGEST_MEAN)))
            if mean > LONGEST_MEAN
            else phase
            for phase, mean in zip(case.phases, means, strict=True)
        )
        case = replace(case, phases=tuple(phases))
    return case, {
        name: (worlds.get(name) or case.run(policy)).result(WARM_UP) for name, policy in BASELINES.items()
    }


def _machines(rng: random.Random) -> tuple[Machine, ...]:
    """Servers of one to three kinds."""
    profile = rng.choice(("0.24", "0.24", "0.30", "new", "new"))
    kinds = [
        Machine(
            speed=rng.choice((0.25, 0.5, 1.0, 2.0) if number else (1.0, 2.0)),
            parallel=rng.choice((1, 1, 2, 3, 4, 4)),
            most_models=rng.randint(1, 3),
            slowdown=round(rng.uniform(0, 0.9), 2),
            profile=profile,
        )
        for number in range(rng.randint(1, 3))
    ]
    machines = [kinds[number % len(kinds)] for number in range(rng.randint(2, 12))]
    rng.shuffle(machines)
    return tuple(machines)


def _popularity(rng: random.Random, models: list[str]) -> dict[str, float]:
    """Zipf, over some of the models in any order."""
    used, skew = rng.sample(models, rng.randint((len(models) + 1) // 2, len(models))), rng.uniform(0.5, 2)
    return _shares({model: rank**-skew for rank, model in enumerate(used, 1)})


def _mix(rng: random.Random, embeds: bool, unloads: bool) -> dict[Workload, float]:
    mix = _shares({_pick(rng, _KINDS): rng.uniform(0.2, 1) for _ in range(rng.randint(1, 3))})
    if embeds and rng.random() < 0.7:
        mix[workloads.EMBEDDINGS] = rng.uniform(0.05, 0.5)
    if unloads and rng.random() < 0.7:
        mix[workloads.UNLOADING] = rng.uniform(0.02, 0.15)
    return _shares(mix)


def _seconds(kind: Workload) -> float:
    """What a conversation takes of a slot at speed 1, if it reads nothing twice."""
    machine, tokens = Machine(), kind.system_tokens + kind.turns * kind.input_tokens
    reading = machine.reading(EMBEDDER if kind.embeds else "", tokens)
    return reading + machine.writing(kind.turns * kind.output_tokens)


def _shares(weights: Mapping[T, float]) -> dict[T, float]:
    return {key: weight / sum(weights.values()) for key, weight in weights.items()}


def _pick(rng: random.Random, weights: Mapping[T, float]) -> T:
    return rng.choices(list(weights), list(weights.values()))[0]
