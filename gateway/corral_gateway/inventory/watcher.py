"""Probes one server in the background, for as long as it is in the pool."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from corral_gateway.inventory import entries
from corral_gateway.inventory.derived import Leftovers, is_derived
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.limits import DETAILS_SECONDS
from corral_pool.probe import TIMEOUT, NoAnswer, Probe, ProbeFailed, ProbeRefused, Untrusted

log = logging.getLogger(__name__)

INTERVAL = 2.0
# What is on disk changes rarely, and asking makes the server read every manifest.
LISTING_INTERVAL = 6.0
_SHORTEST_PAUSE = 0.1
_SHOW_WAIT = 1.0
_SHOW_BACKOFF = 30.0


class Watcher:
    """The probe loop of one server. It calls `changed(server, models_changed)` after every probe."""

    def __init__(self, server: LiveServer, probe: Probe, changed: Callable[[LiveServer, bool], None]) -> None:
        self.server = server
        self.probe = probe
        self._changed = changed
        self._wake = asyncio.Event()
        self._next_round: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.first_round = self._next_round
        self._list_at = 0.0
        self._missed_one = False
        self._retired = False
        self._asking: asyncio.Task[ProbeFailed | None] | None = None  # for the loaded models
        self._leftovers = Leftovers(server)
        self._deleting: asyncio.Task[None] | None = None
        self._showing: asyncio.Task[None] | None = None
        self._show_again_at: dict[str, float] = {}
        # By model, until its details have come. One that is done was waited for in vain.
        self._awaited: dict[str, asyncio.Future[None]] = {}
        self.task = asyncio.create_task(self._run())

    def probe_now(self, *, listing: bool = True) -> asyncio.Future[None]:
        """Asks for a probe. The future ends with a probe that began after this call.

        That probe leaves `loaded` as it was if the server is too slow to say, as it can be while it loads.
        """
        if listing:
            self._list_at = 0.0
        self._wake.set()
        return asyncio.shield(self._next_round)

    async def list_now(self) -> None:
        """Reads the stored models at once, beside the rounds. A failure is left for those to judge."""
        with contextlib.suppress(ProbeFailed):
            await self._list_models()

    def details_of(self, name: str) -> asyncio.Future[None]:
        """For a model that lacks details: has them read next. The future ends with that, or gives up.

        All callers share it, so a server that does not answer holds requests up only once.
        """
        if (read := self._awaited.get(name)) is None:
            loop = asyncio.get_running_loop()
            read = self._awaited[name] = loop.create_future()
            loop.call_later(DETAILS_SECONDS, _end, read)
        if name in self._show_again_at:
            _end(read)
        return read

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
                await self._pause()
        finally:
            self._next_round.set_result(None)
            for task in filter(None, (self._asking, self._deleting, self._showing)):
                task.cancel()
            await self.probe.aclose()

    async def _pause(self) -> None:
        """Waits until the next round is due or asked for."""
        loop = asyncio.get_running_loop()
        earliest, due = loop.time() + _SHORTEST_PAUSE, loop.call_later(INTERVAL, self._wake.set)
        try:
            await self._wake.wait()
        finally:
            due.cancel()
        if (left := earliest - loop.time()) > 0:
            await asyncio.sleep(left)

    async def _probe_once(self) -> None:
        server, earlier = self.server, self._showing
        try:
            overdue = await self._query()
        except ProbeFailed as failure:
            self._record_failure(failure)
            self._changed(server, False)
            return
        if server.probed == "down":
            log.info("Server %s is up", server.title)
        server.probed, server.probe_problem, server.silent = "up", "", False
        server.has_answered, self._missed_one = True, overdue
        if overdue:
            self._wake.set()  # the next round tells a loading server from a frozen one
        self._changed(server, False)
        self._start_showing()  # for those whose pause has ended
        if self._showing and self._showing is not earlier:
            await asyncio.wait([self._showing], timeout=_SHOW_WAIT)

    async def _query(self) -> bool:
        """Asks what is due. Returns whether the call for the loaded models, made last, is overdue."""
        server = self.server
        was_unlisted = server.unlisted
        try:
            if time.monotonic() >= self._list_at or server.probed != "up" or was_unlisted:
                self._list_at = time.monotonic() + LISTING_INTERVAL
                server.version = await self.probe.version()
                await self._list_models()
                server.unlisted, server.api_root = False, self.probe.api_root
            elif self._missed_one or _is_running(self._asking):
                await self.probe.ping()
            return await self._ask_what_is_loaded()
        except ProbeRefused:
            if not server.endpoint.forward_client:
                raise
            server.unlisted = not server.models
            return False
        finally:
            if server.unlisted != was_unlisted:
                self._changed(server, True)

    async def _ask_what_is_loaded(self) -> bool:
        """Returns whether the call is overdue. It then stays open, and later rounds go on without it."""
        if _is_running(self._asking):
            return False
        self._asking = asking = asyncio.create_task(self._read_loaded())
        await asyncio.wait([asking], timeout=TIMEOUT)
        if not asking.done() or isinstance(failure := asking.result(), NoAnswer):
            return True
        if failure:
            raise failure
        return False

    async def _read_loaded(self) -> ProbeFailed | None:
        """Returns a failure, where raising it could find nobody waiting."""
        server, asked_at = self.server, time.monotonic()
        try:
            running = entries.by_name(await self.probe.loaded())
        except ProbeFailed as failure:
            return failure
        server.loaded, server.loaded_at = entries.loaded_models(running, server.models), asked_at
        if not _is_running(self._deleting) and (unused := self._leftovers.due(running, asked_at)):
            self._deleting = asyncio.create_task(self._leftovers.delete(unused, asked_at))
        return None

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
        server.misconfigured = isinstance(failure, ProbeRefused | Untrusted)
        if self._asking:
            self._asking.cancel()

    async def _list_models(self) -> None:
        listed = entries.by_name(await self.probe.models())
        engines = await self.probe.engines()
        self._leftovers.stored = set(filter(is_derived, listed))
        models = entries.stored_models(listed, self.server.models)
        for name, model in models.items():
            if (engine := engines.get(model.name)) != model.engine:
                models[name] = dataclasses.replace(model, engine=engine)
        if models != self.server.models:
            self.server.models = models
            self._show_again_at.clear()
            self._awaited = {name: read for name, read in self._awaited.items() if not read.done()}
            self._changed(self.server, True)
        self._start_showing()  # at once: requests may wait for that, and /api/ps can block

    def _without_details(self) -> list[str]:
        now = time.monotonic()
        return [
            name
            for name, model in self.server.models.items()
            if model.lacks_details and self._show_again_at.get(name, now) <= now
        ]

    def _start_showing(self) -> None:
        if not _is_running(self._showing) and self._without_details():
            self._showing = asyncio.create_task(self._show_models())

    async def _show_models(self) -> None:
        """Reads each new model's /api/show, in its own task: a slow model does not make a server down."""
        server = self.server
        while pending := self._without_details():
            name = next((name for name in pending if name in self._awaited), pending[0])
            model = server.models[name]
            try:
                show = await self.probe.show(model.name)
            except ProbeFailed:
                self._show_again_at[name] = time.monotonic() + _SHOW_BACKOFF
                _end(self._awaited.get(name))
                continue
            if server.models.get(name) == model:
                model = dataclasses.replace(model, show=show, show_is_old=False)
                server.models = server.models | {name: model}
                self._show_again_at.pop(name, None)
                self._changed(server, True)
                _end(self._awaited.pop(name, None))


def _end(read: asyncio.Future[None] | None) -> None:
    if read is not None and not read.done():
        read.set_result(None)


def _is_running(task: asyncio.Task[Any] | None) -> bool:
    return task is not None and not task.done()
