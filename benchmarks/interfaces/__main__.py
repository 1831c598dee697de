"""CPU per call and stalls of other streams, for each feature and interface of one gateway. Needs Linux."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.common.report import add_names, add_peer, positive
from benchmarks.interfaces.cases import NAMES
from benchmarks.interfaces.report import CORRAL, PEER, report
from benchmarks.interfaces.run import Plan, run
from corral_gateway.config import open_files
from tests.lab.corral import COMMANDS

_SAMPLE_SECONDS = 0.15
_IDLE_SECONDS = 6  # in which each server gets every kind of probe


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    add_names(parser, "--case", NAMES)
    parser.add_argument(
        "--scale", type=positive, help="only this multiple of the usual size (default: 1 and 10)"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the inputs (default: 1)")
    parser.add_argument("--rounds", type=positive, default=3, help="samples of each figure (default: 3)")
    parser.add_argument("--no-router", action="store_true", help="leave out vllm-router")
    add_peer(parser)
    options = parser.parse_args()

    plan = Plan(
        builds={CORRAL: COMMANDS / "corral"} | ({PEER: options.peer} if options.peer else {}),
        cases=options.case,
        scales=[options.scale] if options.scale else [1, 10],
        seed=options.seed,
        rounds=options.rounds,
        seconds=_SAMPLE_SECONDS,
        idle_seconds=_IDLE_SECONDS,
        has_router=not options.no_router,
    )
    open_files.raise_limit()
    with TemporaryDirectory() as folder:
        report(uvloop.run(run(plan, Path(folder))))


if __name__ == "__main__":
    main()
