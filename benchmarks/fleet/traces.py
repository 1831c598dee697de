"""Replays of published traces. docs/performance.md says where each file is from."""

import csv
import itertools
import json
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from benchmarks.fleet.policies import STRONGEST, Policy
from benchmarks.fleet.server import Machine, Request
from benchmarks.fleet.workloads import ONE_OFF, Step
from benchmarks.fleet.world import Pool, Result, World

MODEL = "model"
WARM_UP = 120.0
MACHINE = Machine(parallel=2, most_models=2, slowdown=0.2)
_LOAD_SECONDS = 5.0
_DRAIN = 600.0
_BLOCK = 512  # tokens, for each of Mooncake's hash ids
WINDOW = 600  # seconds, for each of ServeGen's rates
_SAMPLE, _SPEED_UP = 8000, 24  # ServeGen's day becomes an hour with so many requests

Trace = list[tuple[float, Request]]


def mooncake(path: Path) -> Trace:
    trace = []
    for row in map(json.loads, path.read_text().splitlines()):
        ids, tokens = row["hash_ids"], row["input_length"]
        prompt = tuple((number, min(_BLOCK, tokens - place * _BLOCK)) for place, number in enumerate(ids))
        # All prompts share their first block, so the second tells conversations apart.
        trace.append((row["timestamp"] / 1000, Request(MODEL, prompt, row["output_length"], ids[:2][-1])))
    return trace


def azure(path: Path) -> Trace:
    """The file says nothing of prefixes, so no two prompts share any."""
    rows = csv_rows(path)
    times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        (
            (times[number] - times[0]).total_seconds(),
            Request(MODEL, ((number, int(row["ContextTokens"])),), int(row["GeneratedTokens"]), number),
        )
        for number, row in enumerate(rows)
    ]


def servegen(path: Path) -> Trace:
    """A random sample of the day's requests, played faster. Each client has a system prompt of its own.

    The file has rates alone, so the sizes are those of a one-off. So thin a sample loses the bursts.
    """
    rows, rng = csv_rows(path), random.Random(0)
    clients = {key: n for n, key in enumerate(dict.fromkeys((row["model"], row["client"]) for row in rows))}
    numbers, trace = itertools.count(len(clients)), []
    for row in rng.choices(rows, [float(row["rate"]) for row in rows], k=_SAMPLE):
        client = clients[row["model"], row["client"]]
        prompt = ((client, ONE_OFF.system_tokens), (next(numbers), ONE_OFF.input_tokens))
        moment = (int(row["second"]) + rng.uniform(0, WINDOW)) / _SPEED_UP
        trace.append((moment, Request(row["model"], prompt, ONE_OFF.output_tokens, client)))
    return sorted(trace, key=lambda arrival: arrival[0])


def csv_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


READERS: Mapping[str, Callable[[Path], Trace]] = {
    "mooncake-conversation.jsonl": mooncake,
    "azure-2023-code.csv": azure,
    "servegen-rates.csv": servegen,
}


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
            suffices = any(self.run(size, policy).mean <= limit for policy in STRONGEST.values())
            low, high = (low, size) if suffices else (size, high)
        return high
