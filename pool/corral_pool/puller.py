"""Keeps the declared models on every server, for the operator and for `corral serve -f`. Only pulls."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress

from corral_pool import pulls
from corral_pool.names import model_key
from corral_pool.probe import Probe, ProbeFailed, server_client
from corral_pool.pulls import Attempts, Pull
from corral_pool.snapshot import DeclaredModel, Endpoint, Server, Snapshot
from corral_pool.store import Store, StoreFailed

PULLS_AT_ONCE = 4  # in the pool; a server has one at a time
LOOK_SECONDS = 5.0

_NO_SUCH_MODEL = "pull model manifest: file does not exist"  # Ollama's words for a registry's 404
_PLAIN_HTTP = "server gave HTTP response to HTTPS client"

logger = logging.getLogger(__name__)


class ModelPuller:
    """`on_change` is called when `pulls` may give another answer."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._turns = asyncio.Semaphore(PULLS_AT_ONCE)
        self._servers: dict[tuple[str, str], _Kept] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, snapshot: Snapshot) -> None:
        old, self._servers = self._servers, {}
        for endpoint in snapshot.endpoints:
            for server in endpoint.servers:
                if not endpoint.models or server.terminating:
                    continue
                place = endpoint.name, server.name
                if place in old and old[place].take(endpoint, server):
                    self._servers[place] = old.pop(place)
                else:
                    kept = self._servers[place] = _Kept(endpoint, server, self._turns, self._on_change)
                    self._tasks.add(kept.task)
                    kept.task.add_done_callback(self._tasks.discard)
        for kept in old.values():
            kept.task.cancel()

    def pulls(self, endpoint: str, server: str) -> list[Pull] | None:
        """One for each declared model that the server is not known to have. None before the first look."""
        kept = self._servers.get((endpoint, server))
        return kept.pulls() if kept else []

    async def aclose(self) -> None:
        self.follow(Snapshot())
        await asyncio.gather(*self._tasks, return_exceptions=True)


class _Kept:
    """One server, and the task that looks at it and pulls."""

    def __init__(
        self, endpoint: Endpoint, server: Server, turns: asyncio.Semaphore, on_change: Callable[[], None]
    ) -> None:
        self._endpoint, self._server = endpoint, server
        self._title = f"{endpoint.name}/{server.name}"
        self._turns = turns
        self._on_change = on_change
        self._held: set[str] | None = None
        self._attempts: dict[tuple[str, bool], Attempts] = {}
        self._current: DeclaredModel | None = None
        self._told: list[Pull] | None = None
        self._wake = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def take(self, endpoint: Endpoint, server: Server) -> bool:
        """Goes on with a new config. False if that needs another connection, or ends the current pull."""
        old = self._endpoint
        if (server.url, endpoint.token, endpoint.ca) != (self._server.url, old.token, old.ca):
            return False
        if self._current and (endpoint.drain or _source(self._current) not in map(_source, endpoint.models)):
            return False
        if (endpoint.models, endpoint.drain, server.ready) != (old.models, old.drain, self._server.ready):
            self._wake.set()
        self._endpoint, self._server = endpoint, server
        return True

    def pulls(self) -> list[Pull] | None:
        return None if self._held is None else [self._attempts_at(model).shown for model in self._missing()]

    def _missing(self) -> list[DeclaredModel]:
        return [model for model in self._endpoint.models if model_key(model.name) not in (self._held or ())]

    def _attempts_at(self, model: DeclaredModel) -> Attempts:
        return self._attempts.setdefault(_source(model), Attempts(model.name))

    def _tell(self) -> None:
        if (now := self.pulls()) != self._told:
            self._told = now
            self._on_change()

    async def _run(self) -> None:
        async with server_client(self._endpoint, self._server) as http:
            while True:
                self._wake.clear()
                try:
                    if await self._round(Probe(http), Store(http)):
                        continue
                except ProbeFailed:  # the gateways report a server that is down
                    self._held = self._held or set()
                except Exception:
                    logger.exception("Keeping the models of %s failed unexpectedly", self._title)
                finally:
                    self._current = None
                    self._tell()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._wake.wait()

    async def _round(self, probe: Probe, store: Store) -> bool:
        """True if there was a model to pull."""
        clock = asyncio.get_running_loop().time
        await self._look(probe)
        # Those never tried come first, so that one that keeps stalling cannot hold up the rest.
        model = min(self._missing(), key=lambda each: self._attempts_at(each).due, default=None)
        if model is None or self._endpoint.drain or self._attempts_at(model).due > clock():
            return False
        self._current, attempts = model, self._attempts_at(model)
        async with self._turns:
            await self._look(probe)  # the wait may have been long
            if model_key(model.name) in (self._held or ()):
                return True
            try:
                await self._pull(store, model, attempts)
                with suppress(ProbeFailed):
                    if model_key(model.name) not in await self._look(probe):
                        raise StoreFailed(502, "it was pulled, but the server lists it under another name")
            except StoreFailed as failure:
                before = attempts.shown
                attempts.failed(_explained(failure), clock())
                if attempts.shown != before:
                    logger.warning(
                        "Cannot pull %s to %s: %s", model.name, self._title, attempts.shown.message
                    )
            else:
                logger.info("Pulled %s to %s", model.name, self._title)
        return True

    async def _look(self, probe: Probe) -> set[str]:
        self._held = {model_key(str(entry.get("name"))) for entry in await probe.models()}
        self._attempts = {_source(model): self._attempts_at(model) for model in self._missing()}
        self._tell()
        return self._held

    async def _pull(self, store: Store, model: DeclaredModel, attempts: Attempts) -> None:
        clock = asyncio.get_running_loop().time
        attempts.begin()
        self._tell()
        try:
            async with (
                asyncio.timeout(pulls.STALL_SECONDS) as deadline,
                aclosing(store.pull(model.name, insecure=model.insecure)) as steps,
            ):
                async for progress in steps:
                    if patience := attempts.heard(progress, clock()):
                        deadline.reschedule(clock() + patience)
                        self._tell()
        except TimeoutError:
            raise StoreFailed(504, "the download stalled") from None


def _source(model: DeclaredModel) -> tuple[str, bool]:
    return model.name, model.insecure


def _explained(failure: StoreFailed) -> str:
    if str(failure) == _NO_SUCH_MODEL:
        return "the registry has no such model or tag; check the spelling"
    if _PLAIN_HTTP in str(failure):
        return "the registry speaks plain HTTP; set insecure: true on the model to allow that"
    return str(failure)
