"""CPU, added latency and memory of Corral and its peers, in front of a canned server. Needs Linux."""

import asyncio
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import uvloop

from benchmarks.common.canned_server import canned_server
from benchmarks.common.report import add_names, add_peer, positive, print_table
from benchmarks.relay.contestants import CONTESTANTS, CorralOnValkey, Relay, corral
from benchmarks.relay.flows import COMMON, FLOWS, Flow
from benchmarks.relay.measures import Bench, Figures
from corral_gateway.config import open_files
from tests.lab.processes import free_port
from tests.lab.tools import say

Measure = Callable[[Bench, Relay], Awaitable[Figures]]
Results = dict[str, dict[str, list[float]]]  # by row, then by contestant

BY_FLOW = {"requests": Bench.requests, "chunks": Bench.chunks}
MEASURES = [*BY_FLOW, "latency", "memory", "growth"]
YARDSTICKS = ("vllm-router", "litellm")
PEER = "corral-peer"


def takes_part(name: str, flow: Flow) -> bool:
    """Rivals have only the common flow. Another build of Corral may not translate, so it is not asked to."""
    return flow is COMMON or (name.startswith("corral") and not (name == PEER and flow.translated))


async def compete(options: Namespace, workdir: Path, stack: ExitStack) -> Results:
    bench = Bench(free_port(), *((0.5, 5_000) if options.quick else (2, 100_000)))
    server = await canned_server(bench.upstream_port, bench.answer)
    stack.callback(server.close)
    results: Results = defaultdict(lambda: defaultdict(list))
    contestants = CONTESTANTS | {PEER: partial(corral, command=options.peer)}

    async def start(name: str) -> Relay:
        (folder := workdir / name).mkdir(exist_ok=True)  # two releases must not share a chat database
        relay = contestants[name](folder, f"http://127.0.0.1:{bench.upstream_port}")
        stack.callback(relay.kill)
        await asyncio.to_thread(relay.start)  # it probes the canned server, which runs on this loop
        return relay

    async def take(measure: Measure, name: str, relay: Relay) -> None:
        async with asyncio.timeout(180):
            figures = await measure(bench, relay)
        if isinstance(relay, CorralOnValkey) and (fallbacks := relay.fallbacks()):
            raise RuntimeError(f"the figures of {name} would be too good: {fallbacks}")
        for row, value in figures.items():
            say(f"{name}: {row}: {value:,.1f}")
            results[row][name].append(value)

    relays = {name: await start(name) for name in options.only}
    repeated: list[tuple[Measure, Flow]] = [
        (partial(measure, flow=FLOWS[flow]), FLOWS[flow])
        for name, measure in BY_FLOW.items()
        if name in options.measure
        for flow in options.flows
    ]
    repeated += [(Bench.latency, COMMON)] if "latency" in options.measure else []
    for name, relay in relays.items():
        await take(Bench.warm_up, name, relay)
    for number in range(options.rounds):
        for measure, flow in repeated:
            # Every other round goes backwards, so that going first favours nobody.
            for name, relay in reversed(relays.items()) if number % 2 else relays.items():
                if takes_part(name, flow):
                    await take(measure, name, relay)
    for name, relay in relays.items():
        if "memory" in options.measure and name != "litellm":  # it does not get 1,000 streams open in time
            await take(Bench.memory, name, relay)
    for name, relay in relays.items():
        relay.kill()
        if "growth" in options.measure and name.startswith("corral"):
            # In a new process, since memory that the streams left free would hide a leak.
            await take(Bench.growth, name, await start(name))
    return results


def report(results: Results, names: list[str]) -> None:
    pairs = [(a, b) for a in names if a.startswith("corral") for b in YARDSTICKS if b in names]
    builds = [
        ("corral-valkey", "corral"),
        ("corral-metered", "corral"),
        ("corral", PEER),
        ("corral-metered", PEER),
    ]
    pairs += [pair for pair in builds if set(pair) <= set(names)]
    rows = []
    for row, samples in results.items():
        value = {name: median(values) for name, values in samples.items()}
        figures = [f"{value[name]:,.1f}" if name in value else "" for name in names]
        ratios = [_ratio(value[a] / value[b]) if a in value and b in value else "" for a, b in pairs]
        rows.append([row, *figures, *ratios])
    print_table(["Measure", *names, *(f"{a} ÷ {b}" for a, b in pairs)], rows)


def _ratio(ratio: float) -> str:
    return f"1/{1 / ratio:.0f}" if 0 < ratio < 0.1 else f"{ratio:.2f}"


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.relay", description=__doc__)
    add_names(parser, "--only", CONTESTANTS)
    add_names(parser, "--measure", MEASURES)
    add_names(parser, "--flows", FLOWS)
    parser.add_argument("--quick", action="store_true", help="0.5 s samples, and growth over 5,000 requests")
    parser.add_argument("--rounds", type=positive, default=3, help="samples of each time (default: 3)")
    add_peer(parser)
    options = parser.parse_args()
    if options.peer:
        options.only.append(PEER)
    open_files.raise_limit()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        report(uvloop.run(compete(options, Path(folder), stack)), options.only)


if __name__ == "__main__":
    main()
