"""Each contestant's own servers, and the way in which its clients choose one."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from benchmarks.common.servers import plain_corral
from benchmarks.fleet.server import Machine
from benchmarks.fleet.workloads import FIRST_PRIVATE, Step, Workload, conversation
from benchmarks.throughput import client
from benchmarks.throughput.servers import HttpServer
from corral_gateway.inventory.watcher import INTERVAL


@dataclass(frozen=True, eq=False)
class Group:
    """Servers that have the same models. No other group has those."""

    machines: tuple[Machine, ...]
    load_seconds: Mapping[str, float]


class ByHand:
    """Each client calls the server that it was given."""

    def __init__(
        self, stack: ExitStack, http: aiohttp.ClientSession, groups: list[Group], profile: str
    ) -> None:
        self.http = http
        self.servers = {
            group: [
                HttpServer(stack, group.load_seconds, replace(m, profile=profile)) for m in group.machines
            ]
            for group in groups
        }
        self._numbers = itertools.count(FIRST_PRIVATE)

    @contextmanager
    def url(self, group: Group, place: int) -> Iterator[str]:
        """Where to send one request of a client that, by hand, has the group's server of this number."""
        yield self.servers[group][place % len(group.machines)].url

    def conversation(self, workload: Workload, model: str, rng: random.Random) -> list[Step]:
        """One that shares no private segment with any before it."""
        return conversation(workload, model, self._numbers, rng)

    def loads(self) -> int:
        return sum(server.simulated.loads for servers in self.servers.values() for server in servers)

    async def warm(self, group: Group, model: str) -> None:
        """Loads the model on each of the group's servers, and lets a gateway's probes see that."""
        await asyncio.gather(*(client.load(self.http, server.url, model) for server in self.servers[group]))
        await asyncio.sleep(1.25 * INTERVAL)


class LeastConnections(ByHand):
    def __init__(
        self, stack: ExitStack, http: aiohttp.ClientSession, groups: list[Group], profile: str
    ) -> None:
        super().__init__(stack, http, groups, profile)
        self._open: Counter[str] = Counter()

    @contextmanager
    def url(self, group: Group, place: int) -> Iterator[str]:
        url = min((server.url for server in self.servers[group]), key=self._open.__getitem__)
        self._open[url] += 1
        try:
            yield url
        finally:
            self._open[url] -= 1


class Corral(ByHand):
    """One gateway, which is given the URLs of all the servers and nothing else."""

    def __init__(
        self, stack: ExitStack, http: aiohttp.ClientSession, groups: list[Group], profile: str, workdir: Path
    ) -> None:
        super().__init__(stack, http, groups, profile)
        urls = [server.url for servers in self.servers.values() for server in servers]
        self.gateway = stack.enter_context(plain_corral(workdir, urls))

    @contextmanager
    def url(self, group: Group, place: int) -> Iterator[str]:
        yield self.gateway.url
