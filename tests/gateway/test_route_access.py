"""Who may call each route of both ports. A route with no row here fails the first test."""

import pytest
from aiohttp import web
from fastapi.routing import iter_route_contexts

from corral_gateway.app.admin_app import AdminApp
from corral_gateway.app.client_app import ClientApp
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.settings import Settings
from corral_gateway.wire.operations import OPERATIONS
from tests.gateway.pools import HELLO, Pool, bearer, endpoint, key
from tests.lab.fake_ollama import FakeOllama
from tests.lab.fake_ollama.profiles import OPTIONAL_ROUTES

# Statuses for: no key, a wrong key, a limited key, an admin key.
# The limited key may not use the model "other", and has spent its quota.
PUBLIC = (200, 200, 200, 200)
OPEN = (200, 401, 200, 200)
ANY_KEY = (401, 401, 200, 200)
METERED = (401, 401, 429, 200)
HIDDEN = (401, 401, 404, 200)  # a model or a chat that is not the limited key's


def admin_only(status=200):
    return (401, 401, 403, status)


CHAT = {"json": {"model": "m", "messages": HELLO, "max_tokens": 5}}
PROMPT = {"json": {"model": "m", "prompt": "Hi"}}
INPUT = {"json": {"model": "m", "input": "Hello"}}
OTHER = {"json": {"model": "other", "messages": HELLO}}
AUDIO = {"data": {"model": "m"}, "files": {"file": ("a.wav", b"RIFF")}}
# The fake has no answer for these. 418 shows that the request reached it.
REACHED = 418
UNANSWERED = {
    "/api/pull",
    "/api/embeddings",
    "/v1/audio/transcriptions",
    *OPTIONAL_ROUTES,
}
METERED_UNANSWERED = (401, 401, 429, REACHED)

CLIENT_PORT = {
    "GET /": (OPEN, {}),
    "HEAD /": (OPEN, {}),
    "GET /api/version": (OPEN, {}),
    "HEAD /api/version": (OPEN, {}),
    "GET /api": (OPEN, {}),
    "GET /api/openapi.yaml": (OPEN, {}),
    "GET /api/tags": (ANY_KEY, {}),
    "HEAD /api/tags": (ANY_KEY, {}),
    "GET /api/ps": (ANY_KEY, {}),
    "GET /v1/models": (ANY_KEY, {}),
    "GET /v1/health": (ANY_KEY, {}),
    "GET /v1/usage": (ANY_KEY, {}),
    "GET /v1/models/{model}": (HIDDEN, {}),
    "POST /api/show": (HIDDEN, OTHER),
    "POST /v1/messages/count_tokens": (HIDDEN, OTHER),
    "POST /api/chat": (METERED, CHAT),
    "POST /api/generate": (METERED, PROMPT),
    "POST /api/embed": (METERED, INPUT),
    "POST /api/embeddings": (METERED_UNANSWERED, PROMPT),
    "POST /v1/chat/completions": (METERED, CHAT),
    "POST /v1/completions": (METERED, PROMPT),
    "POST /v1/embeddings": (METERED, INPUT),
    "POST /v1/responses": (METERED, INPUT),
    "POST /v1/messages": (METERED, CHAT),
    "POST /v1/audio/transcriptions": (METERED_UNANSWERED, AUDIO),
    "POST /v1/audio/translations": (METERED_UNANSWERED, AUDIO),
    "POST /v1/audio/speech": (METERED_UNANSWERED, INPUT),
    "POST /v1/images/generations": (METERED_UNANSWERED, PROMPT),
    "POST /v1/images/edits": (METERED_UNANSWERED, PROMPT),
    "POST /v1/responses/compact": (METERED_UNANSWERED, INPUT),
    "POST /v1/systemone": (METERED_UNANSWERED, INPUT),
    "POST /v1/chat": (METERED, INPUT),
    "POST /v1/agent/run": (METERED, INPUT),
    "GET /v1/sessions": (ANY_KEY, {}),
    "GET /v1/sessions/{id}": (HIDDEN, {}),
    "PATCH /v1/sessions/{id}": (HIDDEN, {"json": {"title": "New"}}),
    "DELETE /v1/sessions/{id}": (HIDDEN, {}),
    "POST /v1/sessions/{id}/compact": (HIDDEN, {}),
    "POST /api/pull": (admin_only(REACHED), OTHER),  # any key may pull a served model that it may use
    # An admin gets as far as the complaint about the empty body.
    "POST /api/create": (admin_only(400), {"json": {}}),
    "POST /api/copy": (admin_only(400), {"json": {}}),
    "DELETE /api/delete": (admin_only(400), {"json": {}}),
    "POST /api/push": (admin_only(501), {}),
    "HEAD /api/blobs/{digest}": (admin_only(404), {}),
    "POST /api/blobs/{digest}": (admin_only(400), {}),  # the digest is not the empty body's
}
ADMIN_PORT = {
    "GET /": (PUBLIC, {}),  # the page holds no data
    "GET /livez": (PUBLIC, {}),
    "GET /readyz": (PUBLIC, {}),
    "GET /metrics": (PUBLIC, {}),
    "GET /status": (admin_only(), {}),
    "GET /usage": (admin_only(), {}),
    "GET /keys": (admin_only(), {}),
    "PUT /config": ((403, 403, 403, 403), {}),  # only the seal key opens it
}


def routes_of(app):
    return {f"{method} {r.path_format}" for r in iter_route_contexts(app.routes) for method in r.methods}


async def test_every_route_has_a_row(tmp_path):
    gateway = Gateway(Settings(endpoints=("http://127.0.0.1:1",), database=f"sqlite:///{tmp_path}/chats.db"))
    client, admin = routes_of(ClientApp(gateway)), routes_of(AdminApp(gateway, lambda: False))
    await gateway.aclose()
    assert client | {f"POST {path}" for path in OPERATIONS} == CLIENT_PORT.keys()
    assert admin == ADMIN_PORT.keys()


class Teapot(FakeOllama):
    def _show(self, name):
        return super()._show(name) | {"capabilities": ["completion", "audio", "image"]}

    async def _run(self, request, seen):
        if seen.path in UNANSWERED:
            return web.json_response({"error": "reached"}, status=REACHED)
        return await super()._run(request, seen)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    keys = key("boss", admin="true"), key("limited", models="m", tokensPerMinute="1")
    with Teapot(models=["m:latest", "other:latest"], loaded=["m:latest"]) as server:
        home = tmp_path_factory.mktemp("routes")
        with Pool(home, [endpoint("a", server), *keys], "--allow-delete", sessions=True) as pool:
            # A debt of 13 tokens, which takes as many minutes to repay.
            assert pool.chat(headers=bearer("limited")).status_code == 200
            pool.server = server
            yield pool


@pytest.mark.parametrize(
    "route, is_admin", [*((each, False) for each in CLIENT_PORT), *((each, True) for each in ADMIN_PORT)]
)
def test_a_route_admits_whom_its_row_says(pool, route, is_admin):
    expected, request = (ADMIN_PORT if is_admin else CLIENT_PORT)[route]
    method, path = route.split()
    chat = pool.http.post("/v1/chat", headers=bearer("boss"), **INPUT).json() if "{id}" in path else {}
    url = pool.admin_url if is_admin else pool.url
    url += path.format(model="other", digest="sha256:" + "0" * 64, id=chat.get("session_id"))

    seen = len(pool.server.seen)
    replies = [
        pool.http.request(method, url, headers=h, **request) for h in ({}, bearer("x"), bearer("limited"))
    ]
    assert len(pool.server.seen) == seen
    replies.append(pool.http.request(method, url, headers=bearer("boss"), **request))
    assert tuple(reply.status_code for reply in replies) == expected, [reply.text[:200] for reply in replies]

    scheme = "Basic" if is_admin else "Bearer"
    assert all(r.headers["www-authenticate"].startswith(scheme) for r in replies if r.status_code == 401)
    if (over := replies[2]).status_code == 429:
        assert 60 < int(over.headers["retry-after"]) <= 14 * 60
        assert over.headers["x-ratelimit-limit-tokens"] == "1"
        assert over.headers["x-ratelimit-remaining-tokens"] == "0"
        error = over.json()["error"]
        if path.startswith("/v1/"):
            assert error["type"] == "rate_limit_error"
            assert over.json().get("type") == ("error" if path == "/v1/messages" else None)
            error = error["message"]
        assert error == "this key is limited to 1 tokens a minute"
