"""The work done through one long-lived gateway on simulated servers, against clients placed by hand."""

import asyncio
import random
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.report import add_names, positive, print_table
from benchmarks.throughput import client
from benchmarks.throughput.rows import ROWS, Figure, Row
from benchmarks.throughput.sites import ByHand, Corral, LeastConnections
from corral_gateway.config.open_files import raise_limit
from tests.lab.tools import say


async def measure(
    rows: Mapping[str, Row], profile: str, seconds: float, workdir: Path
) -> dict[str, list[Figure]]:
    """Runs the rows in their order. The figures are Corral's, those by hand, and any of least connections."""
    groups, figures = list(dict.fromkeys(row.group for row in rows.values())), {}
    with ExitStack() as stack:
        async with client.session() as http:
            sites = [Corral(stack, http, groups, profile, workdir), ByHand(stack, http, groups, profile)]
            balanced = LeastConnections(stack, http, groups, profile)
            for name, row in rows.items():
                say(f"{profile}: {name}")
                contestants = [*sites, balanced] if row.least_connections else sites
                figures[name] = await asyncio.gather(*(_run(row, site, seconds) for site in contestants))
    return figures


async def _run(row: Row, site: ByHand, seconds: float) -> Figure:
    if row.warm:
        await site.warm(row.group, row.warm)
    before = site.loads()
    figure = await row.run(site, row.group, seconds)
    return Figure(figure.work, f"{figure.text}, {site.loads() - before} loads")


def _cells(figures: Sequence[Figure]) -> list[str]:
    ours, by_hand, *balanced = figures
    ratio = f"{ours.work / by_hand.work:.2f}x" if by_hand.work else ""
    return [ours.text, by_hand.text, ratio, balanced[0].text if balanced else ""]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    add_names(parser, "--row", ROWS)
    add_names(parser, "--profile", ("0.24", "new"))
    parser.add_argument(
        "--seconds", type=positive, default=30, help="that workers work in a row (default: 30)"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the rows' order (default: 1)")
    options = parser.parse_args()
    raise_limit()

    rng = random.Random(options.seed)
    for profile in options.profile:
        order = rng.sample(options.row, len(options.row))
        with TemporaryDirectory() as folder:
            figures = asyncio.run(
                measure({n: ROWS[n] for n in order}, profile, options.seconds, Path(folder))
            )
        print(f"\nSimulated servers of the profile {profile}. The order was {', '.join(order)}.\n")
        head = ["Work", "Corral", "By hand", "Corral's work over that by hand", "Least connections"]
        print_table(head, ([ROWS[name].title, *_cells(figures[name])] for name in options.row))


if __name__ == "__main__":
    main()
