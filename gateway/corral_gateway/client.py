"""One HTTP request and its reply, over plain ASGI."""

import asyncio
import itertools
import secrets
from collections.abc import Iterable

from starlette.types import Message, Receive, Scope, Send

from corral_gateway import limits
from corral_gateway.errors import ClientLeft, Refusal

Header = tuple[bytes, bytes]

_PROCESS = secrets.token_hex(4).encode()
_requests = itertools.count(1)


class Client:
    __slots__ = ("_send", "headers", "id", "path", "receive", "reply_headers", "scope", "started")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self._send = send
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        # Our own, since a client's id would put its text into logs.
        self.id = b"%s-%x" % (_PROCESS, next(_requests))
        self.reply_headers: list[Header] = [(b"x-request-id", self.id)]
        self.started = False

    async def read_body(self, limit: int) -> bytes:
        declared = self.headers.get(b"content-length")
        if declared is not None and int(declared) > limit:
            raise too_large(limit)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                return await self._read(limit)
        except TimeoutError:
            raise Refusal(400, f"the request body took over {limits.BODY_SECONDS:g} s to arrive") from None

    async def _read(self, limit: int) -> bytes:
        body = bytearray()
        while True:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            body += message.get("body", b"")
            if len(body) > limit:
                raise too_large(limit)
            if not message.get("more_body"):
                return bytes(body)

    async def reply(
        self, status: int, content_type: bytes, body: bytes, headers: Iterable[Header] = ()
    ) -> None:
        await self.start(status, content_type, [(b"content-length", b"%d" % len(body)), *headers])
        await self._send({"type": "http.response.body", "body": body})

    async def start(self, status: int, content_type: bytes, headers: Iterable[Header] = ()) -> None:
        self.started = True
        all_headers = [(b"content-type", content_type), *self.reply_headers, *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the client is slow to read, which in turn slows the server."""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send(self, message: Message) -> None:
        """ASGI `send` for the routes that FastAPI answers."""
        if message["type"] == "http.response.start":
            self.started = True
            message["headers"] = [*message["headers"], *self.reply_headers]
        await self._send(message)


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request body is larger than {limit / limits.MIB:g} MiB")
