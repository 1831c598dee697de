"""The admin port's routes: metrics, health, the status and its page, and the operator's push."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError

from corral_gateway import limits
from corral_gateway.api.admin.page import status_page
from corral_gateway.api.admin.schemas import Question, Status
from corral_gateway.api.dependencies import PRIVATE_HEADERS, Exchange
from corral_gateway.config.pushed import PushedSource, StaleSnapshot
from corral_gateway.errors import GatewayError
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.inference.endpoint_demand import DemandMeter
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.telemetry.recorder import Recorder
from corral_pool.report import Report
from corral_pool.sealing import CHALLENGE_HEADER, SealError

_Wait = Annotated[float, Query(ge=0, le=5)]  # seconds for which the operator's read may wait for new demand


def monitoring_routes(
    inventory: Inventory, recorder: Recorder, authenticator: Authenticator, is_stopping: Callable[[], bool]
) -> APIRouter:
    """The routes for the kubelet and Prometheus, which need no key."""
    router = APIRouter()
    was_ready = False

    @router.get("/livez")
    async def live() -> Response:
        return PlainTextResponse("ok")

    @router.get("/readyz")
    async def ready() -> Response:
        nonlocal was_ready
        if is_stopping():
            return PlainTextResponse("shutting down", 503)
        if inventory.snapshot is None:
            return PlainTextResponse("no snapshot yet", 503)
        # Until each server has been asked once, its models would look as if they did not exist.
        was_ready = was_ready or all(server.health != "unknown" for server in inventory.servers)
        return PlainTextResponse("ok") if was_ready else PlainTextResponse("probing", 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(await recorder.scrape(authenticator.keyring), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def status_routes(
    authenticator: Authenticator,
    pushed: PushedSource | None,
    report: Callable[[], Report],
    status: Callable[[Question], Awaitable[Status]],
    demand: DemandMeter,
) -> APIRouter:
    """The routes for admins, who show a key, and for the operator, who shows the seal."""
    router = APIRouter()

    @contextlib.contextmanager
    def sealed() -> Iterator[PushedSource]:
        if pushed is None:
            raise GatewayError(403, "this gateway was not started with --seal-key-file")
        try:
            yield pushed
        except SealError as error:
            raise GatewayError(403, str(error)) from None

    @router.get("/")
    async def page() -> Response:
        html, headers = status_page()
        return HTMLResponse(html, headers=headers | PRIVATE_HEADERS)

    @router.get("/status")
    async def get_status(request: Request, exchange: Exchange, wait: _Wait = 0, find: str = "") -> Response:
        if challenge := request.headers.get(CHALLENGE_HEADER):
            with sealed() as source:
                source.seal.check_challenge(challenge)
                if wait:
                    await demand.rise(wait)
                whole = report().model_copy(update={"demand": demand.report()})
                return Response(source.seal.seal_report(whole, challenge))
        authenticator.admit_admin(exchange)
        if len(find) > limits.FILTER_CHARACTERS:
            raise GatewayError(400, f"a filter can have at most {limits.FILTER_CHARACTERS} characters")
        found = await status(Question(find=find))
        return Response(found.model_dump_json(), headers=PRIVATE_HEADERS, media_type="application/json")

    @router.put("/config", status_code=204)
    async def put_config(exchange: Exchange) -> None:
        try:
            with sealed() as source:
                source.take(await exchange.read_body(limits.SNAPSHOT_BYTES))
        except StaleSnapshot as error:
            raise GatewayError(409, str(error)) from None
        except ValidationError:
            raise GatewayError(422, "this gateway is too old to read the snapshot") from None

    return router
