"""A gateway's memory over many requests with mixed endings and bodies of up to 5 MB. Needs Linux.

Exits with 1 if this install's gateway grew by more than 30 MiB after the first 1,000 requests, or if a
request did not end as planned. A peer's failures are only reported.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.common.report import add_peer, print_table
from benchmarks.soak.run import Result, soak
from benchmarks.soak.workload import BLOCK, Ending
from tests.lab.corral import COMMANDS
from tests.lab.tools import say

_MEMORY = {
    f"RSS after the first {BLOCK:,}, MiB": "first",
    "RSS at its peak, MiB": "peak",
    "RSS at the end, MiB": "last",
    "Growth, MiB": "growth",
}


def report(results: Mapping[str, Result]) -> None:
    columns = results.values()
    rows = [["Requests", *(f"{result.sent:,}" for result in columns)]]
    for ending in Ending:
        counts = (f"{result.ended[ending]:,} ({result.counted[ending]:,})" for result in columns)
        rows.append([f"{ending.value} (by the gateway's count)", *counts])
    for row, figure in _MEMORY.items():
        values = (getattr(result, figure) for result in columns)
        rows.append([row, *("" if value is None else f"{value:,.1f}" for value in values)])
    print_table(["Measure", *results], rows)
    print()
    for name, result in results.items():
        for line in result.failures() or ["passed"]:
            print(f"{name}: {line}")


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="for each gateway (default: 100000)")
    parser.add_argument("--seed", type=int, default=1, help="of the requests' order and sizes (default: 1)")
    add_peer(parser)
    options = parser.parse_args()
    if options.requests <= BLOCK:
        parser.error(f"--requests must be over {BLOCK}, as growth is measured from there")
    commands = {"corral": COMMANDS / "corral"} | ({"corral-peer": options.peer} if options.peer else {})
    results = {}
    for name, command in commands.items():
        say(f"Soaking {name}")
        with TemporaryDirectory() as folder:
            results[name] = uvloop.run(soak(command, Path(folder), options.requests, options.seed))
    report(results)
    return 1 if results["corral"].failures() else 0


if __name__ == "__main__":
    sys.exit(main())
