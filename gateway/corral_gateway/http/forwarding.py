"""Handing a request that has passed our door to another Corral, and its reply back."""

import asyncio
import io
import logging
import os
import secrets
import socket
import ssl
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from corral_gateway import limits
from corral_gateway.config.settings import Settings
from corral_gateway.errors import ClientLeft, ConnectionLost, GatewayError, Unreachable
from corral_gateway.http.authenticator import PATH_KEY
from corral_gateway.http.exchange import Header, HttpExchange
from corral_gateway.http.tls import Trust
from corral_gateway.http.uvicorn_transport import STATE_KEY

if TYPE_CHECKING:
    import aiohttp

log = logging.getLogger(__name__)

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
# The body goes on decompressed, and our door has ruled on Host and Origin.
_SETTLED = frozenset({b"content-encoding", b"content-length", b"expect", b"host", b"origin"})
_FRAME_ENDS = {"application/x-ndjson": b"\n", "text/event-stream": b"\n\n"}
# An answer may rightly take minutes, so only TCP can tell that the other machine is gone: here, in 30 s.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Forwarder:
    """`_open` alone decides how the other gateway is reached, and `_request` as whom."""

    _role = ", which serves this route,"
    _advice = "On Kubernetes, check that its Pod is ready and its volume is bound"
    _ends_cut_streams = False  # with a Refusal, for the caller to make an error frame of

    def __init__(
        self, url: str, max_body_bytes: int = Settings.max_body_bytes, trust: Trust | None = None
    ) -> None:
        self._trust = trust or Trust()
        self._url = url.rstrip("/")
        self._name = f"the gateway at {urlsplit(url).netloc.rpartition('@')[2]}{self._role}"
        self._max_body_bytes = max_body_bytes
        self._via = f"1.1 corral-{secrets.token_hex(4)}"
        self._session: aiohttp.ClientSession | None = None

    async def forward(self, exchange: HttpExchange) -> None:
        """Nothing is sent twice. If this raises or is cancelled, a reply that has begun is closed
        or stands between two frames."""
        if any(name == b"via" and self._via.encode() in value for name, value in exchange.scope["headers"]):
            raise GatewayError(503, f"{self._name} hands it back: the gateways form a loop")
        body = await exchange.read_body(self._max_body_bytes)
        calling = asyncio.create_task(self._exchange(exchange, body))
        leaving = asyncio.create_task(_until_gone(exchange))
        try:
            await asyncio.wait((calling, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            calling.cancel()
            leaving.cancel()
            await asyncio.wait((calling, leaving))
        if not calling.cancelled():
            calling.result()
        elif not exchange.started:
            raise ClientLeft

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _open(self) -> "aiohttp.ClientSession":
        import aiohttp

        # A kept connection may close as we send, and a POST cannot be tried again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_probing_socket)
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=limits.CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            middlewares=(_only_once,),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    def _request(self, exchange: HttpExchange) -> tuple[str, list[tuple[str, str]]]:
        """The URL and the headers, with the client's credential wherever it had put it."""
        key = exchange.scope.get(PATH_KEY)
        url = self._url + (f"/k/{quote(key, safe='')}" if key else "") + quote(exchange.path)
        if query := exchange.scope["query_string"]:
            url += "?" + quote(query, safe="%&=+/:;,?@!$'()*")
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in _end_to_end(exchange.scope["headers"])
            if name not in _SETTLED
        ]
        if not exchange.caller.has_key:
            headers.append(("host", "localhost"))  # the other door would judge the name in our URL
        return url, [*headers, ("via", self._via)]

    async def _exchange(self, exchange: HttpExchange, body: bytes) -> None:
        import aiohttp
        from yarl import URL

        self._session = self._session or self._open()
        url, headers = self._request(exchange)
        between_frames = False
        try:
            async with self._session.request(
                exchange.scope["method"],
                URL(url, encoded=True),
                headers=headers,
                data=aiohttp.BytesIOPayload(io.BytesIO(body)) if body else None,
                allow_redirects=False,
                ssl=self._trust.context(),
                server_hostname=self._trust.name,
            ) as reply:
                await _start(exchange, reply.status, reply.raw_headers)
                end = _FRAME_ENDS.get(reply.content_type) if reply.content_length is None else None
                between_frames = end is not None
                async for data in reply.content.iter_any():
                    await exchange.write(data)
                    between_frames = end is not None and data.endswith(end)
        except asyncio.CancelledError:
            if exchange.started and not between_frames:
                exchange.scope["state"][STATE_KEY].close()
            raise
        # An error's own text may have the URL, and so a key.
        except aiohttp.ClientSSLError as error:  # waiting does not mend it
            raise GatewayError(
                503, self._unreachable(_cause(error.os_error)).message, retry_after=5
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise self._unreachable(_cause(error.os_error)) from None
        except aiohttp.ConnectionTimeoutError:
            raise self._unreachable(f"no connection within {limits.CONNECT_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError):
            if not exchange.started:
                raise ConnectionLost(503, f"{self._name} ended the call with no answer") from None
            log.warning("Request %s: %s cut its answer short", exchange.id.decode(), self._name)
            if between_frames and self._ends_cut_streams:
                raise ConnectionLost(502, f"{self._name} cut its answer short") from None
            # Any proper ending would make the part look like the whole.
            exchange.scope["state"][STATE_KEY].close()
            await _until_gone(exchange)
        else:
            await exchange.write(b"", last=True)

    def _unreachable(self, cause: str) -> GatewayError:
        return Unreachable(503, f"{self._name} cannot be reached: {cause}. {self._advice}", retry_after=5)


async def _only_once(
    request: "aiohttp.ClientRequest", send: "aiohttp.ClientHandlerType"
) -> "aiohttp.ClientResponse":
    """After these errors aiohttp would repeat a DELETE, whose success would then read as a 404."""
    import aiohttp

    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise aiohttp.ClientConnectionError from None


async def _start(exchange: HttpExchange, status: int, raw_headers: Iterable[Header]) -> None:
    """Our own server adds the date, and our door the request id and the CORS headers."""
    ours = {b"date", *(name for name, _ in exchange.reply_headers)}
    headers = [
        (name, value)
        for name, value in _end_to_end(raw_headers)
        if name not in ours and not name.startswith(b"access-control-")
    ]
    await exchange.send({"type": "http.response.start", "status": status, "headers": headers})


def _end_to_end(headers: Iterable[Header]) -> list[Header]:
    lowered = [(name.lower(), value) for name, value in headers]
    options = b",".join(value for name, value in lowered if name == b"connection")
    dropped = _HOP_BY_HOP | {option.strip() for option in options.lower().split(b",")}
    return [header for header in lowered if header[0] not in dropped]


async def _until_gone(exchange: HttpExchange) -> None:
    while (await exchange.receive())["type"] != "http.disconnect":
        pass


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed ({error.verify_message.rstrip('.')}; see --forward-ca and --forward-tls-name)"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return os.strerror(error.errno).lower() if error.errno else "no connection"


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):  # macOS lacks the first
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
