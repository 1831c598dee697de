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
from corral_gateway.client import Client
from corral_gateway.errors import Refusal
from corral_gateway.gateway import Gateway
from corral_gateway.injected import TheClient
from corral_gateway.sessions import schemas, turns, views
from corral_gateway.sessions.replies import SlowReply
from corral_gateway.sessions.store import Store
from corral_gateway.wire.body import read_fields

Body = TypeVar("Body", bound=BaseModel)

BODY_BYTES = 16 * limits.MIB


def is_chat_path(path: str) -> bool:
    return path in ("/v1/chat", "/v1/sessions") or path.startswith("/v1/sessions/")


def refuse_anonymous_listing(client: Client) -> None:
    """They all share one name, so only its id keeps a chat private."""
    if client.caller is ANONYMOUS and (client.scope["method"], client.path) == ("GET", "/v1/sessions"):
        raise Refusal(403, "listing chats needs an API key")


def storeless_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    own_version = version("corral")

    @router.get("/v1/health")
    async def health(client: TheClient) -> Response:
        servers = [*gateway.inventory.servers]
        up = [server for server in servers if server.health == "up"]
        is_whole = len(up) == len(servers) and not any(map(gateway.dispatcher.degraded, up))
        answer = schemas.Health(
            status="down" if not up else "ok" if is_whole else "degraded",
            version=own_version,
            servers=schemas.ServerCounts(up=len(up), total=len(servers)),
            models=len(gateway.inventory.offers_for(client.caller)),
        )
        return _json(answer, 200 if up else 503)

    @router.post("/v1/agent/run")
    async def agent_run(client: TheClient) -> Response:
        ask = await _read(gateway, client, schemas.AgentRequest)
        return SlowReply(client, partial(turns.run_once, gateway, client, ask), stream=ask.stream)

    return router


def chat_routes(gateway: Gateway, store: Store) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat")
    async def chat(client: TheClient) -> Response:
        ask = await _read(gateway, client, schemas.ChatRequest)
        return SlowReply(client, partial(turns.take_turn, gateway, store, client, ask), stream=ask.stream)

    @router.get("/v1/sessions")
    async def list_sessions(request: Request, client: TheClient) -> Response:
        refuse_anonymous_listing(client)
        query = request.query_params
        if unknown := sorted(query.keys() - {"limit", "cursor"}):
            raise Refusal(400, f"unknown parameter '{unknown[0][:80]}': paging takes limit and cursor")
        limit = query.get("limit", str(schemas.PAGE_SIZE))
        if not re.fullmatch(r"[0-9]{1,9}", limit) or not 1 <= int(limit) <= schemas.MAX_PAGE_SIZE:
            raise Refusal(400, f"limit must be a number from 1 to {schemas.MAX_PAGE_SIZE}")
        chats, cursor = await store.page(client.caller.name, int(limit), query.get("cursor") or None)
        return _json(schemas.SessionPage(sessions=[*map(views.head, chats)], next_cursor=cursor))

    async def shown(client: Client, session_id: str) -> schemas.Session:
        owner = client.caller.name
        return views.session(await store.get(owner, session_id), await store.messages(owner, session_id))

    @router.get("/v1/sessions/{id}")
    async def get_session(id: str, client: TheClient) -> Response:
        return _json(await shown(client, id))

    @router.patch("/v1/sessions/{id}")
    async def rename_session(id: str, client: TheClient) -> Response:
        patch = await _read(gateway, client, schemas.SessionPatch)
        await store.rename(client.caller.name, id, patch.title)
        return _json(await shown(client, id))

    @router.delete("/v1/sessions/{id}")
    async def delete_session(id: str, client: TheClient) -> Response:
        session = await shown(client, id)
        await store.delete(client.caller.name, id)
        return _json(session)

    @router.post("/v1/sessions/{id}/compact")
    async def compact_session(id: str, client: TheClient) -> Response:
        await _read(gateway, client, schemas.NoFields)
        return SlowReply(client, lambda _: turns.compact(gateway, store, client, id))

    return router


def _json(content: BaseModel, status: int = 200) -> Response:
    return Response(content.model_dump_json(), status, media_type="application/json")


async def _read(gateway: Gateway, client: Client, shape: type[Body]) -> Body:
    """Whatever the content type, as `curl -d` says it sends a form."""
    body = await client.read_body(min(BODY_BYTES, gateway.settings.max_body_bytes))
    body = body.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    read_fields(body)  # for its limits
    try:
        return shape.model_validate_json(body)
    except ValidationError as error:
        problems = []
        for problem in error.errors(include_input=False)[:5]:
            name = ".".join(map(str, problem["loc"]))[:80]
            known = {"extra_forbidden": f"unknown field '{name}'", "missing": f"field '{name}' is required"}
            place = f"field '{name}'" if name else "request body"
            problems.append(known.get(problem["type"], f"invalid {place}: {problem['msg']}"))
        raise Refusal(400, "; ".join(problems)) from None
