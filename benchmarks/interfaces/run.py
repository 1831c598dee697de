"""Starts the servers and the gateways once, and measures the cases on them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.common import manifests
from benchmarks.common.cost import cpu_seconds
from benchmarks.interfaces.bystander import Bystander, Stall, bystander
from benchmarks.interfaces.calls import Call
from benchmarks.interfaces.cases import FAMILIES, FLEET, Family
from benchmarks.interfaces.inputs import Inputs
from benchmarks.interfaces.site import Site, corral_site, grow_pool, router_site, write_pool
from benchmarks.interfaces.upstream import Upstream
from tests.lab.mcp_server import McpServer
from tests.lab.tools import say


@dataclass(frozen=True)
class Plan:
    builds: Mapping[str, Path]  # each gateway's name and command
    cases: Collection[str]
    scales: Sequence[float]  # of the usual size, rising
    seed: int
    rounds: int
    seconds: float  # the least that a sample takes
    idle_seconds: float
    has_router: bool


@dataclass
class Result:
    """One case at one size, by the name of the site."""

    cpu_seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # of a call
    stalls: dict[str, list[Stall]] = field(default_factory=lambda: defaultdict(list))


Results = dict[tuple[str, int], dict[str, Result]]  # by family and size, then by case


def _picked(name: str, plan: Plan) -> list[str]:
    """The family's cases that were asked for, and those that they are compared with."""
    cases = FAMILIES[name].cases
    asked = [case for case in cases if f"{name}-{case}" in plan.cases]
    others = {cases[case].twin for case in asked} | {cases[case].routed for case in asked if plan.has_router}
    return [case for case in cases if case in asked or case in others]


async def _repeat(site: Site, call: Call | None, plan: Plan) -> float:
    """Sends calls one after another for a sample's time, and counts them. With no call, it counts seconds."""
    if call is None:
        await asyncio.sleep(plan.idle_seconds)
        return plan.idle_seconds
    calls, end = 0, time.monotonic() + plan.seconds
    while not calls or time.monotonic() < end:
        await site.send(call)
        calls += 1
    await asyncio.sleep(0.01)  # for what follows a reply, such as freeing it
    return calls


async def _cpu_per_call(site: Site, call: Call | None, plan: Plan) -> float:
    programs = {site.programs["client"], site.programs[call.port if call else "client"]}
    before = sum(map(cpu_seconds, programs))
    calls = await _repeat(site, call, plan)
    return (sum(map(cpu_seconds, programs)) - before) / calls


async def _measure(
    call: Call | None, gateways: Sequence[Site], routers: Sequence[Site], other: Bystander, plan: Plan
) -> Result:
    result, sites = Result(), [*gateways, *routers]
    if call:
        for site in sites:
            await site.send(call)  # a first call pays for imports and connections
    for number in range(plan.rounds if call else 1):
        # Every other round goes backwards, so that going first favours nobody.
        for site in reversed(sites) if number % 2 else sites:
            result.cpu_seconds[site.name].append(await _cpu_per_call(site, call, plan))
        for site in gateways:  # apart, since the other stream takes CPU too
            relay = site.programs["sidecar" if call and call.port == "sidecar" else "client"]
            result.stalls[site.name].append(await other.stall(relay, _repeat(site, call, plan)))
    return result


def _size(family: Family, scale: float) -> int:
    return max(round(family.size * scale), 2)


async def run(plan: Plan, workdir: Path) -> Results:
    inputs = Inputs(plan.seed)
    results: Results = defaultdict(dict)
    async with aiohttp.ClientSession() as http, bystander() as other:
        with ExitStack() as stack:
            upstream = Upstream(inputs, stack)
            url = await upstream.start(stack.enter_context(McpServer()).url)
            upstream.resources.append(manifests.endpoint("bystander", other.url))
            write_pool(workdir, upstream)
            gateways = [
                await corral_site(*each, http, upstream, workdir, stack) for each in plan.builds.items()
            ]
            routers = [await router_site(http, upstream, url, workdir, stack)] if plan.has_router else []
            for name, family in FAMILIES.items():
                picked = _picked(name, plan)
                for size in [_size(family, scale) for scale in plan.scales if picked]:
                    if name == FLEET:  # the last family, so that its probes weigh on no other
                        await grow_pool(gateways, size, inputs.chat(1000), workdir)
                    for each in picked:
                        say(f"{name}-{each}: {family.unit(size)}")
                        case = family.cases[each]
                        call = case.build(inputs, upstream, size) if case.build else None
                        its_routers = routers if case.routed == each else []
                        results[name, size][each] = await _measure(call, gateways, its_routers, other, plan)
    return results
