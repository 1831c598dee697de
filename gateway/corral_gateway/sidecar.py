"""`corral serve --forward-to`: it authenticates each request, and forwards it to another gateway.

One runs in each app's Pod, so it imports no FastAPI, scheduler or database.
"""

import asyncio
import codecs
import logging
import re
from dataclasses import replace
from pathlib import Path
from time import monotonic

from starlette.types import Receive, Scope, Send

from corral_gateway import limits
from corral_gateway.access.body_budget import BodyBudget
from corral_gateway.config.settings import CannotStart, Settings, is_loopback
from corral_gateway.errors import ConnectionLost, Unreachable
from corral_gateway.http.address import address_headers
from corral_gateway.http.authenticator import PATH_KEY, Authenticator, answer_preflight, is_preflight
from corral_gateway.http.exchange import Header, HttpExchange
from corral_gateway.http.forwarding import Forwarder
from corral_gateway.http.server import Server, listen, refuse_open_network, run_loop
from corral_gateway.http.tls import Trust, server_context
from corral_gateway.wire.operations import OPERATIONS
from corral_pool.reloading import Reloader

log = logging.getLogger(__name__)

_CONNECTING_SECONDS = 10.0
_MOST_REPEATS = 2  # the request itself may be what ends gateways
_TOKEN_BYTES = 8192


def _read_token(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_TOKEN_BYTES + 1)
    token = content.removeprefix(codecs.BOM_UTF8).strip()
    if len(content) > _TOKEN_BYTES or not re.fullmatch(rb"[ -~]+", token):
        raise ValueError(f"it must hold one line of ASCII, of up to {_TOKEN_BYTES} bytes")
    return token.decode()


class _SidecarForwarder(Forwarder):
    """Calls with the sidecar's own credential, if it has one, and tries again while gateways roll."""

    _role = ""
    _advice = "Check --forward-to, and that a gateway is ready there"
    _ends_cut_streams = True  # the ollama CLI takes a closed connection for the end of the answer

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings.max_body_bytes, Trust(settings.forward_ca, settings.forward_tls_name))
        self._token, path = settings.token, settings.token_file
        try:
            self._token_file = Reloader("--token-file", _read_token, path) if path else None
        except (OSError, ValueError) as error:
            raise CannotStart(f"--token-file {path}: {error}") from None

    def _request(self, exchange: HttpExchange) -> tuple[str, list[Header]]:
        if not (token := self._token_file.current() if self._token_file else self._token):
            return super()._request(exchange)
        exchange.scope.pop(PATH_KEY, None)
        target, headers = super()._request(exchange)
        headers = [header for header in headers if header[0] not in (b"authorization", b"x-api-key", b"host")]
        if apps_own := exchange.upstream_headers.get("authorization"):
            headers.append((b"authorization", apps_own.encode()))
        return target, [*headers, (b"x-api-key", token.encode())]

    async def _call(self, exchange: HttpExchange, body: bytes | None) -> None:
        deadline, pause, repeats = monotonic() + _CONNECTING_SECONDS, 0.05, 0
        while True:
            try:
                return await super()._call(exchange, body)
            except Unreachable:
                if monotonic() + pause > deadline:
                    raise
            except ConnectionLost:
                repeats += 1
                if exchange.status or repeats > _MOST_REPEATS or not _changes_nothing(exchange):
                    raise
                deadline = monotonic() + _CONNECTING_SECONDS
            await asyncio.sleep(pause)
            pause = min(pause * 2, 1)


def _changes_nothing(exchange: HttpExchange) -> bool:
    return exchange.scope["method"] in ("GET", "HEAD") or exchange.path in (*OPERATIONS, "/api/show")


class _App:
    def __init__(self, authenticator: Authenticator, forwarder: Forwarder, budget: BodyBudget) -> None:
        self._authenticator = authenticator
        self._forwarder = forwarder
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self._budget)
        exchange.reply_headers.clear()  # the request id worth having is the pool's
        await exchange.serve(self._handle)

    async def _handle(self, exchange: HttpExchange) -> None:
        self._authenticator.admit(exchange)
        if exchange.path == "/api":  # the reference's examples are to call this sidecar
            exchange.scope["headers"] = [*exchange.scope["headers"], *address_headers(exchange)]
        await (answer_preflight if is_preflight(exchange) else self._forwarder.forward)(exchange)


def run(settings: Settings) -> None:
    run_loop(_serve(settings))


async def _serve(settings: Settings) -> None:
    assert settings.forward_to is not None
    # On loopback, a token that is our credential is there to spare the apps a key.
    is_open = is_loopback(settings.host) and not settings.token_file
    authenticator = Authenticator(replace(settings, token=None) if is_open else settings)
    refuse_open_network(settings, has_keys=authenticator.keyring.required)
    budget = BodyBudget(limits.held_body_bytes(settings.max_body_bytes))
    app = _App(authenticator, _SidecarForwarder(settings.forward_to, settings), budget)
    server = Server(app, settings.shutdown_delay, settings.shutdown_grace, server_context(settings))
    server.stop_on_signals()
    listener = listen(settings.host, settings.port, "--port")
    log.info("Forwarding %s:%d to %s", *listener.getsockname()[:2], settings.forward_to)
    await server.serve([listener])
