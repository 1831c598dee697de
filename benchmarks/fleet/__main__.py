"""Prints the simulated fleet's results: python -m benchmarks.fleet [--plot FILE]"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.fleet.experiments import first_token_times, percentile, placement_cost, saturation
from benchmarks.fleet.plot import draw
from benchmarks.fleet.policies import BASELINES, Corral, LeastConnections
from benchmarks.fleet.world import ONE_OFF, Scenario

SEEDS = (101, 102, 103)  # tuning uses those below 100
LOADS = (0.3, 0.6, 0.85)
POLICIES = {"Corral": Corral, **BASELINES}


def many_models(workers: ProcessPoolExecutor, plot: Path | None) -> None:
    scenario = Scenario()
    limits = {
        name: workers.submit(saturation, scenario, policy, SEEDS, 2.0) for name, policy in BASELINES.items()
    }
    best = max(limits, key=lambda name: limits[name].result())
    limit = limits[best].result()
    runs = {
        name: [workers.submit(first_token_times, scenario, policy, load * limit, SEEDS) for load in LOADS]
        for name, policy in POLICIES.items()
    }
    p95 = {name: [percentile(run.result(), 0.95) for run in row] for name, row in runs.items()}
    print(f"Simulated. Queues grow without bound from {limit:.2f} new chats a second under {best}.\n")
    _header("p95 first-token time")
    for name, row in p95.items():
        cells = [f"{mine:.1f} s ({mine / ours:.1f}x)" for mine, ours in zip(row, p95["Corral"], strict=True)]
        print(f"| {name} | {' | '.join(cells)} |")
    if plot:
        plot.write_text(draw([f"{load:.0%} load" for load in LOADS], p95))


def one_model(workers: ProcessPoolExecutor) -> None:
    scenario = Scenario(models=1, workloads=(ONE_OFF,))
    limit = saturation(scenario, LeastConnections, SEEDS, 12.0)
    theirs, ours = (
        [workers.submit(first_token_times, scenario, policy, load * limit, SEEDS) for load in LOADS]
        for policy in (LeastConnections, Corral)
    )
    print(
        f"\nSimulated, with one model and no shared prefixes. The limit is {limit:.1f} requests a second.\n"
    )
    _header("p95 first-token time")
    base = [percentile(run.result(), 0.95) for run in theirs]
    print(f"| least connections | {' | '.join(f'{seconds:.2f} s' for seconds in base)} |")
    mine = [percentile(run.result(), 0.95) for run in ours]
    print(f"| Corral | {' | '.join(f'{a:.2f} s ({a / b:.2f}x)' for a, b in zip(mine, base, strict=True))} |")


def sizes() -> None:
    small, large = (placement_cost(scale, SEEDS[0]) for scale in (1, 10))
    print("\n| Servers, models, waiting | Scheduler CPU for each placement |\n|---|---|")
    print(f"| 16, 12, 500 | {small * 1e6:.0f} µs |")
    print(f"| 160, 120, 5,000 | {large * 1e6:.0f} µs ({large / small:.1f}x) |")


def _header(title: str) -> None:
    print(f"| {title} | {' | '.join(f'{load:.0%} load' for load in LOADS)} |\n|---|{'---|' * len(LOADS)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--plot", type=Path, help="write the first table as an SVG chart")
    with ProcessPoolExecutor() as pool:
        many_models(pool, parser.parse_args().plot)
        one_model(pool)
    sizes()
