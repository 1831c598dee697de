"""`corral serve --forward-to`: a door, and behind it another gateway.

One runs in each app's Pod, so it imports no FastAPI, scheduler or database.
"""

import asyncio
import codecs
import contextlib
import logging
import re
from dataclasses import replace
from pathlib import Path
from time import monotonic

from starlette.types import Receive, Scope, Send

from corral_gateway.access.origins import is_loopback
from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.errors import ConnectionLost, GatewayError, Unreachable
from corral_gateway.http.abort_response import SHUTTING_DOWN, end_with
from corral_gateway.http.authenticator import PATH_KEY, Authenticator, answer_preflight, is_preflight
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.forwarding import Forwarder
from corral_gateway.http.server import Server, listen, refuse_open_network, run_loop
from corral_gateway.http.tls import Trust, server_context
from corral_gateway.wire.operations import OPERATIONS

log = logging.getLogger(__name__)

_CONNECTING_SECONDS = 10.0
_MOST_REPEATS = 2  # the request itself may be what ends gateways
_TOKEN_BYTES = 8192


class TokenFile:
    """Read at each request. While it is being replaced, the last good token serves."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._token = self._read()
        except (OSError, ValueError) as error:
            raise CannotStart(f"--token-file {path}: {error}") from None

    def current(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            self._token = self._read()
        return self._token

    def _read(self) -> str:
        with self._path.open("rb") as file:
            content = file.read(_TOKEN_BYTES + 1)
        token = content.removeprefix(codecs.BOM_UTF8).strip()
        if len(content) > _TOKEN_BYTES or not re.fullmatch(rb"[ -~]+", token):
            raise ValueError(f"it must hold one line of ASCII, of up to {_TOKEN_BYTES} bytes")
        return token.decode()


class _AsItself(Forwarder):
    _role = ""
    _advice = "Check --forward-to, and that a gateway is ready there"
    _ends_cut_streams = True  # the ollama CLI takes a closed connection for the end of the answer

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings.max_body_bytes, Trust(settings.forward_ca, settings.forward_tls_name))
        self._file = TokenFile(settings.token_file) if settings.token_file else None
        self._token = settings.token

    def _request(self, exchange: HttpExchange) -> tuple[str, list[tuple[str, str]]]:
        if not (token := self._file.current() if self._file else self._token):
            return super()._request(exchange)
        exchange.scope.pop(PATH_KEY, None)
        url, headers = super()._request(exchange)
        headers = [header for header in headers if header[0] not in ("authorization", "x-api-key", "host")]
        if apps_own := exchange.upstream_headers.get("authorization"):
            headers.append(("authorization", apps_own))
        return url, [*headers, ("x-api-key", token)]

    async def _exchange(self, exchange: HttpExchange, body: bytes) -> None:
        """While gateways roll, the next connection reaches another."""
        deadline, pause, repeats = monotonic() + _CONNECTING_SECONDS, 0.05, 0
        while True:
            try:
                return await super()._exchange(exchange, body)
            except Unreachable:
                if monotonic() + pause > deadline:
                    raise
            except ConnectionLost:
                repeats += 1
                if exchange.started or repeats > _MOST_REPEATS or not _changes_nothing(exchange):
                    raise
                deadline = monotonic() + _CONNECTING_SECONDS
            await asyncio.sleep(pause)
            pause = min(pause * 2, 1)


def _changes_nothing(exchange: HttpExchange) -> bool:
    return exchange.scope["method"] in ("GET", "HEAD") or exchange.path in (*OPERATIONS, "/api/show")


class _App:
    def __init__(self, authenticator: Authenticator, forwarder: Forwarder) -> None:
        self._door = authenticator
        self._forwarder = forwarder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send)
        exchange.reply_headers.clear()  # the request id worth having is the pool's
        try:
            self._door.admit(exchange)
            await (answer_preflight if is_preflight(exchange) else self._forwarder.forward)(exchange)
        except GatewayError as refusal:
            await end_with(exchange, refusal)
        except asyncio.CancelledError:
            await end_with(exchange, SHUTTING_DOWN)


def run(settings: Settings) -> None:
    run_loop(_serve(settings))


async def _serve(settings: Settings) -> None:
    assert settings.forward_to is not None
    # On loopback, a token that is our credential is there to spare the apps a key.
    is_open = is_loopback(settings.host) and not settings.token_file
    authenticator = Authenticator(replace(settings, token=None) if is_open else settings)
    refuse_open_network(settings, has_keys=authenticator.keyring.required)
    async with contextlib.aclosing(_AsItself(settings.forward_to, settings)) as forwarder:
        tls = server_context(settings)
        server = Server(_App(authenticator, forwarder), settings.shutdown_delay, settings.shutdown_grace, tls)
        server.stop_on_signals()
        listener = listen(settings.host, settings.port, "--port")
        log.info("Forwarding %s:%d to %s", *listener.getsockname()[:2], settings.forward_to)
        await server.serve([listener])
