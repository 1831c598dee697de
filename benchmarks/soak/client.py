"""A lean HTTP client that can hang up in either way, and the bytes that it sends."""

import asyncio
import socket
import struct
from typing import cast

import httptools

from benchmarks.common.bodies import Prompt, body_of
from benchmarks.common.canned import compact
from benchmarks.common.manifests import secret_of
from benchmarks.common.replies import MARK
from benchmarks.soak.workload import LARGEST, Request

_TEXT = b" tell me more" * (LARGEST // 13 + 1)
_BASE64 = b"iVBORw0KGgoA" * (LARGEST // 12 + 1)
_GAP = "@"


def encode(request: Request, route: str, key: str) -> bytes:
    """The request in HTTP. Its number makes its prompt differ from the first word on."""
    prompt, image = (f"{request.number}", _GAP) if request.image else (f"{request.number}{_GAP}", "")
    fields = {"model": route, "stream": request.stream, **body_of(request.path, Prompt("", prompt, image))}
    start, end = compact(fields).split(_GAP.encode())
    room = request.size - len(start) - len(end)
    bulk = _BASE64[: room - room % 4] if request.image else _TEXT[:room]
    head = (
        f"POST {request.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {secret_of(key)}\r\nContent-Length: {request.size}\r\n\r\n"
    )
    return b"".join((head.encode(), start, bulk, end, b" " * (room - len(bulk))))


class Connection(asyncio.Protocol):
    """One request at a time. The attributes describe the latest reply, as far as it has come."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._changed = asyncio.Event()
        self.status, self.body, self.complete = 0, b"", False
        self.lost, self.reusable = False, True

    def send(self, data: bytes) -> None:
        self.status, self.body, self.complete = 0, b"", False
        self._transport.write(data)

    async def read(self, *, whole: bool) -> None:
        """Waits for the reply's end, or only for its first token. A lost connection also ends the wait."""
        while not (self.complete or self.lost or (not whole and MARK in self.body)):
            self._changed.clear()
            await self._changed.wait()

    def hang_up(self, *, reset: bool) -> None:
        if self._transport.is_closing():
            return
        if reset:
            at_once = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            self._transport.abort()
        else:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.lost, self.reusable = True, False
        self._changed.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)
        self._changed.set()

    def on_headers_complete(self) -> None:
        self.status, self.reusable = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


async def connect(port: int) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]
