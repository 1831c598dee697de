"""The measurements. Each gives its figures by the name of their row."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from statistics import quantiles

from benchmarks.common.cost import cpu_seconds, rss_mib
from benchmarks.common.replies import Replies
from benchmarks.relay.client import Connection, connections
from benchmarks.relay.contestants import CorralOnValkey, Relay
from benchmarks.relay.flows import COMMON, Flow
from tests.lab.processes import Process

Figures = dict[str, float]


async def _settled_rss_mib(relay: Relay) -> float:
    """Memory once it has stopped rising for a second: Corral loads its chat store after it is ready."""
    before = 0.0
    while (now := rss_mib(relay)) > before + 0.1:
        before = now
        await asyncio.sleep(1)
    return now


async def _call_while(clients: list[Connection], more: Callable[[], bool]) -> int:
    """Keeps every connection busy, and returns the number of replies."""

    async def call(client: Connection) -> int:
        replies = 0
        while more():
            await client.send()
            replies += 1
        return replies

    return sum(await asyncio.gather(*map(call, clients)))


async def call_times(relay: Relay, requests: int, flow: Flow = COMMON) -> None:
    sent = count()
    async with connections(relay.port, min(64, requests), flow) as clients:
        await _call_while(clients, lambda: next(sent) < requests)


async def arrival(clients: list[Connection], tokens: int) -> None:
    for client in clients:
        while client.tokens < tokens:
            if client.reply.done():
                raise RuntimeError("a stream ended early") from client.reply.exception()
            await asyncio.sleep(0.001)


@dataclass(frozen=True)
class Bench:
    upstream_port: int
    seconds: float  # of each timed measurement
    growth_requests: int
    # Those that the canned server holds open. They write only when told to.
    streams: list[tuple[asyncio.Transport, Replies]] = field(default_factory=list)

    def answer(self, transport: asyncio.Transport, replies: Replies, stream: bool) -> None:
        """The canned server's answer: a whole reply, or a stream's first token."""
        if stream:
            self.streams.append((transport, replies))
        transport.write(replies.opening + replies.token if stream else replies.whole)

    async def warm_up(self, relay: Relay) -> Figures:
        await call_times(relay, 1)
        idle = await _settled_rss_mib(relay)
        await call_times(relay, 64)
        return {"RSS when idle, MiB": idle}

    async def requests(self, relay: Relay, flow: Flow) -> Figures:
        await call_times(relay, 64, flow)  # a first request pays for imports and connections
        measured: dict[str, Relay | Process] = {f"CPU per request, µs: {flow.label}": relay}
        if isinstance(relay, CorralOnValkey) and flow is COMMON:
            measured["Valkey's own CPU per request, µs"] = relay.valkey
        async with connections(relay.port, 64, flow) as clients:
            before = {row: cpu_seconds(process) for row, process in measured.items()}
            end = time.monotonic() + self.seconds
            replies = await _call_while(clients, lambda: time.monotonic() < end)
            return {row: (cpu_seconds(measured[row]) - before[row]) / replies * 1e6 for row in measured}

    async def chunks(self, relay: Relay, flow: Flow) -> Figures:
        """A stream gets its next chunk only once the last has arrived, so none can be merged."""
        async with self.open_streams(relay.port, 200, flow) as clients:
            before, end, rounds = cpu_seconds(relay), time.monotonic() + self.seconds, 0
            while time.monotonic() < end:
                for index, (transport, replies) in enumerate(self.streams):
                    transport.write(replies.token)
                    if index % 4 == 3:  # at most 4,000 chunks a second
                        await asyncio.sleep(0.001)
                rounds += 1
                await arrival(clients, 1 + rounds)
            seconds = (cpu_seconds(relay) - before) / (rounds * len(clients))
            return {f"CPU per chunk, µs: {flow.label}": seconds * 1e6}

    async def latency(self, relay: Relay) -> Figures:
        """One request at a time, by turns direct and through the gateway."""
        direct: list[float] = []
        relayed: list[float] = []
        async with connections(self.upstream_port, 1) as [near], connections(relay.port, 1) as [far]:
            end = time.monotonic() + self.seconds
            while time.monotonic() < end or len(relayed) < 100:
                for client, times in ((near, direct), (far, relayed)):
                    start = time.perf_counter()
                    await client.send()
                    times.append(time.perf_counter() - start)
        base, total = (quantiles(times, n=100, method="inclusive") for times in (direct, relayed))
        return {f"Added latency at p{p}, µs": (total[p - 1] - base[p - 1]) * 1e6 for p in (50, 99)}

    async def memory(self, relay: Relay) -> Figures:
        async with self.open_streams(relay.port, 1000):
            return {"RSS with 1,000 open streams, MiB": rss_mib(relay)}

    async def growth(self, relay: Relay) -> Figures:
        figures, sent = {}, 0
        for total in (self.growth_requests // 10, self.growth_requests):
            await call_times(relay, total - sent)
            figures[f"RSS after {total:,} requests, MiB"], sent = rss_mib(relay), total
        return figures

    @asynccontextmanager
    async def open_streams(
        self, port: int, number: int, flow: Flow = COMMON
    ) -> AsyncIterator[list[Connection]]:
        """Streams that have each had a first token. Afterwards they are ended, and checked."""
        async with connections(port, number, flow) as clients:
            answers = [client.send(stream=True) for client in clients]
            await arrival(clients, 1)
            yield clients
            while self.streams:
                transport, replies = self.streams.pop()
                transport.write(replies.closing)
            await asyncio.gather(*answers)
