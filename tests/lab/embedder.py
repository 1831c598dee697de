"""A simulated embedding server, for a FakeOllama's `intercept`. Its vectors show which text they are for."""

import asyncio
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from tests.lab.fake_ollama.prompts import inputs_of
from tests.lab.fake_ollama.script import passed


def vector_of(text: str) -> list[float]:
    """Numbers that float32 holds exactly."""
    checksum = zlib.crc32(text.encode())
    return [float(checksum >> 16), float(checksum & 0xFFFF), 0.5]


def tokens_in(texts: list[str]) -> int:
    return sum(len(text.split()) + 2 for text in texts)


@dataclass
class Embedder:
    """It has one slot, and takes a time that is linear in the tokens."""

    seconds_per_token: float = 0.0
    seconds_per_call: float = 0.0
    gate: threading.Event | None = None  # no call ends until this is set
    # Sees a call's texts, and may answer in the embedder's place.
    fault: Callable[[list[str]], web.Response | None] = lambda texts: None
    calls: list[list[str]] = field(default_factory=list)  # the texts of each, but for the gateway's checks
    open: int = 0
    _slot: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def __call__(self, request: web.Request) -> web.Response | None:
        if "embed" not in request.path:
            return None
        body = await request.json()
        if (texts := inputs_of(body)) not in ([], ["Hi"]):
            self.calls.append(texts)
        if (response := self.fault(texts)) is not None:
            return response
        self.open += 1
        try:
            async with self._slot:
                await asyncio.sleep(self.seconds_per_call + tokens_in(texts) * self.seconds_per_token)
                await passed(self.gate)
        finally:
            self.open -= 1
        vectors, tokens = [vector_of(text)[: body.get("dimensions")] for text in texts], tokens_in(texts)
        if request.path == "/api/embed":
            reply = {"embeddings": vectors, "prompt_eval_count": tokens}
        else:
            data = [{"object": "embedding", "embedding": v, "index": at} for at, v in enumerate(vectors)]
            reply = {
                "object": "list",
                "data": data,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        return web.json_response({"model": body["model"], **reply})
