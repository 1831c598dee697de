"""Serving the reference. It is made when first asked for, in a thread, so no other request waits."""

import functools
import html
import shlex

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from corral_gateway.api.dependencies import Exchange
from corral_gateway.http.exchange import HttpExchange

_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
_LONGEST_HOST = 260  # a DNS name and a port


def reference_routes() -> APIRouter:
    router = APIRouter()

    @router.get("/api")  # the authenticator has taken the slash off
    def page(exchange: Exchange) -> Response:
        # It lands in a command within a page, and must be text to both.
        address = html.escape(shlex.quote(_address(exchange)))
        return HTMLResponse(address.join(_page_around_addresses()), headers=_POLICY)

    @router.get("/api/openapi.yaml")
    def specification() -> Response:
        return Response(_specification(), media_type="application/yaml")

    return router


def _address(exchange: HttpExchange) -> str:
    scheme = "https" if exchange.headers.get(b"x-forwarded-proto") == b"https" else "http"
    host = exchange.headers.get(b"host", b"")[:_LONGEST_HOST].decode("latin-1")
    return f"{scheme}://{host or 'localhost:' + str(exchange.scope['server'][1])}"


@functools.cache
def _page_around_addresses() -> list[str]:
    from corral_gateway.reference import curl, document, page

    return page.render(document.document()).split(curl.ADDRESS)


@functools.cache
def _specification() -> str:
    from corral_gateway.reference.document import as_yaml

    return as_yaml()
