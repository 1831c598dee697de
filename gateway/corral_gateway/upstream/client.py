"""Posting to a server, and reading its reply. Every network error leaves here as an UpstreamError."""

import asyncio
import contextlib
import functools
import io
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec

from corral_gateway import limits
from corral_gateway.errors import (
    ConnectionLost,
    GatewayError,
    Unreachable,
    Unsupported,
    UpstreamError,
    UpstreamTimeout,
)
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.upstream.connection import Connection, Origin
from corral_gateway.wire.dialect import error_text
from corral_pool.names import model_key
from corral_pool.probe import describe_failure, tls_context
from corral_pool.store import SILENCE_SECONDS

# Ollama and llama.cpp report these mistakes of the client with status 500 or 501.
_CLIENT_MISTAKE = re.compile(
    r"invalid format:|invalid JSON schema in format|no user query found in messages"
    r'|option "\w+" must be of|failed to create new sequence|does not support embeddings'
    r"|system message cannot contain images|image input is not supported"
    r"|failed to marshal (data|completion request)",  # an option too large for float32
    re.IGNORECASE,
)


class UpstreamResponse:
    """A server's reply, once its headers have come."""

    __slots__ = ("_clients_credential", "_connection", "_path", "content_type", "status", "streams")

    def __init__(self, connection: Connection, path: str, clients_credential: bool) -> None:
        self._path = path
        self._clients_credential = clients_credential
        self._connection = connection
        self.status = connection.status
        self.content_type = connection.content_type
        self.streams = not self.content_type.startswith(b"application/json")

    async def read(self) -> bytes:
        """What has arrived, or empty at the end."""
        try:
            return await self._connection.read()
        except OSError:
            raise ConnectionLost(502, "the connection was cut") from None

    async def pipe(self, take: Callable[[bytes], bool], *, only_stores: bool = False) -> bool:
        """See `Connection.pipe`."""
        try:
            return await self._connection.pipe(take, only_stores=only_stores)
        except OSError:
            raise ConnectionLost(502, "the connection was cut") from None

    async def read_all(self, limit: int) -> bytes:
        if (whole := self._connection.read_whole()) is not None:
            return whole
        body = io.BytesIO()  # which gives its content away without a copy

        def take(data: bytes) -> bool:
            body.write(data)
            return body.tell() <= limit

        if await self.pipe(take, only_stores=True):
            raise UpstreamError(502, f"its reply is larger than {limit >> 20} MiB")
        return body.getvalue()

    async def finish(self) -> None:
        """After the end marker, waits a moment for the end of the HTTP message, to keep the connection."""
        if not self._connection.complete:
            with contextlib.suppress(TimeoutError, UpstreamError):
                async with asyncio.timeout(0.02):
                    await self.read()

    def close(self) -> None:
        self._connection.release()

    async def error(self, sent_model: str = "", asked_model: str = "") -> GatewayError:
        """What an error status means: the client's mistake, or a reason to try elsewhere."""
        status, body = self.status, await self.read_all(limits.UPSTREAM_ERROR_BYTES)
        if sent_model and model_key(sent_model) != model_key(asked_model):
            # The client may not be allowed to know what stands behind a route.
            hidden = rb"(?<![\w/.-])(registry\.ollama\.ai/(library/)?)?%s(?![\w-])" % re.escape(
                sent_model.encode()
            )
            body = re.sub(hidden, lambda _: msgspec.json.encode(asked_model)[1:-1], body)
        try:
            content = msgspec.json.decode(body, type=dict[str, Any])
        except (ValueError, RecursionError):
            content = {}
        error = content.get("error") or content.get("message") or content.get("detail")
        message = error_text(error) if error else f"it answered {status}"
        if status in (404, 405) and "model" not in message.lower():
            return Unsupported(501, f"it does not serve {self._path}")
        if status in (404, 429) and self._clients_credential:  # which may be true of this client alone
            return Unsupported(status, message, retry_after=2 if status == 429 else None)
        if status in (401, 403) and not self._clients_credential:
            return UpstreamError(502, f"it refused the gateway with {status}")
        if status in (404, 408, 429) or (status >= 500 and not _CLIENT_MISTAKE.search(message)):
            return UpstreamError(status, message, retry_after=2 if status in (429, 503) else None)
        if status == 500:  # the client's mistake, which an SDK would send again if it kept this status
            return GatewayError(400, message)
        if status < 400:
            return UpstreamError(502, f"it answered {status}")
        return GatewayError(status, message, body=body if isinstance(content.get("error"), dict) else None)


def _origin(url: str, ca: str | None) -> Origin:
    return Origin(url, functools.partial(tls_context, ca))


async def _connect(origin: Origin) -> Connection:
    try:
        return await origin.connect()
    except OSError as error:
        raise Unreachable(503, describe_failure(error), retry_after=2) from None


def _head(
    server: LiveServer,
    origin: Origin,
    path: str,
    upstream_headers: Mapping[str, str],
    content_type: str,
    framing: str,
) -> bytes:
    head = (
        f"POST {origin.prefix}{server.own_path(path)} HTTP/1.1\r\nhost: {origin.host_header}\r\n"
        f"content-type: {content_type}\r\n{framing}\r\n"
    )
    # No value holds a line break: uvicorn has parsed the client's, and the compiler checks the token.
    for name, value in upstream_headers.items():
        if name != "authorization":
            head += f"{name}: {value}\r\n"
    for name, value in server.endpoint.auth_header(upstream_headers.get("authorization")).items():
        head += f"{name}: {value}\r\n"
    return head.encode() + b"\r\n"


def _is_clients_credential(server: LiveServer, upstream_headers: Mapping[str, str]) -> bool:
    endpoint = server.endpoint
    return endpoint.forward_client and ("authorization" in upstream_headers or not endpoint.token)


async def upload(
    server: LiveServer,
    path: str,
    next_piece: Callable[[], Awaitable[bytes]],
    upstream_headers: Mapping[str, str],
) -> None:
    """Posts a file, which an empty piece ends.

    It listens while it sends, which httpx2 does not: a server with a full disk says so and hangs up.
    """
    origin = _origin(server.config.url, server.endpoint.ca)
    head = _head(
        server, origin, path, upstream_headers, "application/octet-stream", "transfer-encoding: chunked"
    )
    connection, loop = await _connect(origin), asyncio.get_running_loop()
    limit = asyncio.timeout(None)

    async def send() -> None:
        while piece := await next_piece():
            limit.reschedule(loop.time() + limits.UPLOAD_STALL_SECONDS)
            await connection.write_chunk(piece)
            if limit.expired():
                return
            limit.reschedule(None)
        limit.reschedule(loop.time() + SILENCE_SECONDS)  # a proxy may pass the file on only now
        await connection.write_chunk(b"")

    sending = asyncio.create_task(send())
    try:
        async with limit:
            await connection.request(head)
            sending.cancel()
            limit.reschedule(loop.time() + limits.UPLOAD_STALL_SECONDS)
            if connection.status not in (200, 201):
                clients_credential = _is_clients_credential(server, upstream_headers)
                raise await UpstreamResponse(connection, path, clients_credential).error()
    except TimeoutError:
        raise UpstreamTimeout(504, "it stalled during the upload") from None
    except OSError:
        raise ConnectionLost(503, "the connection was cut") from None
    finally:
        sending.cancel()
        connection.close()


class Upstream:
    """The client that carries jobs to servers."""

    def __init__(self) -> None:
        self._origins = functools.lru_cache(maxsize=4096)(_origin)

    async def call(
        self,
        server: LiveServer,
        path: str,
        body: bytes,
        upstream_headers: Mapping[str, str],
        names: tuple[str, str] = ("", ""),
    ) -> bytes:
        """The whole reply to a request of our own. `names` are the model's, as sent and as asked for."""
        response = await self.post(server, path, [body], upstream_headers)
        try:
            if response.status != 200:
                raise await response.error(*names)
            return await response.read_all(limits.UPSTREAM_REPLY_BYTES)
        finally:
            response.close()

    async def post(
        self,
        server: LiveServer,
        path: str,
        pieces: Sequence[bytes | memoryview],
        upstream_headers: Mapping[str, str],
        content_type: str = "application/json",
    ) -> UpstreamResponse:
        """`upstream_headers` are the only headers of the client that can go along."""
        endpoint = server.endpoint
        origin = self._origins(server.config.url, endpoint.ca)
        framing = f"content-length: {sum(map(len, pieces))}"
        head = _head(server, origin, path, upstream_headers, content_type, framing)
        # llama.cpp closes a connection after a stream without saying so.
        may_repeat = endpoint.protocol != "Ollama"
        try:
            connection = await origin.exchange(
                lambda each: each.request(head, *pieces), _connect, may_repeat=may_repeat
            )
        except OSError:
            raise ConnectionLost(503, "the connection was cut", retry_after=2) from None
        return UpstreamResponse(connection, path, _is_clients_credential(server, upstream_headers))
