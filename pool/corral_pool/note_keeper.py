"""Keeps the notes on declared models current, in tasks of its own: a slow /api/show holds up no pull."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

from corral_pool import pulls
from corral_pool.details import describe, digest_of
from corral_pool.model_notes import Holder, ModelNotes, ServerState
from corral_pool.names import model_key
from corral_pool.probe import ProbeFailed, probe_for
from corral_pool.snapshot import Endpoint, Server

READS_AT_ONCE = 4
TICK_SECONDS = 5.0  # for what time alone changes

logger = logging.getLogger(__name__)


class NoteKeeper:
    """Reads details from servers. `on_change` is called when the notes may have changed."""

    def __init__(
        self,
        states: Callable[[], Sequence[tuple[Endpoint, Sequence[ServerState]]]],
        on_change: Callable[[], None],
    ) -> None:
        self.notes = ModelNotes()
        self._states = states
        self._on_change = on_change
        self._woken = asyncio.Event()
        self._reading: set[str] = set()
        self._retries: dict[Holder, tuple[float, int]] = {}  # when, and after how many failures

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._woken.clear()
                try:
                    self._update(tasks)
                except Exception:
                    logger.exception("Keeping the notes on declared models failed unexpectedly")
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECONDS):
                        await self._woken.wait()

    def _update(self, tasks: asyncio.TaskGroup) -> None:
        pool, now = self._states(), asyncio.get_running_loop().time()
        if self.notes.observe(pool, now):
            self._on_change()
        wanted = self.notes.to_read(pool)
        self._retries = {
            holder: self._retries.get(holder, (0.0, 0)) for holders in wanted.values() for holder in holders
        }
        endpoints = {endpoint.name: endpoint for endpoint, _ in pool}
        for model, holders in wanted.items():
            if not holders or model in self._reading or len(self._reading) >= READS_AT_ONCE:
                continue
            holder = min(holders, key=self._retries.__getitem__)
            due, failures = self._retries[holder]
            if due <= now:
                endpoint = endpoints[holder.endpoint]
                server = next(each for each in endpoint.servers if each.name == holder.server)
                self._reading.add(model)
                tasks.create_task(self._try_reading(holder, endpoint, server, failures + 1))

    async def _try_reading(self, holder: Holder, endpoint: Endpoint, server: Server, attempt: int) -> None:
        pause = pulls.backoff(attempt)
        try:
            if not await self._read(holder.model, endpoint, server):
                pause = math.inf  # the same content would give the same answer
                raise ProbeFailed("they are too large, or not what Ollama sends")
        except Exception as error:
            if attempt == 1 or pause == math.inf:
                logger.warning(
                    "Cannot keep the details of %s from %s/%s: %s",
                    *(holder.model, endpoint.name, server.name, error),
                    exc_info=not isinstance(error, ProbeFailed),
                )
        # Also after a success, as the server's last listing may be older than what was read.
        self._retries[holder] = asyncio.get_running_loop().time() + pause, attempt
        self._reading.discard(holder.model)
        self.wake()

    async def _read(self, model: str, endpoint: Endpoint, server: Server) -> bool:
        """Keeps what the server says about the model, and returns whether that was usable."""
        async with aclosing(probe_for(endpoint, server)) as probe:
            entries = [each for each in await probe.models() if model_key(str(each.get("name"))) == model]
            if not entries:
                raise ProbeFailed("it no longer lists the model")
            entry = min(entries, key=digest_of)
            details = describe(model, entry, await probe.show(str(entry.get("name"))))
        if details:
            self.notes.keep(details)
            self._on_change()
        return details is not None
