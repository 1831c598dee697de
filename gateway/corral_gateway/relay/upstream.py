"""The byte pump's connection to servers. Every network error leaves here as a ServerFault."""

import asyncio
import contextlib
import re

import aiohttp
import msgspec

from corral_gateway import limits
from corral_gateway.errors import Refusal, ServerFault
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.dialect import error_text
from corral_pool.probe import describe_failure, tls_context

# Ollama reports these mistakes of the client with status 500 or 501.
_CLIENT_MISTAKE = re.compile(
    r"the input length exceeds the context length|invalid format:|invalid JSON schema in format"
    r'|option "\w+" must be of|failed to create new sequence|does not support embeddings',
    re.IGNORECASE,
)


class Answer:
    """A server's reply, once its headers have come."""

    __slots__ = ("_response", "status", "streams")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.streams = not response.headers.get("Content-Type", "").startswith("application/json")

    async def read(self) -> bytes:
        """What has arrived, or empty at the end."""
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            raise ServerFault(502, "the connection was cut") from None

    async def read_all(self, limit: int) -> bytes:
        parts, size = [], 0
        while data := await self.read():
            parts.append(data)
            size += len(data)
            if size > limit:
                raise ServerFault(502, f"its reply is larger than {limit >> 20} MiB")
        return b"".join(parts)

    async def finish(self) -> None:
        """After the end marker, waits a moment for the end of the HTTP message, to keep the connection."""
        if not self._response.content.is_eof():
            with contextlib.suppress(TimeoutError, ServerFault):
                async with asyncio.timeout(0.02):
                    await self.read()

    def close(self) -> None:
        """Keeps the connection if the reply was read to its end. Closing it stops the generation."""
        self._response.release()

    async def refusal(self) -> Refusal:
        """What an error status means: the client's mistake, or a reason to try elsewhere."""
        status, body = self.status, await self.read_all(limits.UPSTREAM_ERROR_BYTES)
        try:
            error = msgspec.json.decode(body)["error"]
        except (ValueError, TypeError, KeyError, RecursionError):
            return ServerFault(502, f"it answered {status}")
        message = error_text(error)
        if status in (401, 403):
            return ServerFault(502, f"it refused the gateway with {status}")
        if status == 404 or status == 429 or (status >= 500 and not _CLIENT_MISTAKE.search(message)):
            return ServerFault(status, message)
        if status < 400:
            return ServerFault(502, f"it answered {status}")
        return Refusal(status, message, body=body if isinstance(error, dict) else None)


class Upstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            # Shorter than llama.cpp's and vLLM's 5 s, so that we never send on a closing connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=limits.CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
            auto_decompress=False,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def post(self, server: LiveServer, path: str, body: bytes) -> Answer:
        """None of the client's headers go along."""
        headers = {"Content-Type": "application/json"}
        if token := server.endpoint.token:
            headers["Authorization"] = f"Bearer {token}"
        url = server.config.url
        try:
            return Answer(
                await self._session.post(
                    url + path,
                    data=body,
                    headers=headers,
                    allow_redirects=False,
                    ssl=tls_context() if url.startswith("https") else True,
                )
            )
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(503, describe_failure(error), retry_after=2) from None
