"""Replays of published traces. docs/performance.md says where each file is from."""

import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.fleet.policies import BASELINES, Policy
from benchmarks.fleet.server import Machine, Request
from benchmarks.fleet.workloads import Step
from benchmarks.fleet.world import Pool, Result, World

MODEL = "model"
WARM_UP = 120.0
MACHINE = Machine(parallel=2, most_models=2, slowdown=0.2)
_LOAD_SECONDS = 5.0
_DRAIN = 600.0
_BLOCK = 512  # tokens, for each of Mooncake's hash ids

Trace = list[tuple[float, Request]]


def mooncake(path: Path) -> Trace:
    trace = []
    for row in map(json.loads, path.read_text().splitlines()):
        ids, tokens = row["hash_ids"], row["input_length"]
        prompt = tuple((number, min(_BLOCK, tokens - place * _BLOCK)) for place, number in enumerate(ids))
        # All prompts share their first block, so the second tells conversations apart.
        trace.append((row["timestamp"] / 1000, Request(MODEL, prompt, row["output_length"], ids[:2][-1])))
    return trace


READERS: Mapping[str, Callable[[Path], Trace]] = {"mooncake-conversation.jsonl": mooncake}


@dataclass(frozen=True)
class Replay:
    trace: Trace
    profile: str

    def run(self, servers: int, policy: type[Policy]) -> Result:
        models = sorted({request.model for _, request in self.trace})
        machines = (replace(MACHINE, profile=self.profile),) * servers
        world = World(Pool(machines, dict.fromkeys(models, _LOAD_SECONDS)), policy, 0)
        arrivals = ((moment, [Step(0, replace(request))]) for moment, request in self.trace)
        world.play(arrivals, self.trace[-1][0] + _DRAIN)
        return world.result(WARM_UP)

    def pool_size(self) -> int:
        """The fewest servers on which a baseline's mean is at most twice the time to read a prompt alone."""
        limit = 2 * statistics.fmean(MACHINE.reading(r.model, r.tokens) for _, r in self.trace)
        low, high = 0, 64
        while high - low > 1:
            size = (low + high) // 2
            suffices = any(self.run(size, policy).mean <= limit for policy in reversed(BASELINES.values()))
            low, high = (low, size) if suffices else (size, high)
        return high
