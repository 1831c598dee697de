"""The admin port: metrics, health, the status and its page, and the operator's push."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError

from corral_gateway import limits
from corral_gateway.api.admin.page import status_page
from corral_gateway.api.admin.report import build_report
from corral_gateway.api.admin.status import build_status
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.pushed import PushedSource, StaleSnapshot
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_pool.sealing import CHALLENGE_HEADER, SealError

_ASK_FOR_KEY = {"WWW-Authenticate": 'Basic realm="Corral: an admin key as the password", charset="UTF-8"'}
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def admin_app(gateway: Gateway, is_stopping: Callable[[], bool]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    was_ready = False

    def pushed_source() -> PushedSource:
        if not isinstance(gateway.source, PushedSource):
            raise GatewayError(403, "this gateway was not started with --seal-key-file")
        return gateway.source

    @app.exception_handler(GatewayError)
    async def refused(request: Request, refusal: GatewayError) -> Response:
        headers = _ASK_FOR_KEY if refusal.status == 401 else None
        return JSONResponse({"error": refusal.message}, refusal.status, headers)

    @app.exception_handler(SealError)
    async def forged(request: Request, error: SealError) -> Response:
        return JSONResponse({"error": str(error)}, 403)

    @app.get("/livez")
    async def live() -> Response:
        return PlainTextResponse("ok")

    @app.get("/readyz")
    async def ready() -> Response:
        nonlocal was_ready
        if is_stopping():
            return PlainTextResponse("shutting down", 503)
        if gateway.inventory.snapshot is None:
            return PlainTextResponse("no snapshot yet", 503)
        # Until each server has been asked once, its models would look as if they did not exist.
        was_ready = was_ready or all(server.health != "unknown" for server in gateway.inventory.servers)
        return PlainTextResponse("ok") if was_ready else PlainTextResponse("probing", 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            gateway.recorder.scrape(gateway.authenticator.keyring.callers),
            media_type=CONTENT_TYPE_PLAIN_0_0_4,
        )

    @app.get("/")
    async def page(request: Request) -> Response:
        try:
            gateway.authenticator.admit_admin(_exchange(request))
        except GatewayError:
            if not gateway.authenticator.keyring.required:
                raise
            # After a 403, a browser would keep sending the key that is no admin's, and not ask again.
            raise GatewayError(
                401, "this page needs an admin key as the password, with any user name"
            ) from None
        html, headers = status_page()
        return HTMLResponse(html, headers=headers | _PRIVATE)

    @app.get("/status")
    async def status(request: Request) -> Response:
        if challenge := request.headers.get(CHALLENGE_HEADER):
            seal = pushed_source().seal
            seal.check_challenge(challenge)
            return Response(seal.seal_report(build_report(gateway), challenge))
        gateway.authenticator.admit_admin(_exchange(request))
        return Response(
            build_status(gateway).model_dump_json(), headers=_PRIVATE, media_type="application/json"
        )

    @app.put("/config", status_code=204)
    async def config(request: Request) -> None:
        source = pushed_source()
        try:
            source.take(await _exchange(request).read_body(limits.SNAPSHOT_BYTES))
        except StaleSnapshot as error:
            raise GatewayError(409, str(error)) from None
        except ValidationError:
            raise GatewayError(422, "this gateway is too old to read the snapshot") from None

    return app


def _exchange(request: Request) -> HttpExchange:
    return HttpExchange(request.scope, request.receive, request._send)
