import json
import socket
import time

import ollama as ollama_sdk
import openai
import pytest
from aiohttp import web

from tests.gateway.pools import HELLO, endpoint, lines, route, secret, served_by
from tests.lab.fake_ollama import PROMPT_TOKENS, Script
from tests.lab.processes import wait_for

V1 = "/v1/chat/completions"


def send_raw(pool, **fields):
    body = json.dumps({"model": "m", "messages": HELLO, **fields}).encode()
    connection = socket.create_connection(("127.0.0.1", pool.port))
    connection.sendall(
        b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )
    return connection


def test_a_server_with_the_model_loaded_is_preferred(fake, serve):
    pool = serve(endpoint("a", fake()), endpoint("b", fake(loaded=["m:latest"])), endpoint("c", fake()))
    assert {served_by(pool.chat()) for _ in range(5)} == {"b"}


def test_a_model_goes_to_the_one_server_that_has_it(fake, serve):
    pool = serve(endpoint("a", fake()), endpoint("b", fake(models=["m:latest", "rare:7b"])))
    assert served_by(pool.chat("rare:7b")) == "b"
    assert [model["name"] for model in pool.http.get("/api/tags").json()["models"]] == ["m:latest", "rare:7b"]


@pytest.mark.parametrize(
    "failure",
    [
        Script(status=500),
        Script(status=429),
        Script(status=404),
        Script(tokens=0, ending="cut"),
        Script(tokens=0, ending="error"),
    ],
    ids=lambda script: f"{script.status}-{script.ending}",
)
def test_a_failure_before_the_first_byte_moves_the_request(fake, serve, failure):
    bad = fake(loaded=["m:latest"], script=failure)
    pool = serve(endpoint("bad", bad), endpoint("good", fake()))
    reply = pool.chat()
    assert (served_by(reply), lines(reply)[-1]["done"], len(bad.seen)) == ("good", True, 1)
    assert pool.metric("corral_tokens_total", type="prompt") == PROMPT_TOKENS


def test_a_client_error_is_passed_on_and_not_retried(fake, serve):
    servers = [fake(script=Script(status=400, error="bad options")) for _ in range(2)]
    pool = serve(endpoint("a", servers[0]), endpoint("b", servers[1]))
    reply = pool.chat()
    assert (reply.status_code, reply.json()) == (400, {"error": "bad options"})
    assert sum(len(server.seen) for server in servers) == 1
    assert pool.metric("corral_tokens_total") == 0


def test_a_host_that_is_down_keeps_its_models_and_comes_back(fake, serve):
    server = fake()
    pool = serve(endpoint("gpu", server, optional=True), endpoint("other", fake(models=["x:latest"])))
    server.stop()
    assert pool.chat().status_code == 503
    pool.wait_until_up("gpu", False)
    reply = pool.chat()
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "2")
    assert "is down" in reply.json()["error"] and "connection refused" in reply.json()["error"]
    assert "m:latest" in pool.http.get("/api/tags").text
    assert pool.http.post("/api/show", json={"model": "m"}).json()["capabilities"] == ["completion"]
    server.start()
    pool.wait_until_up("gpu")
    assert pool.chat().status_code == 200


def test_a_stream_passes_chunk_by_chunk(fake, serve):
    pool = serve(endpoint("a", fake(script=Script(tokens=1, ending="hang"))))
    with pool.stream() as reply:
        assert json.loads(next(reply.iter_lines()))["message"]["content"] == "t0 "


def test_a_client_that_does_not_read_slows_the_server(fake, serve):
    server = fake(script=Script(tokens=20_000, text=lambda number: "x" * 20_000))
    pool = serve(endpoint("a", server))
    with send_raw(pool):
        wait_for(lambda: server.seen and server.seen[0].sent_tokens, "the stream")

        def stalled():
            before = server.seen[0].sent_tokens
            time.sleep(0.5)
            return server.seen[0].sent_tokens == before

        wait_for(stalled, "the stream to stall")
        assert server.seen[0].sent_tokens < 2000


@pytest.mark.parametrize(
    ("script", "stream"),
    [(Script(delay=600), True), (Script(ending="hang"), True), (Script(delay=600), False)],
    ids=["waiting", "streaming", "plain"],
)
def test_a_client_that_leaves_closes_its_upstream_call(fake, serve, script, stream):
    server = fake(script=script)
    pool = serve(endpoint("a", server))
    with send_raw(pool, stream=stream) as connection:
        wait_for(lambda: server.seen, "the request")
        assert pool.metric("corral_inflight_requests") == 1
        if not script.delay:
            connection.recv(1)
    wait_for(lambda: not server.seen[0].open, "the upstream call to close")
    assert pool.metric("corral_inflight_requests") == 0
    assert pool.metric("corral_requests_total", status="499") == 1
    assert pool.metric("corral_tokens_total", source="estimated") == pool.metric("corral_tokens_total") > 0


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
@pytest.mark.parametrize("ending", ["cut", "silent", "error"])
def test_a_stream_that_ends_early_makes_the_sdks_raise(fake, serve, ending, protocol):
    pool = serve(endpoint("a", fake(script=Script(tokens=20, ending=ending)), protocol=protocol))
    with pytest.raises(ollama_sdk.ResponseError):
        list(ollama_sdk.Client(pool.url).chat("m", HELLO, stream=True))
    with pytest.raises(openai.APIError):
        list(
            openai.OpenAI(base_url=f"{pool.url}/v1", api_key="-").chat.completions.create(
                model="m", messages=HELLO, stream=True
            )
        )
    assert pool.metric("corral_tokens_total", type="completion", source="estimated") == 40
    assert pool.metric("corral_requests_total", status="502") == 2


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
def test_a_v1_stream_is_counted_and_shows_usage_only_if_asked(fake, serve, protocol):
    pool = serve(endpoint("a", fake(), protocol=protocol))
    assert "usage" not in pool.chat(path=V1, stream=True).text
    assert pool.chat(path=V1, stream=True, stream_options={"include_usage": True}).text.count('"usage"') == 1
    assert pool.metric("corral_tokens_total", type="completion", source="reported") == 6
    assert pool.metric("corral_time_to_first_token_seconds_count") == 2


def test_replies_echo_a_route_or_alias_as_the_client_spelled_it(fake, serve):
    server = fake()
    pool = serve(endpoint("a", server), route("chat", "m", aliases=["gpt-4o-mini"]))
    for name in ("chat", "chat:latest", "CHAT", "library/chat", "gpt-4o-mini", "m", "M:Latest"):
        assert {line["model"] for line in lines(pool.chat(name))} == {name}
        assert pool.chat(name, path=V1).json()["model"] == name
    assert {seen.body["model"] for seen in server.seen} == {"m", "m:latest"}
    listed = [model["id"] for model in pool.http.get("/v1/models").json()["data"]]
    assert listed == ["chat:latest", "gpt-4o-mini:latest", "m:latest"]


def test_only_the_endpoints_own_credential_goes_upstream(fake, serve):
    server = fake()
    auth = {"secretRef": {"name": "remote", "key": "token"}}
    pool = serve(endpoint("a", server, auth=auth), secret("remote", "upstream", token="upstream-token\n"))
    pool.chat(headers={"Authorization": "Bearer mine", "Cookie": "a=b", "Origin": "http://localhost"})
    headers = server.seen[0].headers
    assert headers["Authorization"] == "Bearer upstream-token"
    assert headers["Host"] == f"127.0.0.1:{server.port}"
    assert "Cookie" not in headers and "Origin" not in headers


def test_errors_have_the_dialects_shape_and_add_no_series_of_the_clients(fake, serve):
    pool = serve(endpoint("a", fake()))
    assert pool.chat("absent").json() == {"error": "model 'absent' not found"}
    assert pool.chat("absent", path=V1).json()["error"]["type"] == "not_found_error"
    assert pool.http.post("/api/chat", content="{").status_code == 400
    assert "message" in pool.http.post(V1, content="[]").json()["error"]
    assert pool.http.post("/api/show", content="{}").json() == {"error": "model is required"}
    assert pool.http.get("/absent").text == "404 page not found"
    assert pool.http.get("/api/chat").status_code == 405
    assert "absent" not in pool.metrics()


def test_the_version_is_the_lowest_in_the_pool(fake, serve):
    pool = serve(
        *(endpoint(f"v{n}", fake(version=v)) for n, v in enumerate(["0.10.1", "0.9.6-rc1", "0.0.0"]))
    )
    assert pool.http.get("/api/version").json() == {"version": "0.9.6"}
    assert [pool.http.head(path).status_code for path in ("/", "/api/version")] == [200, 200]


@pytest.mark.slow
def test_a_request_leaves_a_host_that_stops_answering(fake, serve):
    frozen = fake(loaded=["m:latest"])
    pool = serve(endpoint("frozen", frozen), endpoint("good", fake()))
    frozen.frozen = True
    assert served_by(pool.chat()) == "good"


def test_a_model_that_cannot_be_shown_does_not_hide_the_others(fake, serve):
    async def corrupt(request):
        if request.path == "/api/show" and "bad" in await request.text():
            return web.Response(status=500)
        return None

    pool = serve(endpoint("a", fake(models=["bad:latest", "m:latest"], intercept=corrupt)))
    assert [pool.http.post("/api/show", json={"model": m}).status_code for m in ("m", "bad")] == [200, 503]
    assert pool.metric("corral_endpoint_up") == 1


def test_mistakes_that_ollama_reports_as_500_are_not_retried(ollama, serve):
    pool = serve(endpoint("a", ollama))
    for mistake in ({"format": "bad"}, {"options": {"num_ctx": "x"}}):
        reply = pool.chat("smol", **mistake)
        assert reply.status_code == 400 and "server" not in reply.json()["error"]


def test_loading_counts_no_tokens_and_unloading_reaches_every_server(ollama, second_ollama, serve):
    pool = serve(endpoint("a", ollama), endpoint("b", second_ollama))
    for path in ("/api/embed", "/api/embeddings"):
        pool.http.post(path, json={"model": "minilm", "input": "", "prompt": ""}).raise_for_status()
    assert pool.metric("corral_tokens_total") == 0
    for server in (ollama, second_ollama):
        pool.http.post(f"{server.url}/api/generate", json={"model": "smol-q8"}).raise_for_status()
    reply = pool.http.post("/api/generate", json={"model": "smol-q8", "keep_alive": "0s"})
    assert reply.json()["done_reason"] == "unload"
    for server in (ollama, second_ollama):
        wait_for(lambda s=server: "smol-q8" not in pool.http.get(f"{s.url}/api/ps").text, "the unload")


def test_verbose_show_is_the_servers_own(ollama, serve):
    pool, body = serve(endpoint("a", ollama)), {"model": "smol", "verbose": True}
    direct = pool.http.post(f"{ollama.url}/api/show", json=body).json()
    assert pool.http.post("/api/show", json=body).json()["model_info"] == direct["model_info"]
