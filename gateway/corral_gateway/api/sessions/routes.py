"""The chat routes, and the two beside them that need no store."""

import codecs
import re
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from corral_gateway import limits
from corral_gateway.access.keys import ANONYMOUS
from corral_gateway.api.dependencies import Exchange
from corral_gateway.api.sessions import schemas, turns, views
from corral_gateway.api.sessions.chat_model import ChatModels
from corral_gateway.api.sessions.replies import SlowReply
from corral_gateway.api.sessions.store import Store
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.offload import offload
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.wire.body import read_fields
from corral_gateway.wire.slices import SLICE_BYTES

Body = TypeVar("Body", bound=BaseModel)

BODY_BYTES = 16 * limits.MIB
# The routes of `chat_routes`, which a gateway with no store forwards.
CHAT_PATHS = ("/v1/chat", "/v1/sessions", "/v1/sessions/{id}", "/v1/sessions/{id}/compact")


def is_chat_path(path: str) -> bool:
    return path in ("/v1/chat", "/v1/sessions") or path.startswith("/v1/sessions/")


def refuse_anonymous_listing(exchange: HttpExchange) -> None:
    """Refuses callers with no key. They all share one name, so only its id keeps a chat private."""
    if exchange.caller is ANONYMOUS and (exchange.scope["method"], exchange.path) == ("GET", "/v1/sessions"):
        raise GatewayError(403, "listing chats needs an API key")


def health_routes(inventory: Inventory, dispatcher: Dispatcher, store: Store | None) -> APIRouter:
    router = APIRouter()
    own_version = version("corral")

    @router.get("/v1/health")
    async def health(exchange: Exchange) -> Response:
        servers = [server for server in inventory.servers if not server.same_as]
        up = [server for server in servers if server.health == "up"]
        problem = store.problem if store else None
        is_whole = len(up) == len(servers) and not any(map(dispatcher.degraded, up)) and not problem
        on_demand = any(served_model.on_demand for served_model in inventory.catalog.values())
        takes_requests = on_demand or any(server.takes_requests for server in inventory.servers)
        answer = schemas.Health(
            status="down" if not (up or on_demand) else "ok" if is_whole and takes_requests else "degraded",
            version=own_version,
            servers=schemas.ServerCounts(up=len(up), total=len(servers)),
            models=len(inventory.served_models_for(exchange.caller)),
            store_problem=problem,
        )
        return _json(answer, 200 if up or on_demand else 503)

    return router


def agent_routes(models: ChatModels, body_limit: int) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/agent/run")
    async def agent_run(exchange: Exchange) -> Response:
        request = await _read(exchange, body_limit, schemas.AgentRequest)
        return SlowReply(exchange, partial(turns.run_once, models, exchange, request), stream=request.stream)

    return router


def chat_routes(models: ChatModels, store: Store, body_limit: int) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat")
    async def chat(exchange: Exchange) -> Response:
        request = await _read(exchange, body_limit, schemas.ChatRequest)
        return SlowReply(
            exchange, partial(turns.take_turn, models, store, exchange, request), stream=request.stream
        )

    @router.get("/v1/sessions")
    async def list_sessions(request: Request, exchange: Exchange) -> Response:
        refuse_anonymous_listing(exchange)
        query = request.query_params
        if unknown := sorted(query.keys() - {"limit", "cursor"}):
            raise GatewayError(400, f"unknown parameter '{unknown[0][:80]}': paging takes limit and cursor")
        limit = query.get("limit", str(schemas.PAGE_SIZE))
        if not re.fullmatch(r"[0-9]{1,9}", limit) or not 1 <= int(limit) <= schemas.MAX_PAGE_SIZE:
            raise GatewayError(400, f"limit must be a number from 1 to {schemas.MAX_PAGE_SIZE}")
        chats, cursor = await store.page(exchange.caller.name, int(limit), query.get("cursor") or None)
        return _json(schemas.SessionPage(sessions=[*map(views.head, chats)], next_cursor=cursor))

    async def shown(exchange: HttpExchange, session_id: str) -> schemas.Session:
        owner = exchange.caller.name
        return views.session(await store.get(owner, session_id), await store.messages(owner, session_id))

    @router.get("/v1/sessions/{id}")
    async def get_session(id: str, exchange: Exchange) -> Response:
        return _json(await shown(exchange, id))

    @router.patch("/v1/sessions/{id}")
    async def rename_session(id: str, exchange: Exchange) -> Response:
        patch = await _read(exchange, body_limit, schemas.SessionPatch)
        await store.rename(exchange.caller.name, id, patch.title)
        return _json(await shown(exchange, id))

    @router.delete("/v1/sessions/{id}")
    async def delete_session(id: str, exchange: Exchange) -> Response:
        session = await shown(exchange, id)
        await store.delete(exchange.caller.name, id)
        return _json(session)

    @router.post("/v1/sessions/{id}/compact")
    async def compact_session(id: str, exchange: Exchange) -> Response:
        await _read(exchange, body_limit, schemas.NoFields)
        return SlowReply(exchange, lambda _: turns.compact(models, store, exchange, id))

    return router


def _json(content: BaseModel, status: int = 200) -> Response:
    return Response(content.model_dump_json(), status, media_type="application/json")


async def _read(exchange: HttpExchange, limit: int, schema: type[Body]) -> Body:
    """Reads the body as JSON whatever its content type, as `curl -d` says it sends a form."""
    body = await exchange.read_body(min(BODY_BYTES, limit))
    return await offload(len(body), _validated, body, schema)


def _validated(body: bytes, schema: type[Body]) -> Body:
    body = body.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    for name, value in read_fields(body).items():  # which has the limits on JSON
        # No field is a list or an object, but pydantic would build all of a large one before refusing it.
        if len(value) > SLICE_BYTES and memoryview(value)[0] in b"[{":
            raise GatewayError(400, f"invalid field '{name[:80]}': it cannot be a list or an object")
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        problems = []
        for problem in error.errors(include_input=False)[:5]:
            name = ".".join(map(str, problem["loc"]))[:80]
            known = {"extra_forbidden": f"unknown field '{name}'", "missing": f"field '{name}' is required"}
            place = f"field '{name}'" if name else "request body"
            problems.append(known.get(problem["type"], f"invalid {place}: {problem['msg']}"))
        raise GatewayError(400, "; ".join(problems)) from None
