"""A server that costs next to nothing. It answers probes itself, and leaves the rest to its benchmark."""

import asyncio
import re
from collections.abc import Callable
from typing import cast

import httptools

from benchmarks.common.canned import probe_reply
from benchmarks.common.replies import REPLIES, Replies

# Answers a request to run a model. It gets the route's replies, and whether a stream was asked for.
Answer = Callable[[asyncio.Transport, Replies, bool], None]

_PROMPT = re.compile(rb'"messages"|"prompt"')
_STREAM = re.compile(rb'"stream":\s*(true|false)')


class _Connection(asyncio.Protocol):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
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
        if (replies := REPLIES.get(self._path)) is None:
            self._transport.write(probe_reply(self._path))
        elif not _PROMPT.search(self._body):  # a gateway's own call to load the model
            self._transport.write(replies.whole)
        else:
            asked = _STREAM.search(self._body)
            stream = asked[1] == b"true" if asked else self._path.startswith(b"/api/")
            self._answer(self._transport, replies, stream)
        self._path, self._body = b"", bytearray()


async def canned_server(port: int, answer: Answer) -> asyncio.Server:
    """Listens on this loop, as both an Ollama and an OpenAI-style server."""
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _Connection(answer), "127.0.0.1", port, backlog=2048)
