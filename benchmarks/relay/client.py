"""A client that costs next to nothing, and accepts only complete replies with status 200."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from itertools import count
from typing import cast

import httptools

from benchmarks.common.canned import compact
from benchmarks.common.replies import LAST_WORDS, MARK
from benchmarks.relay.flows import COMMON, Flow

KEY = "sk-benchmark-0123456789abcdef0123456789"
USER_HEADER = "X-User"
BODY_BYTES = 1000
_PEOPLE = 50

_numbers = count()


@cache
def _template(flow: Flow, stream: bool, person: int) -> bytes:
    """A request with a gap for the number that makes its prompt differ from the first word on."""
    body = b'{"model":"%s","stream":%s,%s}' % (flow.model.encode(), compact(stream), flow.prompt)
    start, end = body.split(b"@")
    filler = (b" tell me more" * BODY_BYTES)[: BODY_BYTES - len(start) - 10 - len(end)]
    head = (
        f"POST {flow.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {KEY}\r\n{USER_HEADER}: p{person}\r\nContent-Length: {BODY_BYTES}\r\n\r\n"
    )
    return head.encode() + start + b"%-10d" + filler + end


class Connection(asyncio.Protocol):
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        person = next(_numbers) % _PEOPLE
        self._requests = {stream: _template(flow, stream, person) for stream in (False, True)}
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[None] = self._loop.create_future()
        self.reply.set_result(None)
        self.tokens = 0

    def send(self, stream: bool = False) -> asyncio.Future[None]:
        self.reply, self.tokens, self._tail = self._loop.create_future(), 0, b""
        self._last_words, self._has_ended = LAST_WORDS[self._flow.path] if stream else b"}", False
        self.transport.write(self._requests[stream] % next(_numbers))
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
        self._has_ended |= self._last_words in self._tail

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if status == 200 and self.tokens and self._has_ended:
            self.reply.set_result(None)
        else:
            self.reply.set_exception(RuntimeError(f"not a complete reply: {status} {self._tail!r}"))


@asynccontextmanager
async def connections(port: int, number: int, flow: Flow = COMMON) -> AsyncIterator[list[Connection]]:
    loop = asyncio.get_running_loop()
    opened = [
        (await loop.create_connection(lambda: Connection(flow), "127.0.0.1", port))[1] for _ in range(number)
    ]
    try:
        yield opened
    finally:
        for connection in opened:
            connection.reply.cancel()
            connection.transport.abort()
