"""Mean first-token time of follow-up turns on two real Ollama servers that each hold one model.

Each contestant is started once, with servers of its own. They take turns, a round of all workloads at a time.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import packages
from benchmarks.common.namespace import isolate
from benchmarks.common.report import add_names, positive, print_table
from benchmarks.pool.contestants import CONTESTANTS
from benchmarks.pool.order import rounds
from benchmarks.pool.pool import Pool
from benchmarks.pool.results import Run, Step, tables
from benchmarks.pool.workloads import WORKLOADS
from tests.lab.models import store
from tests.lab.tools import install, say


def parse() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.pool", description=__doc__)
    add_names(parser, "--only", CONTESTANTS)
    add_names(parser, "--workload", WORKLOADS)
    parser.add_argument("--rounds", type=positive, default=2, help="each with new prompts (default: 2)")
    parser.add_argument("--follow-ups", type=positive, default=5, help="turns after the first (default: 5)")
    parser.add_argument("--seed", type=int, default=1, help="of the order and the users (default: 1)")
    parser.add_argument("--unload", action="store_true", help="empty the servers before each run")
    return parser.parse_args()


def play(pools: Mapping[str, Pool], options: Namespace) -> Iterator[Step]:
    """Yields a round's steps once every contestant has run it."""
    before = "the start"
    for number, order in enumerate(rounds(options.workload, options.rounds, options.seed), 1):
        after = ["unloading"] * len(order) if options.unload else [before, *order[:-1]]
        runs: dict[str, dict[str, Run]] = {workload: {} for workload in order}
        for name, pool in pools.items():
            for workload, previous in zip(order, after, strict=True):
                if options.unload:
                    pool.unload()
                users = WORKLOADS[workload].users(
                    f"{options.seed}-{number}-{workload}", 1 + options.follow_ups
                )
                began = time.monotonic()
                run = runs[workload][name] = pool.run(users)
                took = time.monotonic() - began
                say(f"Round {number}, {name}, {workload} after {previous}: {run}; took {took:.0f} s")
        yield from (Step(each, previous, runs[each]) for each, previous in zip(order, after, strict=True))
        before = order[-1] if len(pools) == 1 else "a pause"


def main() -> None:
    options = parse()
    if any(CONTESTANTS[name].is_herd for name in options.only):
        # Nothing can be downloaded inside the namespace.
        store()
        install("valkey")
        packages.command("herd")
        isolate()

    steps: list[Step] = []
    try:
        with TemporaryDirectory() as folder, ExitStack() as stack:
            pools = {}
            for name in options.only:
                say(f"Starting {name}")
                (workdir := Path(folder, name)).mkdir()
                pools[name] = Pool(stack, workdir, CONTESTANTS[name])
            steps += play(pools, options)
    finally:  # an interrupted benchmark still shows its whole rounds
        for head, *rows in tables(steps) if steps else []:
            print()
            print_table(head, rows)


if __name__ == "__main__":
    main()
