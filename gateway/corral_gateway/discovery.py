"""The routes by which clients find out what the pool has. Listings never wait for a server."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from corral_gateway import limits
from corral_gateway.client import Client
from corral_gateway.errors import Refusal
from corral_gateway.inventory import listings
from corral_gateway.inventory.inventory import Inventory, not_found
from corral_gateway.wire import ollama, openai
from corral_gateway.wire.body import encode, get, read_fields
from corral_gateway.wire.dialect import Dialect
from corral_pool.probe import ProbeFailed


def json_response(content: object, dialect: Dialect = ollama.DIALECT) -> Response:
    return Response(encode(content), media_type=dialect.json_type.decode())


def discovery_routes(inventory: Inventory) -> APIRouter:
    router = APIRouter()

    @router.api_route("/", methods=["GET", "HEAD"])
    async def root() -> Response:
        return PlainTextResponse("Ollama is running")

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response({"version": listings.lowest_version(inventory.servers)})

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return json_response({"models": listings.tags(inventory.catalog.values())})

    @router.get("/api/ps")
    async def running() -> Response:
        return json_response({"models": listings.running(inventory.catalog.values())})

    @router.get("/v1/models")
    async def models() -> Response:
        data = [listings.openai_model(entry) for entry in listings.tags(inventory.catalog.values())]
        return json_response({"object": "list", "data": data}, openai.DIALECT)

    @router.post("/api/show")
    async def show(request: Request) -> Response:
        client: Client = request.scope["client_call"]
        fields = read_fields(await client.read_body(limits.MIB))
        model = get(fields, "model", str) or get(fields, "name", str)
        if not model:
            raise Refusal(400, "model is required")
        offer = await inventory.find(model)
        if not offer.targets:
            raise not_found(model)
        target, verbose = listings.representative(offer), bool(get(fields, "verbose", bool))
        answer = target.model.show
        # The verbose form holds the whole vocabulary, too much to keep for every model.
        if (answer is None or verbose) and (watcher := inventory.watcher_of(target.server)):
            try:
                answer = await watcher.probe.show(target.model.name, verbose=verbose)
            except ProbeFailed as failure:
                raise Refusal(503, f"server {target.server.title} failed: {failure}", retry_after=2) from None
        return json_response(answer)

    return router
