"""Handing an admitted request to another Corral, and its reply back."""

import logging
import secrets
import ssl
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from msgspec import Raw

from corral_gateway.config.settings import Settings
from corral_gateway.errors import ConnectionLost, GatewayError, Unreachable
from corral_gateway.http.authenticator import PATH_KEY
from corral_gateway.http.exchange import IDLE_HEADER, Header, HttpExchange
from corral_gateway.http.tls import Trust
from corral_gateway.http.upload import is_upload, streaming_body
from corral_gateway.upstream.connection import Connection, Origin, why_unreachable
from corral_gateway.wire.body import number

log = logging.getLogger(__name__)

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade"}
)
# The body goes on decompressed, and our authenticator has ruled on Host and Origin.
_SETTLED = frozenset({b"content-encoding", b"content-length", b"expect", b"host", b"origin"})
_FRAME_ENDS = {b"application/x-ndjson": b"\n", b"text/event-stream": b"\n\n"}


class Forwarder:
    """Forwards to the gateway that keeps the chats. A subclass may change as whom it calls, in `_request`."""

    _role = ", which serves this route,"
    _advice = "On Kubernetes, check that its Pod is ready and its volume is bound"
    _ends_cut_streams = False  # with an error frame, and not by closing the connection

    def __init__(
        self, url: str, max_body_bytes: int = Settings.max_body_bytes, trust: Trust | None = None
    ) -> None:
        trust = trust or Trust()
        self._origin = Origin(url, trust.context, trust.name)
        self._name = f"the gateway at {urlsplit(url).netloc}{self._role}"
        self._max_body_bytes = max_body_bytes
        self._via = b"1.1 corral-%s" % secrets.token_hex(4).encode()

    async def forward(self, exchange: HttpExchange) -> None:
        if any(name == b"via" and self._via in value for name, value in exchange.scope["headers"]):
            raise GatewayError(503, f"{self._name} hands it back: the gateways form a loop")
        body = None if is_upload(exchange) else await exchange.read_body(self._max_body_bytes)
        await self._call(exchange, body)

    def _request(self, exchange: HttpExchange) -> tuple[str, list[Header]]:
        """The target and the headers, with the client's credential wherever it had put it."""
        key = exchange.scope.get(PATH_KEY)
        target = (f"/k/{quote(key, safe='')}" if key else "") + quote(exchange.path)
        if query := exchange.scope["query_string"]:
            target += "?" + quote(query, safe="%&=+/:;,?@!$'()*")
        headers = [header for header in _end_to_end(exchange.scope["headers"]) if header[0] not in _SETTLED]
        if not exchange.caller.has_key:
            headers.append((b"host", b"localhost"))  # the other gateway would judge the name in our URL
        return target, [*headers, (b"via", self._via)]

    async def _call(self, exchange: HttpExchange, body: bytes | None) -> None:
        """Sends the request once, on a new connection: a kept one may close as we send.

        With no `body`, the client's is passed on as it arrives.
        """
        connection = await self._connect()
        exchange.release_body()  # the other gateway's bound takes over
        # The gateway that answers records the request, so this one does only if that one is lost.
        on_end, exchange.on_end = exchange.on_end, None
        try:
            if body is None:
                with streaming_body(exchange, connection.write_chunk):
                    await connection.request(self._head(exchange, None))
            else:
                await connection.request(self._head(exchange, len(body)), body)
            await _pass_reply(connection, exchange)
        except OSError:
            exchange.on_end = on_end
            if not exchange.status:
                raise ConnectionLost(503, f"{self._name} ended the call with no answer") from None
            log.warning("Request %s: %s cut its answer short", exchange.id.decode(), self._name)
            exchange.between_frames &= self._ends_cut_streams
            raise ConnectionLost(502, f"{self._name} cut its answer short") from None
        finally:
            connection.close()

    async def _connect(self) -> Connection:
        try:
            connection = await self._origin.connect()
        except OSError as error:
            # Waiting does not mend a failed handshake, so that one is not for trying again.
            kind = GatewayError if isinstance(error, ssl.SSLError) else Unreachable
            message = f"{self._name} cannot be reached: {why_unreachable(error)}. {self._advice}"
            raise kind(503, message, retry_after=5) from None
        connection.probe_while_silent()
        connection.headers = []
        return connection

    def _head(self, exchange: HttpExchange, length: int | None) -> bytes:
        method = exchange.scope["method"]
        target, headers = self._request(exchange)
        if all(name != b"host" for name, _ in headers):
            headers.append((b"host", self._origin.host_header.encode()))
        # A gateway may answer before it has read a file. If it then closed, the reset could hide its answer.
        headers.append((b"transfer-encoding", b"chunked") if length is None else (b"connection", b"close"))
        if length is not None and (length or method not in ("GET", "HEAD")):
            headers.append((b"content-length", b"%d" % length))
        lines = [f"{method} {target} HTTP/1.1".encode(), *(b"%s: %s" % header for header in headers)]
        return b"\r\n".join([*lines, b"", b""])


async def _pass_reply(connection: Connection, exchange: HttpExchange) -> None:
    # Our own server adds the date, and our authenticator the CORS headers.
    headers = [
        (name, value)
        for name, value in _end_to_end(connection.headers or ())
        if name != b"date" and not name.startswith(b"access-control-")
    ]
    named = dict(headers)
    if idle := number(Raw(named.get(IDLE_HEADER, b""))):
        exchange.transport.write_timeout = idle
    if b"corral-" not in exchange.headers.get(b"via", b""):
        headers = [header for header in headers if header[0] != IDLE_HEADER]
    exchange.reply_headers = [header for header in exchange.reply_headers if header[0] not in named]
    await exchange.send({"type": "http.response.start", "status": connection.status, "headers": headers})
    media_type = named.get(b"content-type", b"").partition(b";")[0].strip().lower()
    frame_end = None if b"content-length" in named else _FRAME_ENDS.get(media_type)
    exchange.between_frames = frame_end is not None
    while exchange.scope["method"] != "HEAD" and (data := await connection.read()):
        await exchange.write(data)
        exchange.between_frames = frame_end is not None and data.endswith(frame_end)
    await exchange.write(b"", last=True)


def _end_to_end(headers: Iterable[Header]) -> list[Header]:
    lowered = [(name.lower(), value) for name, value in headers]
    options = b",".join(value for name, value in lowered if name == b"connection")
    dropped = _HOP_BY_HOP | {option.strip() for option in options.lower().split(b",")}
    return [header for header in lowered if header[0] not in dropped]
