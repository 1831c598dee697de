"""How FastAPI's routes run inside an `HttpExchange`. It is apart so that a sidecar loads no FastAPI."""

from typing import Annotated, Any, NoReturn

from fastapi import Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange

PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_SCOPE_KEY = "corral.exchange"


class Api(FastAPI):
    """A FastAPI that leaves every error to the exchange, which writes and records them all alike."""

    def __init__(self) -> None:
        handlers: dict[Any, Any] = {HTTPException: _no_route, Exception: _no_reply}
        super().__init__(openapi_url=None, exception_handlers=handlers, redirect_slashes=False)

    async def route_request(self, exchange: HttpExchange) -> None:
        exchange.scope[_SCOPE_KEY] = exchange
        try:
            await super().__call__(exchange.scope, exchange.receive, exchange.send)
        finally:
            del exchange.scope[_SCOPE_KEY]  # the two refer to each other


def no_route(exchange: HttpExchange, allow: str | None = None) -> GatewayError:
    """The plain 404 of Ollama's router, or its 405 if the path takes other methods."""
    status, text = (405, "405 method not allowed") if allow else (404, "404 page not found")
    if allow:
        exchange.reply_headers.append((b"allow", allow.encode()))
    return GatewayError(status, text, body=text.encode(), content_type=b"text/plain")


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    raise no_route(request.scope[_SCOPE_KEY], (error.headers or {}).get("Allow"))


async def _no_reply(request: Request, error: Exception) -> ASGIApp:
    """Starlette sends what this returns, and then raises the error again."""

    async def nothing(scope: Scope, receive: Receive, send: Send) -> None:
        return

    return nothing


async def _exchange(request: Request) -> HttpExchange:
    exchange: HttpExchange = request.scope[_SCOPE_KEY]
    return exchange


Exchange = Annotated[HttpExchange, Depends(_exchange)]
