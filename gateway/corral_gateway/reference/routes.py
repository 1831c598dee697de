"""Serving the reference. It is made when first asked for, in a thread, so no other request waits."""

import asyncio
import functools
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from corral_gateway.api.dependencies import Exchange
from corral_gateway.api.sessions.choice import declared_default
from corral_gateway.http.address import address_of
from corral_gateway.http.authenticator import PATH_KEY, Authenticator
from corral_gateway.inventory.inventory import Inventory

if TYPE_CHECKING:
    from corral_gateway.reference.page import Page


def reference_routes(
    inventory: Inventory, authenticator: Authenticator, default_model: str | None
) -> APIRouter:
    router = APIRouter()

    @router.get("/api")  # the authenticator has taken the slash off
    async def page(exchange: Exchange) -> Response:
        page, chosen = await asyncio.to_thread(_page), None
        from corral_gateway.reference import models  # which the page has loaded

        # The page is open to callers who may list nothing, and `exchange.caller` does not tell them apart.
        if caller := authenticator.keyring.identify(exchange.headers, exchange.scope[PATH_KEY]):
            await inventory.details(inventory.served_models_for(caller))
            routes = inventory.snapshot.routes if inventory.snapshot else ()
            default = declared_default(routes, default_model, caller)
            chosen = models.choose(inventory.served_models_for(caller), default)
        headers = {"Content-Security-Policy": page.policy, "Cache-Control": "no-store"}
        return HTMLResponse(page.render(address_of(exchange), chosen), headers=headers)

    @router.get("/api/openapi.yaml")
    def specification() -> Response:
        return Response(_specification(), media_type="application/yaml")

    return router


@functools.cache
def _page() -> "Page":
    from corral_gateway.reference.page import Page

    return Page()


@functools.cache
def _specification() -> str:
    from corral_gateway.reference.document import as_yaml

    return as_yaml()
