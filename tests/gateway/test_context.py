"""A prompt is read whole or refused, and the context grows to hold it."""

import pytest
from aiohttp import web
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.gateway.pools import Pool, endpoint, lines, route, served_by
from tests.gateway.prompts import CHAT_ROUTES, ROUTES, TOOL, body, prompt_tokens, too_long
from tests.lab.fake_ollama import FakeOllama, Runners, Script, count_tokens
from tests.lab.processes import wait_for

PIECES = {"prose": "horse ", "digits": "7", "CJK": "馬", "signs": "{;"}


def words(count):
    return " a horse" * (count // 2)


def ask(pool, text, path="/api/chat", model="m", **fields):
    return pool.http.post(path, json=body(path, text, model, **fields))


def contexts(server):
    return [context for _, context in server.runners.loads]


def is_new(server):
    return server.version != "0.24.0"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with FakeOllama(runners=Runners(), script=Script(tokens=40)) as server:
        manifests = [
            endpoint("a", server, maxContext=4096),
            route("cuts", "m", truncate=True),
            route("fixed", "m", options={"num_ctx": 1024}),
        ]
        with Pool(tmp_path_factory.mktemp("context"), manifests) as pool:
            yield server, pool


@settings(max_examples=150)
@given(
    path=st.sampled_from(ROUTES),
    model=st.sampled_from(["m", "m", "cuts", "fixed"]),
    piece=st.sampled_from([*PIECES.values()]),
    size=st.sampled_from([8, 505, 1020, 4090]).flatmap(lambda near: st.integers(1, 2 * near) | st.just(near)),
    stream=st.booleans(),
    tools=st.integers(0, 20),
    extra=st.fixed_dictionaries(
        {},
        optional={
            "truncate": st.booleans(),
            "shift": st.booleans(),
            "options": st.builds(dict, num_ctx=st.sampled_from([0, 256, 2048, 100_000])),
        },
    ),
    unloaded=st.booleans(),
)
# Its answer fills the context, so the gateway's last call is one to render the prompt for a larger one.
@example(
    path="/api/generate", model="m", piece="{;", size=240, stream=True, tools=0, extra={}, unloaded=False
)
def test_no_answer_comes_from_a_cut_prompt_unless_a_cut_was_asked_for(
    shared, path, model, piece, size, stream, tools, extra, unloaded
):
    server, pool = shared
    if unloaded:  # behind the gateway's back, as when its time is up
        server.runners.loaded.clear()
    server.seen.clear()
    text, tools = piece * size, [TOOL] * tools if path in CHAT_ROUTES else ()
    reply = ask(pool, text, path, model, stream=stream, tools=tools, **extra)
    limit = 1024 if model == "fixed" else 4096
    last = next(seen for seen in reversed(server.seen) if "_debug_render_only" not in seen.body)
    whole = count_tokens(next(seen.body for seen in server.seen if text in str(seen.body)))
    if reply.status_code != 200:
        tokens, stated = too_long(reply, path)
        assert tokens > stated == limit <= whole
    elif "x-corral-truncated" in reply.headers:
        assert extra.get("truncate", model == "cuts")
        assert prompt_tokens(reply) < whole + is_new(server) and whole >= limit
    else:
        assert (last.cut, last.shifted, prompt_tokens(reply)) == (False, False, whole)
        assert int(reply.headers["x-corral-context"]) == last.context <= limit


def test_short_and_long_prompts_cause_no_reloads_between_them(fake, serve):
    server = fake(runners=Runners())
    pool = serve(endpoint("a", server))
    for number in range(20):
        text = "7" * (50, 900, 3000)[number % 3] if number % 2 else words((50, 900, 3000)[number % 3])
        assert ask(pool, text, ROUTES[number % len(ROUTES)], stream=number % 4 > 1).is_success
    assert contexts(server) == [512, 4096]
    assert len(server.seen) == 20  # none took a second call
    assert pool.metric("corral_context_growths_total") == 1


def test_a_clients_num_ctx_is_a_floor_that_max_context_caps(fake, serve):
    server = fake(runners=Runners(default_context=2048, trained=131072))
    pool = serve(endpoint("a", server, maxContext=16384))
    asked = [None, 256, 5000, None, 2048, 5200, 5400, 100_000, None]
    replies = [ask(pool, "Hello", options={"num_ctx": size} if size else {}) for size in asked]
    ran = [2048, 2048, 5000, 5000, 5000, 8192, 8192, 16384, 16384]
    assert [int(reply.headers["x-corral-context"]) for reply in replies] == ran
    assert contexts(server) == [2048, 5000, 8192, 16384]


def test_a_restarted_gateway_keeps_a_grown_context(fake, serve):
    server = fake(runners=Runners(trained=32768))
    assert ask(serve(endpoint("a", server)), words(9000)).is_success
    assert ask(serve(endpoint("a", server)), "Hello").headers["x-corral-context"] == "16384"
    assert contexts(server) == [16384]


@pytest.mark.parametrize(("longest", "context"), [(None, 4096), (20, 512)])
def test_the_context_grows_for_an_answer_that_may_need_a_quarter(fake, serve, longest, context):
    pool = serve(endpoint("a", fake(runners=Runners())))
    assert ask(pool, words(440), stream=True, longest=longest).headers["x-corral-context"] == str(context)


def test_a_plain_answer_that_the_estimate_left_no_room_is_written_again(fake, serve):
    pool = serve(endpoint("a", fake(runners=Runners(), script=Script(tokens=200))))
    answer = ask(pool, "{;" * 240).json()
    assert (answer["done_reason"], answer["eval_count"]) == ("stop", 200)
    assert pool.metric("corral_tokens_total", type="completion") == 200


@pytest.mark.parametrize("path", ROUTES)
def test_an_answer_ends_with_the_context_and_says_so(fake, serve, path):
    server = fake(runners=Runners(), script=Script(tokens=600))
    reply = ask(serve(endpoint("a", server)), "Go on", path, stream=True, shift=True)
    word = {"/v1/messages": "max_tokens", "/v1/responses": "incomplete"}.get(path, "length")
    assert (f'"{word}"' in reply.text, server.seen[-1].shifted) == (True, False)


def test_a_default_that_has_shrunk_is_noticed(fake, serve):
    server = fake(runners=Runners(default_context=8192))
    pool = serve(endpoint("a", server))
    assert ask(pool, words(3000)).headers["x-corral-context"] == "8192"
    server.runners.default_context = 2048
    pool.http.post("/api/generate", json={"model": "m", "keep_alive": 0})
    wait_for(lambda: not pool.http.get("/api/ps").json()["models"], "the unload")
    assert ask(pool, words(3000)).headers["x-corral-context"] == "4096"


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
def test_a_fallback_with_more_room_is_tried_before_a_refusal_or_a_cut(fake, serve, protocol):
    small, large = fake(runners=Runners(trained=512)), fake(models=["n:latest"], runners=Runners(8192))
    backends = ["m", {"model": "n:latest", "priority": 1}]
    pool = serve(
        endpoint("small", small),
        endpoint("large", large, protocol=protocol),
        route("r", *backends, truncate=True),
    )
    reply = ask(pool, "{;" * 300, model="r")  # which the estimate takes to fit
    assert (served_by(reply), "x-corral-truncated" in reply.headers) == ("large", False)
    assert served_by(ask(pool, "Hello", model="r")) == "small"
    assert pool.metric("corral_breaker_state") == 0


def test_a_cut_leaves_room_for_an_answer_and_is_on_record(fake, serve):
    server = fake(runners=Runners(), script=Script(tokens=60))
    pool = serve(endpoint("a", server, maxContext=512), route("whole", "m"), args=["--truncate"])
    messages = [{"role": "system", "content": "Rules."}]
    messages += [{"role": "user", "content": f"{number}{words(30)}"} for number in range(40)]
    reply = pool.chat(messages=messages)
    assert (reply.headers["x-corral-truncated"], lines(reply)[-1]["done_reason"]) == ("true", "stop")
    sent = server.seen[-1].body["messages"]
    assert (sent[0], sent[-1]) == (messages[0], messages[-1])
    assert too_long(pool.chat(messages=messages, truncate=False), "/api/chat")[1] == 512
    assert too_long(pool.chat("whole", messages=messages), "/api/chat")[1] == 512
    assert pool.chat("whole", messages=messages, truncate="yes").status_code == 400
    assert "x-corral-truncated" not in pool.chat().headers
    assert contexts(server) == [512]
    assert pool.metric("corral_truncated_total") == 1
    assert pool.metric("corral_refusals_total", cause="prompt_too_long") == 2
    wait_for(lambda: pool.log().count('"truncated":true') == 1, "the log")


def test_embeddings_grow_and_then_only_ollamas_own_route_cuts(fake, serve):
    server = fake(models=["embed:latest"], runners=Runners(default_context=256, trained=2048))
    pool = serve(endpoint("a", server))

    def embed(path, *texts, **fields):
        return pool.http.post(path, json={"model": "embed", "input": texts, "prompt": texts[0], **fields})

    assert embed("/api/embed", *[words(100)] * 50).headers["x-corral-context"] == "256"
    for path in ("/api/embed", "/v1/embeddings", "/api/embeddings"):
        assert embed(path, "{;" * 400).headers["x-corral-context"] == "2048"
    assert not any(seen.cut for seen in server.seen)
    assert embed("/api/embed", "a", words(3000)).headers["x-corral-truncated"] == "true"
    assert too_long(embed("/api/embed", words(3000), truncate=False), "/api/embed")[1] == 2048
    for path in ("/v1/embeddings", "/api/embeddings"):
        assert too_long(embed(path, words(3000)), path)[1] == 2048


def test_a_size_that_ran_out_of_memory_is_not_tried_on_every_server(fake, serve):
    servers = [fake(runners=Runners(trained=65536, out_of_memory_at=16384)) for _ in range(5)]
    pool = serve(*(endpoint(f"s{number}", server) for number, server in enumerate(servers)))
    assert ask(pool, words(7000)).headers["x-corral-context"] == "8192"  # short of room, but whole
    for _ in range(3):
        assert too_long(ask(pool, words(12000)), "/api/chat")[1] == 8192
    assert sum(size >= 16384 for server in servers for size in contexts(server)) == 2
    assert pool.metric("corral_breaker_state") == 0
    assert (
        pool.http.post("/api/show", json={"model": "m"}).json()["model_info"]["llama.context_length"] == 8192
    )


def test_a_size_that_spills_off_the_gpu_serves_only_those_who_need_it(fake, serve):
    server = fake(runners=Runners(spills_at=8192))
    pool = serve(endpoint("a", server))
    assert ask(pool, words(5000)).headers["x-corral-context"] == "8192"
    wait_for(lambda: ask(pool, "Hello").headers["x-corral-context"] == "512", "the smaller size")
    assert ask(pool, words(2000)).is_success
    assert ask(pool, "Hello").is_success
    assert contexts(server) == [8192, 512, 4096]


def test_listings_state_the_context_that_a_client_can_have(fake, serve):
    routes = [route("fixed", "m", options={"num_ctx": 1024}), route("less", "m", contextLength=2000)]
    routes.append(route("more", "m", contextLength=100_000))
    pool = serve(endpoint("a", fake(runners=Runners()), maxContext=4096), *routes)
    expected = {"m:latest": 4096, "fixed:latest": 1024, "less:latest": 2000, "more:latest": 4096}
    for entry in pool.http.get("/api/tags").json()["models"]:
        context = expected.pop(entry["name"])
        info = pool.http.post("/api/show", json={"model": entry["name"]}).json()["model_info"]
        assert info["llama.context_length"] == entry["details"].get("context_length", context) == context
    assert not expected


def test_a_server_without_the_route_gets_chat_completions_and_is_asked_once(fake, serve):
    missed = []

    async def only_chat(request):
        if request.path in ("/v1/messages", "/v1/responses"):
            missed.append(request.path)
            return web.json_response({"error": {"message": "File Not Found"}}, status=404)
        return None

    pool = serve(endpoint("a", fake(intercept=only_chat), protocol="OpenAI"))
    for path in ["/v1/messages", "/v1/responses"] * 2:
        assert "t0 t1 t2" in ask(pool, "Hello", path).text
    assert (missed, pool.metric("corral_retries_total")) == (["/v1/messages", "/v1/responses"], 0)
