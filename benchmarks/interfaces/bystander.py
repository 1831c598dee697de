"""Another user's stream, and its longest stall.

Its client and its server have a process of their own, so that the benchmark's own work stalls neither.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import NamedTuple

import uvloop

from benchmarks.common.canned_server import canned_server
from benchmarks.common.cost import cpu_clock
from benchmarks.relay.contestants import Relay
from benchmarks.relay.flows import Flow
from benchmarks.relay.measures import Bench, arrival
from tests.lab.processes import free_port

_FLOW = Flow("/api/chat", "bystander")


class Stall(NamedTuple):
    seconds: float  # the longest that a chunk took through the gateway
    cpu_seconds: float  # the most that the gateway used while one chunk was on its way


class Bystander(NamedTuple):
    url: str  # of its server
    child: asyncio.subprocess.Process

    async def ask(self, line: str) -> list[bytes]:
        assert self.child.stdin
        assert self.child.stdout
        self.child.stdin.write(line.encode() + b"\n")
        if not (answer := await self.child.stdout.readline()):
            raise RuntimeError("the other user's stream failed")
        return answer.split()

    async def stall(self, relay: Relay, work: Awaitable[object]) -> Stall:
        await self.ask(f"{relay.port} {relay.pid}")
        await work
        return Stall(*map(float, await self.ask("stop")))


@asynccontextmanager
async def bystander() -> AsyncIterator[Bystander]:
    port, pipe = free_port(), asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, str(port), stdin=pipe, stdout=pipe
    )
    try:
        started = Bystander(f"http://127.0.0.1:{port}", child)
        await started.ask("start")
        yield started
    finally:
        await child.communicate(b"")  # it ends with its input


async def _serve(port: int) -> None:
    """For each pair of input lines, streams from the first to the second, a chunk each millisecond."""
    bench = Bench(port, 0, 0)
    async with await canned_server(port, bench.answer, _FLOW.model):
        print(sys.stdin.readline().strip(), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            gateway_port, pid = map(int, line.split())
            stop, longest = asyncio.create_task(asyncio.to_thread(sys.stdin.readline)), Stall(0, 0)
            async with bench.open_streams(gateway_port, 1, _FLOW) as [client]:
                print("streaming", flush=True)
                [(transport, replies)] = bench.streams
                while not stop.done():
                    start, cpu = time.perf_counter(), cpu_clock(pid)
                    transport.write(replies.token)
                    await arrival([client], client.tokens + 1)
                    longest = Stall(*map(max, longest, (time.perf_counter() - start, cpu_clock(pid) - cpu)))
            print(*longest, flush=True)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
