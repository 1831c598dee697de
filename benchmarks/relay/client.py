"""A client that costs next to nothing, and accepts only complete replies with status 200."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import cast

import httptools

from benchmarks.common.canned import MODEL
from benchmarks.relay.upstream import MARK

KEY = "sk-benchmark-0123456789abcdef0123456789"
BODY_BYTES = 1000

_numbers = count()


def _template(stream: bytes) -> bytes:
    """A request with a gap for the number that makes its prompt differ from the first word on."""
    start = b'{"model":"%s","stream":%s,"messages":[{"role":"user","content":"' % (MODEL.encode(), stream)
    end = b'"}]}'
    filler = (b" tell me more" * BODY_BYTES)[: BODY_BYTES - len(start) - 10 - len(end)]
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {KEY}\r\nContent-Length: {BODY_BYTES}\r\n\r\n"
    )
    return head.encode() + start + b"%-10d" + filler + end


_REQUESTS = {False: _template(b"false"), True: _template(b"true")}


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[None] = self._loop.create_future()
        self.reply.set_result(None)
        self.tokens = 0

    def send(self, stream: bool = False) -> asyncio.Future[None]:
        self.reply, self.tokens, self._stream, self._tail = self._loop.create_future(), 0, stream, b""
        self.transport.write(_REQUESTS[stream] % next(_numbers))
        return self.reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_exception(ConnectionError(f"the connection closed inside a reply: {error}"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.tokens += body.count(MARK)
        self._tail = self._tail[-200:] + body

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        ending = b"data: [DONE]" if self._stream else b"}"
        if status == 200 and self.tokens and self._tail.rstrip().endswith(ending):
            self.reply.set_result(None)
        else:
            self.reply.set_exception(RuntimeError(f"not a complete reply: {status} {self._tail!r}"))


@asynccontextmanager
async def connections(port: int, number: int) -> AsyncIterator[list[Connection]]:
    loop = asyncio.get_running_loop()
    opened = [(await loop.create_connection(Connection, "127.0.0.1", port))[1] for _ in range(number)]
    try:
        yield opened
    finally:
        for connection in opened:
            connection.reply.cancel()
            connection.transport.abort()
