"""The client port."""

import asyncio
import logging
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from corral_gateway.api.discovery import discovery_routes
from corral_gateway.api.management.routes import management_routes
from corral_gateway.api.sessions.routes import (
    chat_routes,
    is_chat_path,
    refuse_anonymous_listing,
    storeless_routes,
)
from corral_gateway.app.gateway import Gateway
from corral_gateway.errors import GatewayError
from corral_gateway.http.abort_response import SHUTTING_DOWN, end_with
from corral_gateway.http.authenticator import answer_preflight, is_preflight
from corral_gateway.http.exchange import SCOPE_KEY, HttpExchange
from corral_gateway.reference.routes import reference_routes
from corral_gateway.wire.operations import OPERATIONS, dialect_of

log = logging.getLogger(__name__)

_INTERNAL = GatewayError(500, "internal error in the gateway")


class ClientApp(FastAPI):
    """Every request passes the door. Those that run a model then skip FastAPI's layers, which cost
    more than the whole relay."""

    def __init__(self, gateway: Gateway) -> None:
        handlers: dict[Any, Any] = {GatewayError: _refused, Exception: _refused, HTTPException: _no_route}
        super().__init__(openapi_url=None, exception_handlers=handlers, redirect_slashes=False)
        self._gateway = gateway
        self.include_router(discovery_routes(gateway.inventory, gateway.settings))
        self.include_router(management_routes(gateway.inventory, gateway.settings))
        self.include_router(reference_routes())
        self.include_router(storeless_routes(gateway))
        if gateway.store:
            self.include_router(chat_routes(gateway, gateway.store))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send)
        try:
            self._gateway.authenticator.admit(exchange)
            if scope["method"] == "POST" and (operation := OPERATIONS.get(exchange.path)):
                await self._gateway.relay.serve(exchange, operation)
            elif is_preflight(exchange):
                await answer_preflight(exchange)
            elif exchange.path in OPERATIONS:
                await _plain_error(405, {"Allow": "POST"})(scope, receive, exchange.send)
            elif self._gateway.chat_forwarder and is_chat_path(exchange.path):
                refuse_anonymous_listing(exchange)
                await self._gateway.chat_forwarder.forward(exchange)
            else:
                scope[SCOPE_KEY] = exchange
                await super().__call__(scope, receive, exchange.send)
        except GatewayError as refusal:
            if exchange.path in OPERATIONS:
                self._gateway.recorder.refused(exchange, refusal)
            await dialect_of(exchange.path).refuse(exchange, refusal)
        except asyncio.CancelledError:
            await end_with(exchange, SHUTTING_DOWN)
        except Exception:
            log.exception("Request %s failed unexpectedly", exchange.id.decode())
            if exchange.path in OPERATIONS:  # FastAPI has answered for its own routes
                await dialect_of(exchange.path).refuse(exchange, _INTERNAL)


async def _refused(request: Request, error: Exception) -> Response:
    refusal = error if isinstance(error, GatewayError) else _INTERNAL
    dialect = dialect_of(request.scope["path"])
    headers = {} if refusal.retry_after is None else {"Retry-After": str(refusal.retry_after)}
    return Response(dialect.error_body(refusal), refusal.status, headers, dialect.json_type.decode())


async def _no_route(request: Request, error: HTTPException) -> Response:
    return _plain_error(error.status_code, dict(error.headers or {}))


def _plain_error(status: int, headers: dict[str, str]) -> Response:
    """As Ollama's router answers."""
    text = "405 method not allowed" if status == 405 else "404 page not found"
    return PlainTextResponse(text, status, headers | {"Content-Type": "text/plain"})
