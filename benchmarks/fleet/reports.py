"""Runs each experiment on the workers, and prints its table."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fleet import generator, traces
from benchmarks.fleet.corral import Corral, ToldCorral
from benchmarks.fleet.experiments import first_token_times, placement_cost, saturation
from benchmarks.fleet.plot import draw
from benchmarks.fleet.policies import BASELINES, Policy
from benchmarks.fleet.scenario import Scenario
from benchmarks.fleet.world import Result, percentile

LOADS = (0.3, 0.6, 0.85)
POLICIES: dict[str, type[Policy]] = {"Corral": Corral, "Corral, told": ToldCorral, **BASELINES}
_TARGET = 1.15


@dataclass(frozen=True)
class Steady:
    """An experiment under steady demand, at shares of the rate that its best baseline sustains."""

    title: str
    scenario: Scenario
    baselines: tuple[str, ...]
    highest: float  # a rate that no baseline sustains


def steady(
    workers: Executor, experiment: Steady, seeds: Sequence[int], limit: float | None, plot: Path | None
) -> None:
    scenario, names = experiment.scenario, experiment.baselines
    print(f"\nSimulated: {experiment.title}.")
    if limit is None:
        limits = [
            workers.submit(saturation, scenario, BASELINES[n], seeds, experiment.highest) for n in names
        ]
        limit, best = max((found.result(), name) for found, name in zip(limits, names, strict=True))
        print(f"Queues grow without bound from {limit:.2f} new conversations a second under {best}.")
    runs = {
        name: [workers.submit(first_token_times, scenario, policy, load * limit, seeds) for load in LOADS]
        for name, policy in POLICIES.items()
        if name in names or name not in BASELINES
    }
    p95 = {name: [percentile(run.result(), 0.95) for run in row] for name, row in runs.items()}
    loads = [f"{load:.0%} load" for load in LOADS]
    _header("p95 first-token time", *loads)
    for name, row in p95.items():
        cells = [f"{mine:.2f} s ({mine / ours:.2f}x)" for mine, ours in zip(row, p95["Corral"], strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")
    if plot:
        plot.write_text(draw(loads, p95))


def sizes(seed: int) -> None:
    small, large = (placement_cost(scale, seed) for scale in (1, 10))
    _header("Servers, models, waiting", "Scheduler CPU for each placement")
    print(f"| 16, 12, 500 | {small * 1e6:.0f} µs |")
    print(f"| 160, 120, 5,000 | {large * 1e6:.0f} µs ({large / small:.1f}x) |")


def generated(workers: Executor, seeds: Sequence[int]) -> None:
    cases = sorted(workers.map(_compare, seeds))
    ratios = [case[0] for case in cases]
    print(
        f"\nSimulated: {len(cases)} generated cases. Corral's mean first-token time over the best baseline's."
    )
    _header("Worst", "p95", "Median", "Mean", f"Above {_TARGET}")
    figures = ratios[-1], percentile(ratios, 0.95), statistics.median(ratios), statistics.fmean(ratios)
    print(f"| {' | '.join(f'{ratio:.2f}' for ratio in figures)} | {sum(r > _TARGET for r in ratios)} |")
    _header("Worst seeds", "Ratio", "Corral: mean | p95 | loads", "Best baseline", "Mean | p95 | loads")
    for ratio, seed, ours, name, theirs in cases[:-11:-1]:
        print(f"| {seed} | {ratio:.2f} | {ours} | {name} | {theirs} |")


def _compare(seed: int) -> tuple[float, int, Result, str, Result]:
    case, baselines = generator.sustained(seed)
    ours, best = case.run(Corral).result(generator.WARM_UP), _best(baselines)
    return ours.mean / baselines[best].mean, seed, ours, best, baselines[best]


def one_case(seed: int) -> None:
    case, _ = generator.sustained(seed)
    print(f"\nSimulated: the case of seed {seed}.\n")
    for machine, count in Counter(case.pool.machines).items():
        print(f"{count} x {machine}")
    print("Loads take", ", ".join(f"{name} {s:.1f} s" for name, s in case.pool.load_seconds.items()))
    _header("Phase", "Load", "New conversations", "Work", "Models")
    for phase, (begin, end) in zip(case.phases, case.spans(), strict=True):
        mix = ", ".join(f"{kind.name} {share:.0%}" for kind, share in phase.mix.items())
        models = ", ".join(f"{model} {share:.0%}" for model, share in phase.popularity.items())
        print(f"| {begin:.0f}-{end:.0f} s | {phase.load:.2f} | {case.rate(phase):.3f}/s | {mix} | {models} |")
    _header("Policy", "Mean | p95 | Loads", "Requests", "Mean in each phase")
    for name, policy in POLICIES.items():
        world = case.run(policy)
        result, means = world.result(generator.WARM_UP), case.phase_means(world)
        print(f"| {name} | {result} | {result.requests} | {', '.join(f'{mean:.2f}' for mean in means)} |")


def replay(workers: Executor, path: Path, profile: str, servers: int | None) -> None:
    replayed = traces.Replay(traces.READERS[path.name](path), profile)
    servers = servers or replayed.pool_size()
    runs = {name: workers.submit(replayed.run, servers, policy) for name, policy in POLICIES.items()}
    results = {name: run.result() for name, run in runs.items()}
    best = results[_best(results)]
    print(f"\nSimulated: {path.name} on {servers} servers of the profile {profile}.")
    _header("First-token time", "Mean | p95 | Loads", "Mean and p95 over the best baseline's")
    for name, result in results.items():
        print(f"| {name} | {result} | {result.mean / best.mean:.2f}x, {result.p95 / best.p95:.2f}x |")


def _best(results: Mapping[str, Result]) -> str:
    return min(BASELINES, key=lambda name: results[name].mean)


def _header(*titles: str) -> None:
    line = " | ".join(titles)
    print(f"\n| {line} |\n|{'---|' * (line.count('|') + 1)}")
