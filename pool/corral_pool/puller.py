"""Keeps the declared models on every server, for the operator and for `corral serve -f`. Only pulls."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress

from corral_pool import pulls
from corral_pool.details import digest_of
from corral_pool.model_notes import ModelNotes, ServerState
from corral_pool.names import model_key
from corral_pool.note_keeper import NoteKeeper
from corral_pool.probe import ClientTransport, Probe, ProbeFailed, ProbeRefused, server_client
from corral_pool.pulls import Pull, PullTracker
from corral_pool.snapshot import DeclaredModel, Endpoint, Server, Snapshot
from corral_pool.store import Store, StoreFailed

PULLS_AT_ONCE = 4  # in the pool; a server has one at a time
POLL_SECONDS = 5.0
STARTING_POLL_SECONDS = 0.25
STARTING_AT_ONCE = 16  # in the pool, so that an outage of many servers costs little

logger = logging.getLogger(__name__)


def silent_poll_seconds(silent_for: float) -> float:
    """The pause before a server that does not answer is asked again. For a minute it may be starting."""
    return min(STARTING_POLL_SECONDS * max(silent_for / 60, 1) ** 2, POLL_SECONDS)


class ModelPuller:
    """Runs a puller for each server.

    `on_change` is called when `pulls` may give another answer, and `on_notes` when `added_to` may.
    """

    def __init__(
        self, on_change: Callable[[], None] = lambda: None, on_notes: Callable[[], None] = lambda: None
    ) -> None:
        self._on_change = on_change
        self._keeper = NoteKeeper(self._states, on_notes)
        self._keeping: asyncio.Task[None] | None = None
        self._endpoints: list[Endpoint] = []
        self._starting = asyncio.Semaphore(STARTING_AT_ONCE)
        self._semaphore = asyncio.Semaphore(PULLS_AT_ONCE)
        self._servers: dict[tuple[str, str], _ServerPuller] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def resume(self, read_stored: Callable[[], Snapshot | None]) -> None:
        """Takes over the notes in an earlier puller's snapshot. It does nothing after the first `follow`."""
        if self._keeping is None:
            self._keeper.notes = ModelNotes(read_stored())

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with the details and problems of its declared models."""
        return self._keeper.notes.added_to(snapshot)

    def follow(self, snapshot: Snapshot) -> None:
        self._endpoints = [endpoint for endpoint in snapshot.endpoints if endpoint.models]
        self._keeping = self._keeping or asyncio.create_task(self._keeper.run())
        self._keeper.wake()
        old, self._servers = self._servers, {}
        for endpoint in self._endpoints:
            for server in endpoint.servers:
                if server.terminating:
                    continue
                key = endpoint.name, server.name
                if key in old and old[key].reconfigure(endpoint, server):
                    self._servers[key] = old.pop(key)
                else:
                    puller = self._servers[key] = _ServerPuller(
                        endpoint, server, self._semaphore, self._starting, self._on_change, self._keeper.wake
                    )
                    self._tasks.add(puller.task)
                    puller.task.add_done_callback(self._tasks.discard)
        for puller in old.values():
            puller.task.cancel()

    def pulls(self, endpoint: str, server: str) -> list[Pull] | None:
        """The state of each declared model that the server lacks. None before its first listing."""
        puller = self._servers.get((endpoint, server))
        return puller.pulls() if puller else []

    async def aclose(self) -> None:
        tasks = [*self._tasks, *filter(None, [self._keeping])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _states(self) -> list[tuple[Endpoint, list[ServerState]]]:
        return [
            (
                endpoint,
                [
                    self._servers[endpoint.name, each.name].state()
                    for each in endpoint.servers
                    if not each.terminating
                ],
            )
            for endpoint in self._endpoints
        ]


class _ServerPuller:
    """The task that lists one server's models and pulls the missing ones."""

    def __init__(
        self,
        endpoint: Endpoint,
        server: Server,
        semaphore: asyncio.Semaphore,
        starting: asyncio.Semaphore,
        on_change: Callable[[], None],
        on_state: Callable[[], None],
    ) -> None:
        self._endpoint, self._server = endpoint, server
        self._title = f"{endpoint.name}/{server.name}"
        self._semaphore = semaphore
        self._starting = starting
        self._on_change, self._on_state = on_change, on_state
        self._present: dict[str, frozenset[str]] | None = None  # each model's digests
        self._silent_since: float | None = None
        self._notified_state: ServerState | None = None
        self._trackers: dict[tuple[str, bool], PullTracker] = {}
        self._current: DeclaredModel | None = None
        self._notified: list[Pull] | None = None
        self._wake = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def reconfigure(self, endpoint: Endpoint, server: Server) -> bool:
        """Takes a new config. Returns False if that needs another connection, or ends the current pull."""
        old = self._endpoint
        if (server.url, endpoint.auth_header(), endpoint.ca) != (self._server.url, old.auth_header(), old.ca):
            return False
        if self._current and (endpoint.drain or _source(self._current) not in map(_source, endpoint.models)):
            return False
        if (endpoint.models, endpoint.drain, server.ready) != (old.models, old.drain, self._server.ready):
            self._wake.set()
        self._endpoint, self._server = endpoint, server
        return True

    def pulls(self) -> list[Pull] | None:
        return (
            None if self._present is None else [self._tracker_of(model).status for model in self._missing()]
        )

    def state(self) -> ServerState:
        trackers = {model_key(model.name): self._tracker_of(model) for model in self._missing()}
        return ServerState(
            self._server.name,
            self._present,
            answers=self._silent_since is None,
            problems={name: tracker.problem for name, tracker in trackers.items() if tracker.problem},
            downloading=frozenset(name for name, tracker in trackers.items() if tracker.status.percent),
        )

    def _missing(self) -> list[DeclaredModel]:
        return [
            model for model in self._endpoint.models if model_key(model.name) not in (self._present or ())
        ]

    def _tracker_of(self, model: DeclaredModel) -> PullTracker:
        return self._trackers.setdefault(_source(model), PullTracker(model.name))

    def _notify(self) -> None:
        if (now := self.pulls()) != self._notified:
            self._notified = now
            self._on_change()
        if (state := self.state()) != self._notified_state:
            self._notified_state = state
            self._on_state()

    async def _run(self) -> None:
        async with server_client(self._endpoint, self._server) as http:
            while True:
                self._wake.clear()
                pause = POLL_SECONDS
                try:
                    if await self._pull_next(Probe(ClientTransport(http)), Store(http)):
                        continue
                except ProbeFailed as failure:  # the gateways report a server that is down
                    now = asyncio.get_running_loop().time()
                    self._present, self._silent_since = self._present or {}, self._silent_since or now
                    if not isinstance(failure, ProbeRefused):
                        pause = silent_poll_seconds(now - self._silent_since)
                except Exception:
                    logger.exception("Keeping the models of %s failed unexpectedly", self._title)
                finally:
                    self._current = None
                    self._notify()
                if pause < POLL_SECONDS and not self._starting.locked():
                    async with self._starting:
                        await self._sleep(pause)
                else:
                    await self._sleep(POLL_SECONDS)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _pull_next(self, probe: Probe, store: Store) -> bool:
        """Pulls the next model that is missing and due, and returns whether there was one."""
        clock = asyncio.get_running_loop().time
        await self._list_models(probe)
        # Those never tried come first, so that one that keeps stalling cannot hold up the rest.
        model = min(self._missing(), key=lambda each: self._tracker_of(each).due, default=None)
        if model is None or self._endpoint.drain or self._tracker_of(model).due > clock():
            return False
        self._current, tracker = model, self._tracker_of(model)
        async with self._semaphore:
            await self._list_models(probe)  # the wait may have been long
            if model_key(model.name) in (self._present or ()):
                return True
            try:
                await self._pull(store, model, tracker)
                with suppress(ProbeFailed):
                    if model_key(model.name) not in await self._list_models(probe):
                        raise StoreFailed(502, "it was pulled, but the server lists it under another name")
            except StoreFailed as failure:
                before = tracker.status
                tracker.failed(pulls.explained(str(failure)), clock())
                if tracker.status != before:
                    logger.warning(
                        "Cannot pull %s to %s: %s", model.name, self._title, tracker.status.message
                    )
                # This raises if the pull failed because the server stopped, which says nothing of the model.
                await self._list_models(probe)
                tracker.problem = tracker.status.message
            else:
                logger.info("Pulled %s to %s", model.name, self._title)
        return True

    async def _list_models(self, probe: Probe) -> Mapping[str, frozenset[str]]:
        present: dict[str, set[str]] = {}
        for entry in await probe.models():
            present.setdefault(model_key(str(entry.get("name"))), set()).add(digest_of(entry))
        self._present = {name: frozenset(digests) for name, digests in present.items()}
        self._silent_since = None
        self._trackers = {_source(model): self._tracker_of(model) for model in self._missing()}
        self._notify()
        return self._present

    async def _pull(self, store: Store, model: DeclaredModel, tracker: PullTracker) -> None:
        clock = asyncio.get_running_loop().time
        tracker.begin()
        self._notify()
        try:
            async with (
                asyncio.timeout(pulls.STALL_SECONDS) as deadline,
                aclosing(store.pull(model.name, insecure=model.insecure)) as steps,
            ):
                async for progress in steps:
                    if timeout := tracker.on_progress(progress, clock()):
                        deadline.reschedule(clock() + timeout)
                        self._notify()
        except TimeoutError:
            raise StoreFailed(504, "the download stalled") from None


def _source(model: DeclaredModel) -> tuple[str, bool]:
    return model.name, model.insecure
