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


async def _repeat(site: Site, call: Call | None, plan: Plan, clients: int = 1) -> float:
    """Each client sends one call after another for a sample's time. It counts calls, or seconds if idle."""

    async def client(call: Call) -> int:
        calls = 0
        while not calls or time.monotonic() < end:
            await site.send(call)
            calls += 1
        return calls

    if call is None:
        await asyncio.sleep(plan.idle_seconds)
        return plan.idle_seconds
    end = time.monotonic() + plan.seconds
    calls = sum(await asyncio.gather(*(client(call) for _ in range(clients))))
    await asyncio.sleep(0.01)  # for what follows a reply, such as freeing it
    return calls


async def _cpu_per_call(site: Site, call: Call | None, plan: Plan, clients: int) -> float:
    programs = {site.programs["client"], site.programs[call.port if call else "client"]}
    before = sum(map(cpu_seconds, programs))
    calls = await _repeat(site, call, plan, clients)
    return (sum(map(cpu_seconds, programs)) - before) / calls


async def _measure(
    family: Family,
    calls: Mapping[str, Call | None],
    gateways: Sequence[Site],
    routers: Sequence[Site],
    other: Bystander,
    plan: Plan,
) -> dict[str, Result]:
    """The cases take turns, so that a change in the machine's speed meets both sides of each ratio."""
    results = {name: Result() for name in calls}
    turns = [(name, call, site) for name, call in calls.items() for site in gateways]
    turns += [
        (name, calls[name], site) for name in calls if family.cases[name].routed == name for site in routers
    ]
    for _, call, site in turns:
        if call:  # first calls pay for imports and connections
            await asyncio.gather(*(site.send(call) for _ in range(family.clients)))
    for number in range(plan.rounds):
        # Every other round goes backwards, so that going first favours nobody.
        for name, call, site in reversed(turns) if number % 2 else turns:
            if call is None and number:
                continue  # idling has one long sample
            results[name].cpu_seconds[site.name].append(await _cpu_per_call(site, call, plan, family.clients))
            if site not in routers:  # apart, since the other stream takes CPU too
                relay = site.programs["sidecar" if call and call.port == "sidecar" else "client"]
                results[name].stalls[site.name].append(await other.stall(relay, _repeat(site, call, plan)))
    return results


def _size(family: Family, scale: float) -> int:
    return max(round(family.size * scale), 2)


async def run(plan: Plan, workdir: Path) -> Results:
    inputs = Inputs(plan.seed)
    results: Results = {}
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
                    say(f"{family.title}: {family.unit(size)}")
                    builds = {each: family.cases[each].build for each in picked}
                    calls = {each: build and build(inputs, upstream, size) for each, build in builds.items()}
                    results[name, size] = await _measure(family, calls, gateways, routers, other, plan)
    return results
