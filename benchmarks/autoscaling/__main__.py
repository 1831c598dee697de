"""A simulated day of scaling from ServeGen's rates, beside a fixed pool that is sized for the peak.

The decision is the operator's own, with `min: 0` and the default `downAfter`. The rest is simulated.
"""

import math
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from benchmarks.autoscaling.day import Day, Result
from benchmarks.autoscaling.workloads import Rates, busiest, read_rates, requests_for, total
from benchmarks.common.report import positive, print_table
from benchmarks.fleet.traces import WINDOW
from corral_pool.snapshot import Scale


@dataclass(frozen=True)
class Comparison:
    fixed: Result
    scaled: Result
    ideal: float  # the ratio of a pool that is sized for each window as the fixed one is for the peak

    @property
    def ratio(self) -> float:
        return self.scaled.server_hours / self.fixed.server_hours


def compare(rates: Rates, servers: int, start_seconds: float) -> Comparison:
    requests = requests_for(rates, servers)
    scales = (Scale(kind="StatefulSet", name="ollama", min=least, max=servers) for least in (servers, 0))
    fixed, scaled = (Day(scale, start_seconds).play(requests, len(rates) * WINDOW) for scale in scales)
    peak = max(rates)
    return Comparison(fixed, scaled, fmean(math.ceil(rate / peak * servers) for rate in rates) / servers)


def row(name: str, servers: int, days: Sequence[Comparison]) -> list[object]:
    """Several days give their medians, and the range of their ratios and of their scaled p95 waits."""

    def middle(figure: Callable[[Comparison], float], digits: int, *, ranged: bool = False) -> str:
        values = sorted(map(figure, days))
        spread = f" ({values[0]:.{digits}f} to {values[-1]:.{digits}f})" if ranged and values[1:] else ""
        return f"{median(values):.{digits}f}{spread}"

    return [
        name,
        servers,
        middle(lambda day: day.fixed.server_hours, 0) + ", " + middle(lambda day: day.scaled.server_hours, 0),
        middle(lambda day: day.ratio, 2, ranged=True),
        middle(lambda day: day.ideal, 2),
        middle(lambda day: day.fixed.wait(0.95), 1)
        + ", "
        + middle(lambda day: day.scaled.wait(0.95), 1, ranged=True),
        middle(lambda day: day.fixed.wait(1), 0) + ", " + middle(lambda day: day.scaled.wait(1), 0),
        middle(lambda day: day.scaled.starts, 0),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.autoscaling", description=__doc__)
    add = parser.add_argument
    add("rates", type=Path, help="the path of servegen-rates.csv")
    add("--servers", type=positive, nargs="+", default=[2, 8], help="the peak's sizes (default: 2 8)")
    add("--clients", type=positive, default=3, help="of each model, to run alone (default: 3)")
    add("--start-seconds", type=positive, default=60, help="from a new replica to its work (default: 60)")
    options = parser.parse_args(arguments)
    try:
        models = read_rates(options.rates)
    except (OSError, KeyError, ValueError, IndexError, TypeError) as error:
        parser.error(f"{options.rates} is not a day of ServeGen's rates: {error!r}")
    workloads = {name: [total(clients)] for name, clients in models.items()}
    alone = [rates for clients in models.values() for rates in busiest(clients, options.clients)]
    workloads[f"{len(alone)} clients, each alone"] = alone
    pairs = [f"{figure}: fixed, scaled" for figure in ("p95 wait, s", "Longest wait, s")]
    print_table(
        ["Workload", "Peak servers", "Server-hours: fixed, scaled", "Ratio", "Ideal", *pairs, "Starts"],
        (
            row(name, servers, [compare(rates, servers, options.start_seconds) for rates in days])
            for name, days in workloads.items()
            for servers in options.servers
        ),
    )


if __name__ == "__main__":
    main()
