"""The wait of a second caller beside one with 500 waiting requests. Real gateways, simulated servers."""

import asyncio
import random
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from benchmarks.common import manifests
from benchmarks.common.report import positive, print_table
from benchmarks.common.servers import sharing
from corral_gateway.config import open_files
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama
from tests.lab.valkey import Valkey

SERVERS, PARALLEL, WAITING = 2, 2, 500
SLOTS = SERVERS * PARALLEL
SERVICE = 0.25  # seconds, on average; each request is within a fifth of it


class Work:
    """What the simulated servers did."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    async def answer(self, request: web.Request) -> web.Response | None:
        if request.path != "/api/generate":
            return None
        began = time.monotonic()
        await asyncio.sleep(SERVICE * random.uniform(0.8, 1.2))
        self.spans.append((began, time.monotonic()))
        return web.json_response({"model": "m", "response": repr(began), "done": True, "eval_count": 16})

    def busy(self, start: float, end: float) -> float:
        seconds = sum(max(0, min(ended, end) - max(began, start)) for began, ended in self.spans)
        return seconds / (SLOTS * (end - start))


def pool_of(servers: Sequence[FakeOllama]) -> str:
    endpoints = [
        manifests.endpoint(f"simulated-{number}", server.url, parallel=PARALLEL)
        for number, server in enumerate(servers)
    ]
    keys = [manifests.key(caller) for caller in ("flood", "second")]
    return manifests.dump(endpoints + keys)


async def wait_of(client: aiohttp.ClientSession, url: str, caller: str) -> float:
    """From sending a request until a server begins it."""
    body = {"model": "m", "prompt": f"{random.random()} Tell me more.", "stream": False}
    headers, sent = {"Authorization": f"Bearer {manifests.secret_of(caller)}"}, time.monotonic()
    async with client.post(f"{url}/api/generate", json=body, headers=headers, raise_for_status=True) as reply:
        return float((await reply.json())["response"]) - sent


async def measure(gateways: Sequence[Gateway], work: Work, seconds: float) -> list[object]:
    async def flood(url: str) -> None:
        while True:
            await wait_of(client, url, "flood")

    urls, waits = cycle(gateway.url for gateway in gateways), []
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as client, asyncio.TaskGroup() as tasks:
        floods = [tasks.create_task(flood(next(urls))) for _ in range(WAITING + SLOTS)]
        while await asyncio.to_thread(_waiting, gateways) < WAITING - SLOTS:
            await asyncio.sleep(0.1)
        start = time.monotonic()
        while time.monotonic() < start + seconds or len(waits) < 2:
            await asyncio.sleep(random.uniform(0, SERVICE))
            waits.append(await wait_of(client, next(urls), "second") / SERVICE)
        end = time.monotonic()
        await asyncio.sleep(2 * SERVICE)  # for the requests that span the end
        for task in floods:
            task.cancel()
    p95 = quantiles(waits, n=20, method="inclusive")[-1]
    return [len(gateways), len(waits), f"{median(waits):.2f}", f"{p95:.2f}", f"{work.busy(start, end):.1%}"]


def _waiting(gateways: Sequence[Gateway]) -> float:
    return sum(gateway.metric("corral_queue_depth") for gateway in gateways)


def run(replicas: int, seconds: float) -> list[object]:
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workdir, work = Path(folder), Work()
        servers = [
            stack.enter_context(FakeOllama(loaded=["m:latest"], intercept=work.answer))
            for _ in range(SERVERS)
        ]
        (workdir / "pool.yaml").write_text(pool_of(servers))
        flags = ["-f", "pool.yaml", "--no-sessions"]
        if replicas > 1:
            flags += ["--valkey", stack.enter_context(Valkey(workdir)).url]
        gateways = [stack.enter_context(Gateway(workdir, *flags)) for _ in range(replicas)]
        return asyncio.run(measure(sharing(gateways) if replicas > 1 else gateways, work, seconds))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("--seconds", type=positive, default=20, help="for each row (default: 20)")
    options = parser.parse_args()
    open_files.raise_limit()
    rows = [run(replicas, options.seconds) for replicas in (1, 3)]
    print(
        f"Simulated: {SERVERS} servers with {PARALLEL} slots each. Waits in service times of {SERVICE} s.\n"
    )
    print_table(["Gateways", "Second caller's requests", "Wait at p50", "Wait at p95", "Servers busy"], rows)


if __name__ == "__main__":
    main()
