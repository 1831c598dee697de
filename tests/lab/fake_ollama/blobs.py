"""The files that a fake has been sent. It keeps their digests, and not their content."""

import asyncio
import hashlib
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Blobs:
    stored: set[str] = field(default_factory=set)
    uploads: int = 0
    open: int = 0
    received: int = 0  # bytes, of all uploads
    paused: bool = False  # reads no more of an upload meanwhile
    full: bool = False  # fails an upload after its first piece

    async def answer(self, request: web.Request) -> web.Response:
        digest = request.path.rpartition("/")[2]
        if digest in self.stored:
            return web.Response()
        if request.method == "HEAD":
            return web.Response(status=404)
        self.uploads += 1
        self.open += 1
        try:
            return await self._store(request, digest)
        finally:
            self.open -= 1

    async def _store(self, request: web.Request, expected: str) -> web.Response:
        content = hashlib.sha256()
        async for piece in request.content.iter_any():
            content.update(piece)
            self.received += len(piece)
            if self.full:
                return web.json_response({"error": "no space left on device"}, status=500)
            while self.paused:
                await asyncio.sleep(0.01)
        self.stored.add(digest := f"sha256:{content.hexdigest()}")
        if digest != expected:
            error = f'digest mismatch, expected "{expected}", got "{digest}"'
            return web.json_response({"error": error}, status=400)
        return web.Response(status=201)
