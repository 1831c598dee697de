"""Embedding batches through one long-lived gateway, and the wait of a short query meanwhile."""

import asyncio
import random
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp

from benchmarks.common.report import add_names, print_table
from benchmarks.fleet.server import EMBEDDER, Machine
from benchmarks.throughput import client
from benchmarks.throughput.rows import texts
from benchmarks.throughput.sites import Corral, Group
from tests.lab.tools import say

QUERY = "what does the pool do"
QUERY_PAUSE = 0.3
# Each of these simulated servers reads 8,000 tokens a second, times its speed.
GROUPS = {
    speeds: Group(tuple(map(Machine, speeds)), {f"{EMBEDDER}-{number}": 1.0})
    for number, speeds in enumerate([(1,), (10,), (1, 1, 1, 1), (10, 10, 10, 10), (1, 1, 1, 0.25)])
}


class Case(NamedTuple):
    texts: int
    words: tuple[int, int]  # the fewest and the most in a text
    speeds: tuple[float, ...] = (1, 1, 1, 1)  # the first is also that of the server that runs alone
    samples: int = 1  # more for a time so short that one would show only noise


CASES = {
    "400": Case(400, (100, 200)),
    "4": Case(4, (20, 60), samples=41),
    "32": Case(32, (100, 200)),
    "5000-short": Case(5000, (3, 30)),
    "100-uneven": Case(100, (5, 900)),
    "2000-fast": Case(2000, (100, 200), (10, 10, 10, 10)),
    "400-one-slow": Case(400, (100, 200), (1, 1, 1, 0.25)),
}


async def measure(
    http: aiohttp.ClientSession, url: str, group: Group, batch: list[str], samples: int
) -> tuple[float, list[float]]:
    """The batch's seconds, and those of each short query while it runs once more."""
    (model,) = group.load_seconds
    await client.embed(http, url, model, [QUERY])  # which opens the connections
    seconds = median([await client.embed(http, url, model, batch) for _ in range(samples)])
    again = asyncio.create_task(client.embed(http, url, model, batch))
    queries: list[float] = []
    await asyncio.sleep(seconds / 10)
    while not (queries and again.done()):
        queries.append(await client.embed(http, url, model, [QUERY]))
        await asyncio.sleep(QUERY_PAUSE)
    await again
    return seconds, queries


async def run(names: Sequence[str], seed: int, workdir: Path) -> dict[str, list[str]]:
    rows = {}
    with ExitStack() as stack:
        async with client.session() as http:
            site = Corral(stack, http, [*GROUPS.values()], "0.24", workdir)
            for name in names:
                say(name)
                case, gateway = CASES[name], site.gateway.url
                one, four = GROUPS[case.speeds[:1]], GROUPS[case.speeds]
                await asyncio.gather(*(site.warm(group, *group.load_seconds) for group in (one, four)))
                batch = texts(case.texts, case.words, seed)
                results = [
                    await measure(http, url, group, batch, case.samples)
                    for url, group in ((site.servers[one][0].url, one), (gateway, one), (gateway, four))
                ]
                direct = results[0][0]
                times = [f"{direct:.2f} s", *(f"{s:.2f} s ({s / direct:.2f}x)" for s, _ in results[1:])]
                rows[name] = [*times, *(f"{median(waits):.2f}, {max(waits):.2f} s" for _, waits in results)]
    return rows


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    add_names(parser, "--case", CASES)
    parser.add_argument("--seed", type=int, default=1, help="of the texts and the cases' order (default: 1)")
    options = parser.parse_args()

    order = random.Random(options.seed).sample(options.case, len(options.case))
    with TemporaryDirectory() as folder:
        rows = asyncio.run(run(order, options.seed, Path(folder)))
    places = ["one server, directly", "Corral, one server", "Corral, four servers"]
    head = ["Batch", *places, *(f"A query (median, most): {place}" for place in places)]
    print_table(head, ([name, *rows[name]] for name in options.case))


if __name__ == "__main__":
    main()
