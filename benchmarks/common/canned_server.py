"""A server that costs next to nothing. It answers probes itself, and leaves the rest to its benchmark."""

import asyncio
import re
from collections.abc import Callable, Mapping
from typing import cast

import httptools

from benchmarks.common.canned import MISSING, MODEL, probe_replies
from benchmarks.common.replies import REPLIES, Replies

# Answers a request to run a model. It gets the route's replies, and whether a stream was asked for.
Answer = Callable[[asyncio.Transport, Replies, bool], None]
# Answers any request that is no probe. It gets the path and the body.
Handler = Callable[[asyncio.Transport, bytes, bytearray], None]

_PROMPT = re.compile(rb'"messages"|"prompt"')
_STREAM = re.compile(rb'"stream":\s*(true|false)')


class _Connection(asyncio.Protocol):
    def __init__(self, handle: Handler, probes: Mapping[bytes, bytes]) -> None:
        self._handle, self._probes = handle, probes
        self._parser = httptools.HttpRequestParser(self)
        self._path, self._body = b"", bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if reply := self._probes.get(self._path):
            self._transport.write(reply)
        else:
            self._handle(self._transport, self._path, self._body)
        self._path, self._body = b"", bytearray()


async def listen(port: int, handle: Handler, probes: Mapping[bytes, bytes]) -> asyncio.Server:
    """Listens on this loop, as both an Ollama and an OpenAI-style server."""
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _Connection(handle, probes), "127.0.0.1", port, backlog=2048)


def answering(answer: Answer) -> Handler:
    """A handler for the routes in `REPLIES`."""

    def handle(transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
        if (replies := REPLIES.get(path)) is None:
            transport.write(MISSING)
        elif not _PROMPT.search(body):  # a gateway's own call to load the model
            transport.write(replies.whole)
        else:
            asked = _STREAM.search(body)
            answer(transport, replies, asked[1] == b"true" if asked else path.startswith(b"/api/"))

    return handle


async def canned_server(port: int, answer: Answer, model: str = MODEL) -> asyncio.Server:
    return await listen(port, answering(answer), probe_replies([model]))
