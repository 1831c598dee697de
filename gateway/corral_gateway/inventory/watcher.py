"""Probes one server in the background, for as long as it is in the pool."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterable

from corral_gateway.inventory.derived import is_derived, is_derived_from
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import model_key
from corral_pool.probe import Entry, NoAnswer, ProbeFailed, ProbeRefused, probe_for

log = logging.getLogger(__name__)

INTERVAL = 2.0
# What is on disk changes rarely, and asking makes the server read every manifest.
LISTING_INTERVAL = 6.0
_SHORTEST_PAUSE = 0.1
_SHOW_WAIT = 1.0
_SHOW_BACKOFF = 30.0


class Watcher:
    """The probe loop of one server. It calls `changed(server, models_changed)` after every probe."""

    def __init__(self, server: LiveServer, changed: Callable[[LiveServer, bool], None]) -> None:
        self.server = server
        self.probe = probe_for(server.endpoint, server.config)
        self._changed = changed
        self._wake = asyncio.Event()
        self._next_round: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.first_round = self._next_round
        self._list_at = 0.0
        self._missed_one = False
        self._retired = False
        self._showing: asyncio.Task[None] | None = None
        self._show_again_at: dict[str, float] = {}
        self.task = asyncio.create_task(self._run())

    def probe_now(self, *, listing: bool = True) -> asyncio.Future[None]:
        """Asks for a probe. The future ends with a whole probe that began after this call."""
        if listing:
            self._list_at = 0.0
        self._wake.set()
        return asyncio.shield(self._next_round)

    def retire(self) -> None:
        """Stops probing once no call to the server is open, so that none hangs if it vanishes."""
        self._retired = True
        self._wake.set()

    async def _run(self) -> None:
        try:
            while self.server.inflight or not self._retired:
                self._wake.clear()
                this_round, self._next_round = self._next_round, asyncio.get_running_loop().create_future()
                try:
                    await self._probe_once()
                except Exception:
                    log.exception("Probing %s failed unexpectedly", self.server.title)
                finally:
                    this_round.set_result(None)
                await asyncio.sleep(_SHORTEST_PAUSE)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), INTERVAL - _SHORTEST_PAUSE)
        finally:
            self._next_round.set_result(None)
            if self._showing:
                self._showing.cancel()
            await self.probe.aclose()

    async def _probe_once(self) -> None:
        server = self.server
        try:
            await self._query()
        except ProbeFailed as failure:
            self._record_failure(failure)
            self._changed(server, False)
            return
        if server.probed == "down":
            log.info("Server %s is up", server.title)
        server.probed, server.probe_problem = "up", ""
        server.silent = self._missed_one = False
        self._changed(server, False)
        if (self._showing is None or self._showing.done()) and self._without_details():
            self._showing = asyncio.create_task(self._show_models())
            await asyncio.wait([self._showing], timeout=_SHOW_WAIT)

    async def _query(self) -> None:
        server = self.server
        was_unlisted = server.unlisted
        try:
            if time.monotonic() >= self._list_at or server.probed != "up" or was_unlisted:
                self._list_at = time.monotonic() + LISTING_INTERVAL
                server.version = await self.probe.version()
                self._store_listing(_by_name(await self.probe.models()))
                server.unlisted = False
            asked_at = time.monotonic()
            server.loaded = self._as_base_models(_by_name(await self.probe.loaded()))
            server.loaded_at = asked_at
        except ProbeRefused:
            if not server.endpoint.forward_client:
                raise
            server.unlisted = not server.models
        finally:
            if server.unlisted != was_unlisted:
                self._changed(server, True)

    def _as_base_models(self, loaded: dict[str, Entry]) -> dict[str, Entry]:
        """The loaded models, with each derived one listed as the model that it was made from."""
        for name in [name for name in loaded if is_derived(name)]:
            entry = loaded.pop(name)
            for key, base in self.server.models.items():
                if is_derived_from(name, base.digest):
                    loaded[key] = entry | {"name": base.name, "model": base.name, "digest": base.digest}
                    break
        return loaded

    def _record_failure(self, failure: ProbeFailed) -> None:
        server = self.server
        # A host that is busy with a long prompt can miss one probe.
        if isinstance(failure, NoAnswer) and server.probed == "up" and not self._missed_one:
            self._missed_one = True
            self._wake.set()
            return
        if server.probed == "up":
            log.warning("Server %s is down: %s", server.title, failure)
        server.probed, server.probe_problem, server.loaded = "down", str(failure), {}
        server.silent = isinstance(failure, NoAnswer)

    def _store_listing(self, entries: dict[str, Entry]) -> None:
        models = {}
        self.server.derived = set(filter(is_derived, entries))
        for name, entry in entries.items():
            if is_derived(name):
                continue
            digest = str(entry.get("digest", ""))
            known = self.server.models.get(name)
            show = known.show if known and known.digest == digest else None
            models[name] = StoredModel(entry["name"], digest, entry, show)
        if models != self.server.models:
            self.server.models = models
            self._show_again_at.clear()
            self._changed(self.server, True)

    def _without_details(self) -> list[str]:
        now = time.monotonic()
        return [
            name
            for name, model in self.server.models.items()
            if model.show is None and self._show_again_at.get(name, now) <= now
        ]

    async def _show_models(self) -> None:
        """Reads each new model's /api/show, in its own task: a slow model does not make a server down."""
        server = self.server
        while pending := self._without_details():
            name = pending[0]
            model = server.models[name]
            try:
                show = await self.probe.show(model.name)
            except ProbeFailed:
                self._show_again_at[name] = time.monotonic() + _SHOW_BACKOFF
                continue
            if server.models.get(name) == model:
                server.models = server.models | {name: dataclasses.replace(model, show=show)}
                self._changed(server, True)


def _by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    return {model_key(name): entry for entry in entries if isinstance(name := entry.get("name"), str)}
