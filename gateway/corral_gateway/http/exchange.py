"""One HTTP request and its reply, over plain ASGI."""

import asyncio
import gzip
import io
import itertools
import secrets
import zlib
from collections.abc import Iterable

import zstandard
from starlette.types import Message, Receive, Scope, Send

from corral_gateway import limits
from corral_gateway.access.keys import NOBODY
from corral_gateway.errors import ClientLeft, GatewayError
from corral_gateway.http.uvicorn_transport import STATE_KEY, ClientTransport

Header = tuple[bytes, bytes]

SCOPE_KEY = "corral.client"

_PROCESS = secrets.token_hex(4).encode()
_requests = itertools.count(1)


class HttpExchange:
    __slots__ = (
        "_outlet",
        "_send",
        "caller",
        "headers",
        "id",
        "path",
        "receive",
        "reply_headers",
        "scope",
        "started",
        "upstream_headers",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self._send = send
        self._outlet: ClientTransport | None = scope.get("state", {}).get(STATE_KEY)
        self.path: str = scope["path"]
        self.caller = NOBODY  # until the door knows better
        self.upstream_headers: dict[str, str] = {}  # the headers that a server may see
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        # Our own, since a client's id would put its text into logs.
        self.id = b"%s-%x" % (_PROCESS, next(_requests))
        self.reply_headers: list[Header] = [(b"x-request-id", self.id)]
        self.started = False

    async def read_body(self, limit: int) -> bytes:
        """Decompressed. The limit holds before and after that."""
        declared = self.headers.get(b"content-length")
        if declared is not None and int(declared) > limit:
            raise too_large(limit)
        is_here = self._outlet is not None and self._outlet.has_whole_request()  # so it needs no timer
        body = await (self._read(limit) if is_here else self._read_in_time(limit))
        encoding = self.headers.get(b"content-encoding", b"").lower()
        if encoding in (b"", b"identity"):
            return body
        return await asyncio.to_thread(_decompress, body, encoding, limit)

    async def _read_in_time(self, limit: int) -> bytes:
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                return await self._read(limit)
        except TimeoutError:
            raise GatewayError(
                400, f"the request body took over {limits.BODY_SECONDS:g} s to arrive"
            ) from None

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
        """Goes out with the first `write`."""
        self.started = True
        if self._outlet is not None and self.scope["method"] != "HEAD":  # for which no write follows
            self._outlet.hold_next = True
        all_headers = [(b"content-type", content_type), *self.reply_headers, *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the client is slow to read, which in turn slows the server."""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def write_now(self, data: bytes) -> bool:
        """False if it takes a `write`."""
        return self.started and self._outlet is not None and self._outlet.write_chunk(data)

    async def send(self, message: Message) -> None:
        """ASGI `send` for the routes that FastAPI answers."""
        if message["type"] == "http.response.start":
            self.started = True
            message["headers"] = [*message["headers"], *self.reply_headers]
        await self._send(message)


def too_large(limit: int) -> GatewayError:
    return GatewayError(413, f"the request body is larger than {limit / limits.MIB:g} MiB")


def _decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    reader: gzip.GzipFile | zstandard.ZstdDecompressionReader
    if encoding == b"gzip":
        reader = gzip.GzipFile(fileobj=io.BytesIO(body))
    elif encoding == b"zstd":
        reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
    else:
        raise GatewayError(415, "Content-Encoding must be gzip or zstd")
    try:
        content = reader.read(limit + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise GatewayError(400, f"the request body is not valid {encoding.decode()}") from None
    if len(content) > limit:
        raise too_large(limit)
    return content
