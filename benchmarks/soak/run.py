"""One gateway's soak, and the verdict on it."""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import httpx

from benchmarks.soak.pool import RECIPES, canned_pool
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.workload import BLOCK, Ending, requests
from tests.lab.corral import Gateway
from tests.lab.tools import say

ALLOWED_GROWTH_MIB = 30
BOUND_MIB = 2048
_WAVE = BLOCK // 2


@dataclass
class Result:
    """What a soak saw. Memory is resident, in MiB, and None where the soak did not get that far."""

    ended: Counter[Ending] = field(default_factory=Counter)  # by the clients' count
    counted: Counter[Ending] = field(default_factory=Counter)  # by the gateway's
    surprises: Counter[str] = field(default_factory=Counter)
    first: float | None = None  # after the first block
    peak: float | None = None
    last: float | None = None
    stopped: str = ""  # why it ended early

    @property
    def sent(self) -> int:
        return self.ended.total() + self.surprises.total()

    @property
    def growth(self) -> float | None:
        return None if self.first is None or self.last is None else self.last - self.first

    def failures(self) -> list[str]:
        found = [f"{number:,} requests got {what}" for what, number in self.surprises.items()]
        if self.stopped:  # in the middle of a wave, so the counts need not agree
            return [f"stopped after {self.sent:,} requests: {self.stopped}", *found]
        for ending in Ending:
            ours, theirs = self.ended[ending], self.counted[ending]
            if ours != theirs:
                found.append(
                    f"'{ending.value}': the clients saw {ours:,}, and the gateway counted {theirs:,}"
                )
            elif not ours:
                found.append(f"'{ending.value}' never happened")
        if self.growth is not None and self.growth > ALLOWED_GROWTH_MIB:
            found.append(f"grew by {self.growth:,.1f} MiB, which is more than {ALLOWED_GROWTH_MIB}")
        return found


def _read_memory(gateway: Gateway, result: Result) -> float:
    """Updates `last` and `peak`, and returns the peak. The kernel keeps that, so no spike is missed."""
    status = Path(f"/proc/{gateway.pid}/status").read_text() if gateway.running else ""
    if not (kib := dict(re.findall(r"Vm(RSS|HWM):\s*(\d+)", status))):
        raise RuntimeError(f"the gateway exited with {gateway.wait()}")
    result.last, result.peak = int(kib["RSS"]) / 1024, max(int(kib["HWM"]) / 1024, result.peak or 0)
    return result.peak


async def _guard(gateway: Gateway, result: Result, bound_mib: float) -> None:
    while _read_memory(gateway, result) <= bound_mib:
        await asyncio.sleep(0.05)
    raise RuntimeError(f"it grew past the bound of {bound_mib:,} MiB")


async def _drive(gateway: Gateway, traffic: Traffic, result: Result, number: int, seed: int) -> None:
    await traffic.occupy()
    planned = requests(number, seed)
    while wave := list(islice(planned, _WAVE)):
        await traffic.wave(wave)
        _read_memory(gateway, result)
        if result.sent == BLOCK:
            result.first = result.last
        if result.sent == BLOCK or result.sent % (10 * BLOCK) == 0:
            say(f"{result.sent:,} requests: {result.last:,.1f} MiB")


def _counts(gateway: Gateway) -> Counter[Ending]:
    return Counter(
        {ending: int(gateway.metric("corral_requests_total", **RECIPES[ending].labels)) for ending in Ending}
    )


def _reason(error: BaseException) -> str:
    return (
        _reason(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or repr(error)
    )


async def soak(command: Path, workdir: Path, number: int, seed: int, bound_mib: float = BOUND_MIB) -> Result:
    """Starts `command serve` with default settings, sends it `number` requests, and stops it."""
    gateway = Gateway(workdir, "-f", "pool.yaml", command=command)
    traffic = Traffic(gateway)
    result = Result(traffic.ended, surprises=traffic.surprises)
    async with canned_pool() as manifests:
        (workdir / "pool.yaml").write_text(manifests)
        try:
            await asyncio.to_thread(gateway.start)  # it probes the servers, which run on this loop
            try:
                async with asyncio.TaskGroup() as tasks:
                    guard = tasks.create_task(_guard(gateway, result, bound_mib))
                    await _drive(gateway, traffic, result, number, seed)
                    guard.cancel()
            except* (OSError, RuntimeError, httpx.HTTPError) as errors:
                result.stopped = _reason(errors)
            with suppress(httpx.HTTPError):  # one that does not answer has counted nothing that we can see
                result.counted = _counts(gateway)
        finally:
            gateway.kill()
            traffic.close()
    return result
