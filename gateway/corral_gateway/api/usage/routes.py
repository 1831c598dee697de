"""`/usage` and `/keys` for admins, and `/v1/usage` for each caller."""

import time

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from corral_gateway.api.dependencies import PRIVATE_HEADERS, Exchange
from corral_gateway.api.usage.export import as_csv, as_json
from corral_gateway.api.usage.pacing import Pacer
from corral_gateway.api.usage.question import read_question
from corral_gateway.api.usage.reports import key_list, own_usage, pool_usage
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.usage.meter import Meter
from corral_pool.snapshot import Snapshot

_DOWNLOAD = {"Content-Disposition": 'attachment; filename="usage.csv"'}


def admin_usage_routes(authenticator: Authenticator, meter: Meter, inventory: Inventory) -> APIRouter:
    router = APIRouter()

    @router.get("/usage")
    async def usage(request: Request, exchange: Exchange) -> Response:
        authenticator.admit_admin(exchange)
        question = read_question(request.query_params.multi_items(), meter.spending.calendar, time.time())
        found = await pool_usage(meter, inventory, question.query)
        if question.as_csv:
            return StreamingResponse(
                as_csv(found), headers=PRIVATE_HEADERS | _DOWNLOAD, media_type="text/csv"
            )
        return StreamingResponse(as_json(found), headers=PRIVATE_HEADERS, media_type="application/json")

    @router.get("/keys")
    async def keys(exchange: Exchange) -> Response:
        authenticator.admit_admin(exchange)
        return _json(await key_list(meter, authenticator.keyring, inventory.snapshot or Snapshot()))

    return router


def own_usage_routes(meter: Meter) -> APIRouter:
    router, pacer = APIRouter(), Pacer()

    @router.get("/v1/usage")
    async def usage(exchange: Exchange) -> Response:
        caller = exchange.caller
        return _json(await pacer.run(caller.account, lambda: own_usage(meter, caller)))

    return router


def _json(reply: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(reply), headers=PRIVATE_HEADERS, media_type="application/json")
