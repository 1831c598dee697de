"""The HTTPS server that the API server asks about each labelled Pod. It calls nothing itself."""

import asyncio
import base64
import json

from aiohttp import web

from corral_operator.kube import Kube
from corral_operator.sidecar.cert_rotator import CertRotator
from corral_operator.sidecar.injection import AdmissionDenied, Json, check_injected, patch_for
from corral_operator.sidecar_settings import SidecarSettings

_LARGEST_REVIEW_BYTES = 4 * 2**20  # the API server takes objects of up to 3 MiB
_LINGER_SECONDS = 3.0  # for a stopping Pod to leave the Service


def answer(request: Json, settings: SidecarSettings, *, validating: bool = False) -> Json:
    """The response to an AdmissionReview's request."""
    response = {"uid": request["uid"], "allowed": True}
    # A Pod's containers are fixed once it exists.
    if (request["operation"], request["kind"]["kind"]) != ("CREATE", "Pod"):
        return response
    ca = settings.ca.current() if settings.ca else None
    try:
        if validating:
            check_injected(request["object"], request["namespace"], settings)
            return response
        patch = patch_for(request["object"], request["namespace"], settings, ca)
    except AdmissionDenied as denial:
        return response | {"allowed": False, "status": {"code": 403, "message": str(denial)}}
    if patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
    return response


async def run_webhook(kube: Kube, settings: SidecarSettings, host: str, ready: asyncio.Event) -> None:
    """Serves the webhook until cancelled. Sets `ready` once the API server trusts this replica."""

    async def review(request: web.Request) -> web.Response:
        validating = request.path == "/validate"
        try:
            response = answer(json.loads(await request.read())["request"], settings, validating=validating)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return web.Response(status=400, text="the body is not an AdmissionReview of a Pod\n")
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    rotator = CertRotator(kube, settings)
    app = web.Application(client_max_size=_LARGEST_REVIEW_BYTES)
    app.router.add_post("/inject", review)
    app.router.add_post("/validate", review)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, settings.webhook_port, ssl_context=rotator.tls).start()
        await rotator.run(ready)
    except asyncio.CancelledError:
        await asyncio.sleep(_LINGER_SECONDS)
        raise
    finally:
        await runner.cleanup()
