"""A fake's OLLAMA_NUM_PARALLEL, and the durations that tell of it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from tests.lab.fake_ollama.script import Seen


@dataclass
class Slots:
    count: int  # for each model
    _free: dict[str, asyncio.Semaphore] = field(default_factory=dict)

    @asynccontextmanager
    async def taken(self, seen: Seen, reading: float) -> AsyncIterator[Callable[[], dict[str, int]]]:
        """Waits for a slot, and reads the prompt for so many seconds. Gives the durations up to a moment."""
        loaded, model = monotonic(), seen.body["model"].removesuffix(":latest")
        async with self._free.setdefault(model, asyncio.Semaphore(self.count)):
            began = monotonic()
            await asyncio.sleep(reading)
            read = monotonic()

            def durations() -> dict[str, int]:
                now = monotonic()
                seconds = {
                    "total_duration": now - seen.arrived,
                    "load_duration": loaded - seen.arrived,
                    "prompt_eval_duration": read - began,
                    "eval_duration": now - read,
                }
                return {name: int(value * 1e9) for name, value in seconds.items()}

            yield durations
