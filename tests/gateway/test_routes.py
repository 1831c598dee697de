"""What a ModelRoute does to requests and listings."""

from collections import Counter
from datetime import UTC, datetime

import pytest

from tests.gateway.pools import HELLO, bearer, endpoint, key, route, served_by
from tests.lab.fake_ollama import Script
from tests.lab.models import SHALLOW, add_shallow
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for


def _opening(number):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Topic {number}"}]


def _embed(pool, model):
    return pool.http.post("/api/embed", json={"model": model, "input": "x"})


def _listed(pool, **options):
    return {entry["name"] for entry in pool.http.get("/api/tags", **options).json()["models"]}


def test_weights_split_chats_and_a_chat_keeps_its_model(fake, serve):
    server = fake(models=["a:latest", "b:latest", "off:latest"])
    backends = [{"model": "a", "weight": 3}, {"model": "b"}, {"model": "off", "weight": 0}]
    pool = serve(endpoint("one", server), route("chat", *backends))
    firsts = []
    for number in range(120):
        pool.chat("chat", messages=_opening(number))
        pool.chat("chat", messages=[*_opening(number), {"role": "assistant", "content": "Yes"}, *HELLO])
        first, second = (seen.body["model"] for seen in server.seen[-2:])
        assert first == second
        firsts.append(first)
    shares = Counter(firsts)
    assert shares.keys() == {"a:latest", "b:latest"}
    assert 15 <= shares["b:latest"] <= 45


def test_the_next_backend_serves_when_the_first_answers_429(fake, serve):
    server = fake(models=["a:latest", "b:latest"], scripts={"a:latest": Script(status=429)})
    pool = serve(endpoint("one", server), route("chat", "a", {"model": "b", "priority": 1}))
    reply = pool.chat("chat", stream=False)
    assert (reply.status_code, reply.json()["model"]) == (200, "chat")
    assert [seen.body["model"] for seen in server.seen] == ["a:latest", "b:latest"]
    assert pool.metric("corral_tokens_total", model="a:latest") == 0


def test_a_selector_picks_endpoints_and_routes_only_hides_their_models(fake, serve):
    gpu, cpu = fake(models=["m:latest", "private:latest"]), fake()
    pool = serve(
        endpoint("gpu", gpu, {"tier": "gpu"}, routesOnly=True),
        endpoint("cpu", cpu),
        route(
            "fast", {"model": "m", "endpointSelector": {"matchLabels": {"tier": "gpu"}}}, aliases=["quick"]
        ),
    )
    assert _listed(pool) == {"m:latest", "fast:latest", "quick:latest"}
    assert [served_by(pool.chat(name)) for name in ("fast", "quick", "m")] == ["gpu", "gpu", "cpu"]
    assert pool.chat("private").status_code == 404


def test_every_listed_name_shows_capabilities_and_a_context_length(fake, serve):
    pool = serve(endpoint("a", fake()), route("chat", "m", aliases=["gpt-4o"], options={"num_ctx": 2048}))
    shown = {name: pool.http.post("/api/show", json={"name": name}).json() for name in _listed(pool)}
    assert all(answer["capabilities"] == ["completion"] for answer in shown.values())
    assert {name: answer["model_info"]["llama.context_length"] for name, answer in shown.items()} == {
        "m:latest": 8192,
        "chat:latest": 2048,
        "gpt-4o:latest": 2048,
    }
    assert shown["chat:latest"]["model_info"]["general.basename"] == "chat"


def test_fixed_options_win_in_both_dialects(fake, serve):
    server = fake()
    backend = {"model": "m", "options": {"seed": 2}}
    pool = serve(
        endpoint("a", server), route("chat", backend, options={"temperature": 0.5, "seed": 1}, keepAlive="1h")
    )
    pool.chat("chat", options={"temperature": 1, "top_k": 7}, keep_alive="1s")
    pool.chat("chat", "/v1/chat/completions", Temperature=1)
    native, v1 = (seen.body for seen in server.seen[:2])
    assert (native["options"], native["keep_alive"]) == ({"temperature": 0.5, "top_k": 7, "seed": 2}, 3600)
    assert (v1["options"], v1["keep_alive"]) == ({"temperature": 0.5, "top_p": 1, "seed": 2}, 3600)


def test_embeddings_never_fall_back_to_another_model(fake, serve):
    first, second = fake(models=["embed-a:latest"]), fake(models=["embed-b:latest"])
    pool = serve(
        endpoint("a", first),
        endpoint("b", second),
        route(
            "vectors",
            "embed-a",
            "embed-b",
            {"model": "embed-b", "priority": 1},
            timeouts={"unavailable": "0s"},
        ),
    )
    assert {served_by(_embed(pool, "vectors")) for _ in range(10)} == {"a"}
    first.stop()
    assert _embed(pool, "vectors").status_code == 503
    assert not second.seen


def test_embeddings_stay_with_one_digest_of_a_tag_and_status_says_so(fake, serve):
    servers = {name: fake(models=["embed:latest"], digests={"embed:latest": name * 64}) for name in "ab"}
    pool = serve(*(endpoint(name, server, optional=True) for name, server in servers.items()))
    (chosen,) = {served_by(_embed(pool, "embed")) for _ in range(10)}
    servers[chosen].stop()
    assert _embed(pool, "embed").status_code == 503
    assert pool.http.get(f"{pool.admin_url}/status").json()["mixed_digests"] == ["embed:latest"]


def test_a_model_that_a_key_may_not_use_looks_like_none(fake, serve):
    server = fake(models=["m:latest", "secret:latest"], loaded=["secret:latest"])
    pool = serve(endpoint("a", server), route("chat", "secret"), key("ann", models="m, ch*"))
    pool.http.headers.update(bearer("ann"))
    assert _listed(pool) == {"m:latest", "chat:latest"}
    assert [entry["name"] for entry in pool.http.get("/api/ps").json()["models"]] == ["chat:latest"]
    assert {entry["id"] for entry in pool.http.get("/v1/models").json()["data"]} == _listed(pool)
    assert [pool.chat(name).status_code for name in ("M", "library/m:latest", "chat")] == [200] * 3
    paths = ["/api/chat", "/api/generate", "/api/embed", "/api/show", "/v1/chat/completions"]
    for path in [*paths, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]:
        hidden, absent = pool.chat("secret", path), pool.chat("absent", path)
        assert hidden.status_code == absent.status_code == 404, path
        assert str(hidden.json()["error"]).replace("secret", "absent") == str(absent.json()["error"])
    assert pool.http.get("/v1/models/secret").status_code == 404
    assert pool.http.post("/api/chat", content='{"model":"m","Model":"secret"}').status_code == 404


def test_a_long_prompt_on_v1_runs_at_the_routes_context(own_ollama, serve):
    add_shallow(own_ollama)
    options = {"num_ctx": 8192, "num_predict": 1}
    pool = serve(endpoint("a", own_ollama), route("long", SHALLOW, options=options, keepAlive="2h"))
    messages = [{"role": "user", "content": "one two three " * 1400}]  # just over Ollama's default
    body = {"model": "long", "messages": messages}
    reply = pool.http.post("/v1/chat/completions", json=body, timeout=240).json()
    assert reply["model"] == "long"
    assert reply["usage"]["prompt_tokens"] > 4200

    def running():
        return pool.http.get(f"{own_ollama.url}/api/ps").json()["models"][0]

    assert running()["context_length"] == 8192
    wait_for(lambda: _seconds_until(running()["expires_at"]) > 3600, "keepAlive to apply")
    assert _listed(pool) == {"long:latest", f"{SHALLOW}:latest", "smol-q8:latest"}


def test_a_route_that_fixes_num_ctx_loads_its_model_once(own_ollama, serve):
    pool = serve(endpoint("a", own_ollama), route("chat", "smol-q8", options={"num_ctx": 1024}))
    for asked in ({"num_ctx": 65536}, {}, {"num_ctx": 8192}):
        assert pool.chat("chat", options={"num_predict": 1, **asked}).status_code == 200
        assert pool.chat("chat", "/v1/chat/completions", max_tokens=1).status_code == 200
    assert own_ollama.log().count('msg="loaded runners"') == 1


def test_a_servers_error_names_the_route_and_not_what_is_behind_it(ollama, serve):
    pool = serve(endpoint("a", ollama), route("chat", "smol"))
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert pool.chat("chat", think=True).json()["error"] == '"chat" does not support thinking'
    error = pool.chat("chat", "/v1/chat/completions", tools=tools).json()["error"]
    assert error["message"] == "chat does not support tools"


def _seconds_until(time):
    return (datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds()


@pytest.fixture
def own_ollama(tmp_path):
    with Ollama(tmp_path, models=["smol-q8"]) as server:
        yield server
