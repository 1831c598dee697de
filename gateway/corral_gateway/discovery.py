"""The routes by which clients find out what the pool has. Listings never wait for a server."""

from contextlib import aclosing

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from corral_gateway import limits
from corral_gateway.client import Client
from corral_gateway.config.settings import Settings
from corral_gateway.errors import Refusal
from corral_gateway.injected import TheClient
from corral_gateway.inventory import listings
from corral_gateway.inventory.catalog import Offer
from corral_gateway.inventory.inventory import Inventory, not_found
from corral_gateway.wire import anthropic, ollama, openai
from corral_gateway.wire.body import encode, get, named_model, read_fields
from corral_gateway.wire.dialect import Dialect
from corral_pool.probe import ProbeFailed, probe_for


def json_response(content: object, dialect: Dialect = ollama.DIALECT) -> Response:
    return Response(encode(content), media_type=dialect.json_type.decode())


def discovery_routes(inventory: Inventory, settings: Settings) -> APIRouter:
    router = APIRouter()

    async def listed_offer(model: str, client: Client) -> Offer:
        offer = await inventory.find(model, client.caller)
        if not offer.choices:
            raise not_found(model)
        return offer

    @router.api_route("/", methods=["GET", "HEAD"])
    async def root() -> Response:
        return PlainTextResponse("Ollama is running")

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response(
            {"version": settings.ollama_version or listings.lowest_version(inventory.servers)}
        )

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags(client: TheClient) -> Response:
        return json_response({"models": listings.tags(inventory.offers_for(client.caller))})

    @router.get("/api/ps")
    async def running(client: TheClient) -> Response:
        return json_response({"models": listings.running(inventory.offers_for(client.caller))})

    @router.get("/v1/models")
    async def models(client: TheClient) -> Response:
        offers = listings.newest_first(inventory.offers_for(client.caller))
        data = [listings.openai_model(offer, offer.name) for offer in offers]
        return json_response({"object": "list", "data": data}, openai.DIALECT)

    @router.get("/v1/models/{model:path}")
    async def model(model: str, client: TheClient) -> Response:
        return json_response(listings.openai_model(await listed_offer(model, client), model), openai.DIALECT)

    @router.post("/api/show")
    async def show(client: TheClient) -> Response:
        fields = read_fields(await client.read_body(limits.MIB))
        offer = await listed_offer(named_model(fields), client)
        target, verbose = listings.representative(offer), bool(get(fields, "verbose", bool))
        server, answer = target.server, target.model.show
        # The verbose form holds the whole vocabulary, too much to keep for every model.
        if answer is None or (verbose and server.is_ollama):
            try:
                async with aclosing(probe_for(server.endpoint, server.config)) as probe:
                    answer = await probe.show(target.model.name, verbose=verbose)
            except ProbeFailed as failure:
                raise Refusal(503, f"server {server.title} failed: {failure}", retry_after=2) from None
        return json_response(listings.show(offer, target, answer))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(client: TheClient) -> Response:
        ask = anthropic.MESSAGES.read(await client.read_body(settings.max_body_bytes), b"")
        await inventory.find(ask.model, client.caller)
        return json_response(anthropic.token_count(ask), anthropic.DIALECT)

    return router
