"""Probing one server in the background, for as long as it is in the pool."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import InvalidModelName, normal_name
from corral_pool.probe import Entry, Probe, ProbeFailed, ProbeTimedOut

log = logging.getLogger(__name__)

INTERVAL = 2.0
# What is on disk changes rarely, and asking makes the server read every manifest.
LISTING_INTERVAL = 6.0
_SHORTEST_PAUSE = 0.1


class Watcher:
    """`changed(server, models_changed)` is called after every probe, from the watcher's own task."""

    def __init__(self, server: LiveServer, changed: Callable[[LiveServer, bool], None]) -> None:
        self.server = server
        self._changed = changed
        self._wake = asyncio.Event()
        self._next_round: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.first_round = self._next_round
        self._list_at = 0.0
        self._was_silent = False
        self._task = asyncio.create_task(self._run())

    def probe_now(self) -> asyncio.Future[None]:
        """The future ends with a whole probe that began after this call."""
        self._list_at = 0.0
        self._wake.set()
        return asyncio.shield(self._next_round)

    def stop(self) -> asyncio.Task[None]:
        self._task.cancel()
        for waiting in (self.first_round, self._next_round):
            if not waiting.done():
                waiting.set_result(None)
        return self._task

    async def _run(self) -> None:
        async with contextlib.aclosing(Probe(self.server.endpoint, self.server.config)) as probe:
            while True:
                self._wake.clear()
                this_round, self._next_round = self._next_round, asyncio.get_running_loop().create_future()
                try:
                    await self._round(probe)
                except Exception:
                    log.exception("Probing %s failed unexpectedly", self.server.title)
                finally:
                    if not this_round.done():
                        this_round.set_result(None)
                await asyncio.sleep(_SHORTEST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), INTERVAL - _SHORTEST_PAUSE)

    async def _round(self, probe: Probe) -> None:
        server = self.server
        before = server.models
        try:
            if time.monotonic() >= self._list_at or server.probed != "up":
                self._list_at = time.monotonic() + LISTING_INTERVAL
                server.version = await probe.version()
                server.models = await self._stored_models(probe)
            server.loaded = _by_name(await probe.loaded())
        except ProbeFailed as failure:
            self._failed(failure)
        else:
            if server.probed == "down":
                log.info("Server %s is up", server.title)
            server.probed, server.probe_problem, self._was_silent = "up", "", False
        self._changed(server, server.models != before)

    def _failed(self, failure: ProbeFailed) -> None:
        server = self.server
        # A host that is busy with a long prompt can miss one probe.
        if isinstance(failure, ProbeTimedOut) and server.probed == "up" and not self._was_silent:
            self._was_silent = True
            self._wake.set()
            return
        if server.probed == "up":
            log.warning("Server %s is down: %s", server.title, failure)
        server.probed, server.probe_problem, server.loaded = "down", str(failure), {}

    async def _stored_models(self, probe: Probe) -> dict[str, StoredModel]:
        models = {}
        patience = time.monotonic() + INTERVAL  # the rest are shown in later rounds
        for name, entry in _by_name(await probe.models()).items():
            digest = str(entry.get("digest", ""))
            known = self.server.models.get(name)
            show = known.show if known and known.digest == digest else None
            if show is None and time.monotonic() < patience:
                with contextlib.suppress(ProbeFailed):  # one corrupt model does not make a server down
                    show = await probe.show(entry["name"])
            models[name] = StoredModel(entry["name"], digest, entry, show)
        return models


def _by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    named = {}
    for entry in entries:
        if isinstance(name := entry.get("name"), str):
            with contextlib.suppress(InvalidModelName):
                named[normal_name(name)] = entry
    return named
