"""The routes by which clients find out what the pool has. Listings never wait for a server."""

from contextlib import aclosing

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from corral_gateway import limits
from corral_gateway.api.dependencies import Exchange
from corral_gateway.config.settings import Settings
from corral_gateway.errors import GatewayError, UnknownModel
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.offload import offload
from corral_gateway.inventory import listings
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.slices import in_slices
from corral_gateway.wire import anthropic, ollama, openai
from corral_gateway.wire.body import encode, get, named_model, read_fields
from corral_gateway.wire.dialect import Dialect
from corral_pool.probe import ProbeFailed, bare_show, probe_for


def json_response(content: object, dialect: Dialect = ollama.DIALECT) -> Response:
    return Response(encode(content), media_type=dialect.json_type.decode())


def discovery_routes(inventory: Inventory, dispatcher: Dispatcher, settings: Settings) -> APIRouter:
    router = APIRouter()

    async def listed_model(model: str, exchange: HttpExchange) -> ServedModel:
        served_model = await inventory.find(model, exchange.caller)
        if not served_model.described_by:
            raise UnknownModel(model)
        return served_model

    def current_context(model: str) -> int | None:
        """Looks the name up again, as servers may leave while a long listing is made."""
        served_model = inventory.lookup(model)
        return dispatcher.context_of(served_model) if served_model else None

    @router.api_route("/", methods=["GET", "HEAD"])
    async def root() -> Response:
        return PlainTextResponse("Ollama is running")

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response(
            {"version": settings.ollama_version or listings.lowest_version(inventory.servers)}
        )

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags(exchange: Exchange) -> Response:
        served_models = listings.newest_first(inventory.served_models_for(exchange.caller))
        entries = [listings.tag(each, current_context) async for each in in_slices(served_models)]
        return json_response({"models": entries})

    @router.get("/api/ps")
    async def running(exchange: Exchange) -> Response:
        return json_response({"models": listings.running(inventory.served_models_for(exchange.caller))})

    @router.get("/v1/models")
    async def models(exchange: Exchange) -> Response:
        served_models = listings.newest_first(inventory.served_models_for(exchange.caller))
        data = [listings.openai_model(served_model, served_model.name) for served_model in served_models]
        return json_response({"object": "list", "data": data}, openai.DIALECT)

    @router.get("/v1/models/{model:path}")
    async def model(model: str, exchange: Exchange) -> Response:
        return json_response(
            listings.openai_model(await listed_model(model, exchange), model), openai.DIALECT
        )

    @router.post("/api/show")
    async def show(exchange: Exchange) -> Response:
        fields = read_fields(await exchange.read_body(limits.MIB))
        served_model = await listed_model(named_model(fields), exchange)
        target, verbose = listings.representative(served_model), bool(get(fields, "verbose", bool))
        server, answer = target.server, target.model.show
        if not served_model.choices:  # there is no server to ask
            route = served_model.route
            answer = answer or bare_show(None, route.capabilities if route else ())
        # The verbose form holds the whole vocabulary, too much to keep for every model.
        elif answer is None or target.model.show_is_old or (verbose and server.is_ollama):
            try:
                async with aclosing(probe_for(server.endpoint, server.config)) as probe:
                    answer = await probe.show(target.model.name, verbose=verbose)
            except ProbeFailed as failure:
                raise GatewayError(503, f"server {server.title} failed: {failure}", retry_after=2) from None
        return json_response(listings.show(served_model, target, answer, dispatcher.context_of(served_model)))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(exchange: Exchange) -> Response:
        body = await exchange.read_body(settings.max_body_bytes)
        request = await offload(len(body), anthropic.MESSAGES.read, body, b"")
        await inventory.find(request.model, exchange.caller)
        return json_response(await offload(len(body), anthropic.token_count, request), anthropic.DIALECT)

    return router
