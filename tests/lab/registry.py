"""A registry, by default on loopback, from which a real Ollama can pull the models of a store."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from aiohttp import web

from tests.lab.processes import free_port


class Registry:
    """Pull `registry.name("smol")` with `insecure`, as it speaks plain HTTP."""

    def __init__(self, store: Path, host: str = "127.0.0.1") -> None:
        self._host = host
        self._store = store
        self.port = free_port()
        self.pulls: list[str] = []  # the model of each manifest that was asked for
        self._open = asyncio.Event()
        self._open.set()

    def name(self, model: str) -> str:
        return f"{self._host}:{self.port}/library/{model}"

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No pull gets its manifest before the block ends."""
        self._loop.call_soon_threadsafe(self._open.clear)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._open.set)

    def __enter__(self) -> Self:
        app = web.Application()
        app.router.add_get(r"/v2/library/{model:\w[\w.-]*}/manifests/{tag:\w[\w.-]*}", self._manifest)
        app.router.add_get(r"/v2/library/{model}/blobs/sha256:{hex:[0-9a-f]+}", self._blob)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, self._host, self.port).start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _manifest(self, request: web.Request) -> web.StreamResponse:
        self.pulls.append(request.match_info["model"])
        await self._open.wait()
        library = self._store / "manifests/registry.ollama.ai/library"
        return web.FileResponse(library / request.match_info["model"] / request.match_info["tag"])

    async def _blob(self, request: web.Request) -> web.StreamResponse:
        # Ollama expects to be sent to a download host, and reads Location even from a 200.
        blob = self._store / "blobs" / f"sha256-{request.match_info['hex']}"
        return web.FileResponse(blob, headers={"Location": str(request.url)})
