"""What a server sees of a client, and how the gateway proves itself to a server."""

import base64

import pytest
from aiohttp import web

from tests.gateway.pools import HELLO, bearer, endpoint, key, key_of, route, secret
from tests.lab.certificates import Authority
from tests.lab.processes import wait_for

REMOTE = {"Authorization": "Bearer remote-token"}


async def _needs_token(request):
    if request.headers.get("Authorization") != REMOTE["Authorization"]:
        return web.json_response({"error": "unauthorized"}, status=401)
    return None


def test_a_token_a_private_ca_and_a_path_prefix(fake, serve):
    authority = Authority()
    server = fake(tls=authority.server_context(), intercept=_needs_token)
    secrets = secret("s", "upstream", token="remote-token", **{"ca.crt": authority.pem})
    auth = {"secretRef": {"name": "s", "key": "token"}}
    tls = {"caSecretRef": {"name": "s", "key": "ca.crt"}}
    pool = serve(secrets, endpoint("a", f"{server.url}/llm/", auth=auth, tls=tls))
    assert pool.chat(headers={"Authorization": "Bearer mine"}).status_code == 200
    assert server.seen[0].path == "/llm/api/chat"

    pool.change(secrets, endpoint("a", server, auth=auth))
    pool.wait_until_up("a", False)
    error = pool.chat().json()["error"]
    assert "certificate is not trusted" in error
    assert "waiting" not in error


@pytest.mark.parametrize(
    ("form", "entry", "header", "value"),
    [
        ({"scheme": "Basic"}, "me:pä:ss", "Authorization", "Basic bWU6cMOkOnNz"),
        ({"header": "api-key"}, "remote-token", "Api-Key", "remote-token"),
        ({"header": "X-Auth", "scheme": "Bearer"}, "remote-token", "X-Auth", "Bearer remote-token"),
    ],
)
def test_other_forms_of_a_credential(fake, serve, form, entry, header, value):
    async def guard(request):
        sent = {name: request.headers.getall(name, []) for name in ("Authorization", header)}
        if sent != {"Authorization": [], header: [value]}:
            return web.json_response({"error": f"refused {sent}"}, status=401)
        return None

    server, token = fake(intercept=guard), secret("s", "upstream", token=entry)
    auth = {"secretRef": {"name": "s"}}
    pool = serve(token, endpoint("a", server, auth=auth | form))
    assert pool.chat(headers={"Authorization": "Bearer mine", "api-key": "mine"}).status_code == 200
    assert pool.http.post("/api/show", json={"model": "m", "verbose": True}).status_code == 200

    pool.change(token, endpoint("a", server, auth=auth | form | {"header": "other"}))
    pool.wait_until_up("a", False)
    said = pool.chat().text + pool.http.get(f"{pool.admin_url}/status").text + pool.metrics() + pool.log()
    assert "answered 401" in said
    assert "after waiting" not in said
    assert entry not in said
    assert value.split()[-1] not in said


def test_a_clients_credential_replaces_one_in_another_header(fake, serve):
    server, auth = fake(), {"secretRef": {"name": "s"}, "header": "api-key", "forwardClient": True}
    pool = serve(secret("s", "upstream", token="ours"), endpoint("a", server, auth=auth))
    assert pool.chat().is_success
    assert pool.chat(headers=REMOTE).is_success
    sent = [(seen.headers.get("api-key"), seen.headers.get("Authorization")) for seen in server.seen]
    assert sent == [("ours", None), (None, REMOTE["Authorization"])]


def test_each_kind_of_openai_url_is_served(fake, serve):
    complete = ("/v1", "/v3", "/v1beta/openai", "/api/paas/v4", "/openai/v1", "/team/v2/v1")
    roots = {path: path for path in complete} | {"/v3/": "/v3"}
    roots |= {path: f"{path}/v1" for path in ("", "/llm", "/v2/llm", "/team/v2", "/v2/openai")}

    def only_under(root, model):
        async def answer(request):
            if request.path == f"{root}/models":
                return web.json_response({"data": [{"id": model}]})
            if request.path == f"{root}/chat/completions":
                choice = {
                    "index": 0,
                    "message": {"role": "assistant", "content": root},
                    "finish_reason": "stop",
                }
                return web.json_response({"choices": [choice]})
            return web.Response(status=404)

        return fake(intercept=answer).url

    cases = {f"m{number}": case for number, case in enumerate(roots.items())}
    pool = serve(
        *(endpoint(m, only_under(root, m) + path, protocol="OpenAI") for m, (path, root) in cases.items())
    )
    wait_for(lambda: pool.metric("corral_endpoint_up") == len(cases), "every server")
    for model, (_, root) in cases.items():
        assert pool.chat(model, "/v1/chat/completions").json()["choices"][0]["message"]["content"] == root
        assert pool.chat(model, stream=False).json()["message"]["content"] == root


def test_a_remote_that_refuses_our_probes_serves_the_clients_credential(fake, serve):
    server = fake(intercept=_needs_token)
    pool = serve(endpoint("remote", server, auth={"forwardClient": True}), route("chat", "m"), key("ann"))
    ours = {"x-api-key": key_of("ann")}
    assert [pool.chat(name, headers=ours | REMOTE).status_code for name in ("m", "chat")] == [200, 200]
    assert pool.chat(headers=ours | {"Authorization": "Bearer wrong"}).status_code == 401
    assert pool.metric("corral_endpoint_up") == 1


def test_a_header_that_holds_a_corral_key_never_goes_upstream(fake, serve):
    server = fake()
    pool = serve(endpoint("a", server, auth={"forwardClient": True}), key("ann"), key("bob"))
    basic = "Basic " + base64.b64encode(f"me:{key_of('ann')}".encode()).decode()
    ours = {"x-api-key": key_of("ann")}
    for headers in (
        bearer("ann"),
        ours | bearer("ann"),
        ours | bearer("bob"),
        ours | {"Authorization": basic},
    ):
        assert pool.chat(headers=headers).status_code == 200
    assert pool.chat(path=f"/k/{key_of('ann')}/api/chat", headers=bearer("ann")).status_code == 200
    assert [{"authorization", "x-api-key"} & set(map(str.lower, s.headers)) for s in server.seen] == [
        set()
    ] * 5
    assert key_of("ann") not in pool.log()


def test_browser_and_hop_by_hop_headers_stay_with_us(fake, serve):
    server = fake()
    pool = serve(
        endpoint("a", server),
        args=["--allow-host", "llm.example.com", "--allow-origin", "https://chat.example.com"],
    )
    browser = {"Host": "llm.example.com", "Origin": "https://chat.example.com"}
    reply = pool.chat(
        headers=browser | REMOTE | {"Cookie": "a=b", "TE": "trailers", "Proxy-Authorization": "x"}
    )
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, browser["Origin"])
    assert set(map(str.lower, server.seen[0].headers)) == {"host", "content-type", "content-length"}
    assert server.seen[0].headers["Host"] == f"127.0.0.1:{server.port}"

    preflight = pool.http.options(
        "/api/chat", headers=browser | {"Access-Control-Request-Headers": "x-api-key"}
    )
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "x-api-key")
    assert pool.chat(headers=browser | {"Origin": "https://other.example.com"}).status_code == 403
    assert pool.chat(headers={"Host": "other.example.com"}).status_code == 403


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_is_not_followed(fake, serve, status):
    elsewhere = fake()

    async def redirect(request):
        if request.path == "/api/chat":
            return web.Response(status=status, headers={"Location": f"{elsewhere.url}/api/chat"})
        return None

    pool = serve(endpoint("a", fake(intercept=redirect)))
    assert pool.http.post("/api/chat", json={"model": "m", "messages": HELLO}).status_code == 502
    assert not elsewhere.seen
