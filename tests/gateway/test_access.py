import json

import httpx
import pytest
from aiohttp import web

from corral_gateway.config.settings import CannotStart, read_token
from tests.gateway.pools import bearer, endpoint, key, key_of
from tests.lab.corral import COMMANDS
from tests.lab.processes import CommandError, run


def test_a_key_arrives_as_bearer_header_or_basic_password(fake, serve):
    server = fake()
    pool = serve(endpoint("a", server), key("ann"))
    assert pool.chat(headers=bearer("ann")).status_code == 200
    assert pool.chat(headers={"x-api-key": key_of("ann")}).status_code == 200
    assert pool.http.get("/api/tags", auth=("anyone", key_of("ann"))).status_code == 200
    assert pool.metric("corral_requests_total", key="ann", status="200") == 3
    assert not any(key_of("ann") in str(list(seen.headers.values())) for seen in server.seen)


def test_only_the_root_and_the_version_need_no_key(fake, serve):
    pool = serve(endpoint("a", fake()), key("ann"))
    assert [pool.http.get(path).status_code for path in ("/", "/api/version")] == [200, 200]
    assert pool.http.get("/api/version", headers=bearer("eve")).status_code == 401
    assert pool.http.head("/", headers=bearer("eve")).status_code == 401
    assert pool.http.get("/api/tags").status_code == 401
    assert pool.chat().status_code == pool.chat(headers=bearer("eve")).status_code == 401
    assert pool.chat(path="/v1/chat/completions").json()["error"]["type"] == "authentication_error"


def test_deleting_the_last_key_does_not_open_the_gateway(fake, serve):
    server = fake()
    pool = serve(endpoint("a", server), key("ann"))
    pool.change(endpoint("a", server))
    assert pool.chat().status_code == pool.chat(headers=bearer("ann")).status_code == 401


def test_status_needs_an_admin_key(fake, serve):
    pool = serve(endpoint("a", fake()), key("ann"), key("root", admin="true"))
    callers = ({}, bearer("ann"), bearer("root"))
    assert [pool.http.get(f"{pool.admin_url}/status", headers=h).status_code for h in callers] == [
        401,
        403,
        200,
    ]


def test_an_open_gateway_refuses_the_hosts_and_origins_that_ollama_refuses(ollama, serve):
    pool = serve(endpoint("a", ollama))
    hosts = [
        "gw.example.com",
        "ollama",
        "ollama.ns.svc",
        "8.8.8.8",
        "10.1.2.3:80",
        "x.local",
        "x.internal",
        "[::1]:1",
        "LOCALHOST",
    ]
    origins = [
        "https://chat.example.com",
        "http://192.168.1.2",
        "null",
        "chrome-extension://x",
        "http://localhost.evil.com",
    ]
    origins += ["http://localhost:3000", "http://127.0.0.1", "app://x", "vscode-webview://x"]
    for headers in [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in origins]:
        real = httpx.get(f"{ollama.url}/api/version", headers=headers, trust_env=False)
        assert pool.http.get("/api/version", headers=headers).status_code == real.status_code, headers


def test_a_key_works_behind_any_host_name_and_gets_no_cors_header(fake, serve):
    pool = serve(endpoint("a", fake()), key("ann"))
    reply = pool.chat(
        headers=bearer("ann") | {"Host": "gw.example.com", "Origin": "https://chat.example.com"}
    )
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers


def test_a_public_address_needs_a_key_to_start(fake, tmp_path):
    with pytest.raises(CommandError) as refused:
        run([COMMANDS / "corral", "serve", "--endpoint", fake().url, "--host", "0.0.0.0"], cwd=tmp_path)
    assert "OLLAMA_AGENT_TOKEN=" in refused.value.stderr and "--allow-anonymous" in refused.value.stderr


def test_allow_anonymous_admits_no_key_but_not_a_wrong_one(fake, serve):
    pool = serve(endpoint("a", fake()), args=["--allow-anonymous"], env={"OLLAMA_AGENT_TOKEN": key_of("own")})
    assert [pool.chat(headers=h).status_code for h in ({}, bearer("own"), bearer("eve"))] == [200, 200, 401]


def test_the_config_file_adds_a_key(fake, serve, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"api": {"auth_token": key_of("own")}}), encoding="utf-8-sig")
    pool = serve(endpoint("a", fake()), args=["--config", config])
    assert [pool.chat(headers=h).status_code for h in ({}, bearer("own"))] == [401, 200]


@pytest.mark.parametrize(
    "text",
    [
        '{"api": {"auth_tokn": "k"}}',
        '{"auth_token": "k"}',
        '{"api": {"auth_token": 5}}',
        '{"api":',
        '{"api": {"auth_token": "k", "x": 1}}',
    ],
)
def test_a_mistake_in_the_config_file_never_leaves_the_gateway_open(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(CannotStart, match=r"config\.json"):
        read_token(None)


def test_a_401_that_comes_late_has_its_challenge_too(fake, serve):
    manifests = endpoint("a", fake()), key("bob")
    pool = serve(*manifests, key("ann"))

    def slow_body():
        yield b'{"model": "m",'
        pool.change(*manifests)
        yield b'"input": "Hi"}'

    reply = pool.http.post("/v1/agent/run", content=slow_body(), headers=bearer("ann"))
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_a_remotes_401_for_a_pull_has_its_challenge_too(fake, serve):
    async def refuse_pulls(request):
        return (
            web.json_response({"error": "unauthorized"}, status=401) if request.path == "/api/pull" else None
        )

    pool = serve(endpoint("remote", fake(intercept=refuse_pulls), auth={"forwardClient": True}))
    reply = pool.http.post("/api/pull", json={"model": "m"}, headers={"Authorization": "Bearer theirs"})
    assert (reply.status_code, reply.headers.get("www-authenticate")) == (401, "Bearer")
