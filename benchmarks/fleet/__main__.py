"""Prints the simulated fleet's results: python -m benchmarks.fleet [--only NAME,...] [--traces DIRECTORY]"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.common.report import positive
from benchmarks.fleet import reports, traces
from benchmarks.fleet.caches import PROFILES
from benchmarks.fleet.generator import REPORTED_SEEDS
from benchmarks.fleet.policies import BASELINES
from benchmarks.fleet.reports import Steady
from benchmarks.fleet.scenario import Scenario
from benchmarks.fleet.workloads import ONE_OFF, PREAMBLE

STEADY_SEEDS = range(101, 104)  # tuning uses those below 100
STEADY = {
    "fleet": Steady("16 servers and 12 models", Scenario(), tuple(BASELINES), 2.0),
    "one-model": Steady(
        "one model and no shared prefixes",
        Scenario(models=1, workloads=(ONE_OFF,)),
        ("least connections",),
        12.0,
    ),
    "preamble": Steady(
        "one model, and a shared preamble with private suffixes",
        Scenario(models=1, workloads=(PREAMBLE,)),
        ("least connections", "longest prefix"),
        20.0,
    ),
}
EXPERIMENTS = (*STEADY, "sizes", "generated", "traces")
_NEEDS = {"plot": "fleet", "traces": "traces", "profile": "traces", "servers": "traces"}


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    if not (seeds := range(int(first), int(last or first) + 1)):
        raise ValueError(text)
    return seeds


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet")
    add = parser.add_argument
    add("--only", type=lambda text: text.split(","), help=f"some of {','.join(EXPERIMENTS)}")
    add("--seeds", type=seed_range, metavar="A-B", help="in place of the reported seeds")
    add("--case", type=int, metavar="SEED", help="print one generated case in detail, and nothing else")
    add("--limit", type=float, help="the rate of full load, in place of the search for it")
    add("--plot", type=Path, help="write the table of `fleet` as an SVG chart")
    add("--traces", type=Path, help=f"one of {', '.join(traces.READERS)}, or a directory with them all")
    add("--profile", choices=PROFILES, help="replay on this profile alone, and not on 0.24 and new")
    add("--servers", type=positive, help="replay on so many servers, in place of the search for a size")
    args = parser.parse_args()
    args.only = args.only or [name for name in EXPERIMENTS if name != "traces" or args.traces]
    if unknown := [name for name in args.only if name not in EXPERIMENTS]:
        parser.error(f"there is no experiment '{unknown[0]}'")
    if args.limit and sum(name in STEADY for name in args.only) != 1:
        parser.error(f"--limit needs --only with exactly one of {', '.join(STEADY)}")
    for option, experiment in _NEEDS.items():
        if getattr(args, option) and experiment not in args.only:
            parser.error(f"--{option} needs the experiment '{experiment}'")
    if "traces" in args.only:
        if args.traces is None:
            parser.error("the replays need --traces")
        args.traces = [args.traces / n for n in traces.READERS] if args.traces.is_dir() else [args.traces]
        if bad := [path for path in args.traces if path.name not in traces.READERS or not path.is_file()]:
            parser.error(f"{bad[0]} is missing, or is not one of {', '.join(traces.READERS)}")
    return args


def main() -> None:
    args = _arguments()
    if args.case is not None:
        reports.one_case(args.case)
        return
    seeds = args.seeds or STEADY_SEEDS
    with ProcessPoolExecutor() as workers:
        for name in args.only:
            if name in STEADY:
                reports.steady(
                    workers, STEADY[name], seeds, args.limit, args.plot if name == "fleet" else None
                )
            elif name == "sizes":
                reports.sizes(seeds[0])
            elif name == "generated":
                reports.generated(workers, args.seeds or REPORTED_SEEDS)
            else:
                for path in args.traces:
                    for profile in [args.profile] if args.profile else ["0.24", "new"]:
                        reports.replay(workers, path, profile, args.servers)


if __name__ == "__main__":
    main()
