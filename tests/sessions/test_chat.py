"""The chat routes of a real gateway, over fakes."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import version

import pytest
from aiohttp import web

from corral_gateway.api.sessions.fit import CUT_MARK
from tests.gateway.pools import Pool, bearer, endpoint, key, route
from tests.lab.fake_ollama import FakeOllama, Runners, Script
from tests.lab.mcp_server import McpServer
from tests.lab.processes import free_port, wait_for
from tests.sessions.chats import Counting, events, path, refusal, said, say

MODELS = ("zebra:latest", "m:latest", "a-embed:latest")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with FakeOllama(models=MODELS, loaded=MODELS) as server:
        keys = [key("ann"), key("bob", models="zebra,a-embed"), key("cy"), key("di", models="a-embed")]
        manifests = [
            endpoint("a", server, maxContext=4096),
            route("pirate", "m", agent={"systemPrompt": "Arr."}),
            *keys,
        ]
        with Pool(tmp_path_factory.mktemp("chat"), manifests, sessions=True) as pool:
            yield server, pool


@pytest.fixture
def server(shared):
    server = shared[0]
    server.script, server.intercept = Script(), None
    server.seen.clear()
    return server


@pytest.fixture
def pool(shared, server):
    shared[1].http.headers.update(bearer("ann"))
    return shared[1]


def prompts(server):
    """With no calls that only load the model."""
    return [seen.body["messages"] for seen in server.seen if seen.body["messages"]]


def words(count, start=0):
    """Six bytes to a word."""
    return "".join(f"w{number:04} " for number in range(start, start + count))


def test_a_chat_from_its_first_turn_to_its_deletion(pool, server):
    chat = said(pool, "Was ist ein Pool?", system="Be brief.")
    assert chat == {
        "session_id": chat["session_id"],
        "title": "Was ist ein Pool?",
        "output": "t0 t1 t2 ",
        "model": "m:latest",
        "done_reason": "stop",
        "context": {"tokens": 14, "limit": 4096, "percent": 0.3, "compactions": 0},
        "usage": {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14},
    }
    said(pool, "Und?", chat)
    assert len(prompts(server)) == 2  # none for the title
    sent = [message["content"] for message in prompts(server)[1]]
    assert sent == ["Be brief.", "Was ist ein Pool?", "t0 t1 t2 ", "Und?"]
    renamed = pool.http.patch(path(chat), content='{"title": "Pools"}').json()
    assert renamed["title"] == "Pools"
    assert [message["role"] for message in renamed["messages"]] == ["user", "assistant"] * 2
    assert pool.http.get(path(chat)).json() == renamed == pool.http.delete(path(chat)).json()
    assert pool.http.get(path(chat)).status_code == 404


def test_a_chat_keeps_its_last_model_and_a_routes_system_prompt_comes_first(pool, server):
    chat = said(pool, model="zebra", system="Be brief.")
    assert said(pool, chat=chat)["model"] == "zebra"
    said(pool, chat=chat, model="pirate")
    assert said(pool, chat=chat)["model"] == "pirate"
    assert server.seen[-1].body["messages"][0] == {"role": "system", "content": "Arr.\n\nBe brief."}


def test_the_model_is_one_that_the_caller_may_use_and_no_embedder(pool, server):
    assert said(pool, headers=bearer("bob"))["model"] == "zebra:latest"
    assert say(pool, model="m", headers=bearer("bob")).status_code == 404
    assert "no chat model" in refusal(say(pool, headers=bearer("di")))[1]
    assert refusal(say(pool, model="a-embed")) == (400, "model 'a-embed' makes embeddings and cannot chat")
    assert len(prompts(server)) == 1


def test_the_default_route_comes_before_the_flag(serve, server):
    manifests = [
        endpoint("a", server),
        route("usual", "m", default=True),
        key("ann"),
        key("bob", models="zebra,m"),
    ]
    pool = serve(*manifests, args=["--default-model", "zebra"])
    for name, model in (("ann", "usual:latest"), ("bob", "zebra")):
        assert (
            pool.http.post("/v1/agent/run", json={"input": "Hi"}, headers=bearer(name)).json()["model"]
            == model
        )
    for gone in ("/v1/chat", "/v1/sessions"):  # this pool has --no-sessions
        assert pool.http.post(gone, headers=bearer("ann")).status_code == 404
    assert not (pool.cwd / "data").exists()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", "field 'input' is required"),
        (b'{"input": "a", "sesion_id": "b"}', "unknown field 'sesion_id'"),
        (b'{"input": "a", "mcp_servers": []}', "unknown field 'mcp_servers'"),
        (b'{"input": ""}', "invalid field 'input'"),
        (b'{"input": "a\\u0000"}', "NUL"),
        (b'{"input": "a", "stream": "yes"}', "invalid field 'stream'"),
        (b'{"input": "\\ud800"}', "invalid"),
        (b'{"input": [%s1]}' % (b"1," * 100_000), "'input': it cannot be a list"),
        (b'{"input": "%s\\u0000"}' % (b"a" * 200_000), "NUL"),
        (b"input=a", "JSON"),
        (b"[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_400_with_its_cause(pool, server, body, expected):
    for target in ("/v1/chat", "/v1/agent/run"):
        status, message = refusal(pool.http.post(target, content=body))
        assert status == 400
        assert expected in message
    assert not server.seen


def test_a_byte_order_mark_and_a_content_type_make_no_difference(pool):
    body = '\ufeff{"input": "a=b&c"}\r\n'.encode()
    response = pool.http.post("/v1/chat", content=body, headers={"Content-Type": "multipart/form-data"})
    assert response.json()["title"] == "a=b&c"


def test_a_chat_is_its_keys_alone(pool):
    chat, other = said(pool), bearer("bob")
    before = pool.http.get(path(chat)).json()
    for response in (
        say(pool, chat=chat, headers=other),
        pool.http.get(path(chat), headers=other),
        pool.http.patch(path(chat), json={"title": "x"}, headers=other),
        pool.http.delete(path(chat), headers=other),
        pool.http.post(path(chat) + "/compact", headers=other),
        pool.http.get("/v1/sessions/null"),
    ):
        assert response.status_code == 404
    assert pool.http.get(path(chat)).json() == before
    del pool.http.headers["authorization"]
    for target in ("/v1/health", "/v1/sessions", path(chat), "/v1/chat", "/v1/agent/run"):
        assert pool.http.get(target).status_code == 401


def test_the_list_is_paged_newest_first(pool):
    pool.http.headers.update(bearer("cy"))
    for title in "abc":
        said(pool, title)
    first = pool.http.get("/v1/sessions?limit=2").json()
    last = pool.http.get("/v1/sessions", params={"cursor": first["next_cursor"]}).json()
    assert [chat["title"] for chat in first["sessions"] + last["sessions"]] == ["c", "b", "a"]
    assert last["next_cursor"] is None
    for query in ("limit=0", "limit=201", "limit=x", "cursor=x", "offset=2"):
        assert pool.http.get(f"/v1/sessions?{query}").status_code == 400


def test_an_agent_run_with_no_tools_is_one_call_and_stores_nothing(pool, server):
    before = pool.http.get("/v1/sessions").json()
    *deltas, (name, result) = events(
        pool.http.post("/v1/agent/run", json={"input": "a", "stream": True}).text
    )
    assert deltas == [("delta", {"text": f"t{number} "}) for number in range(3)]
    assert (name, result["output"], result["steps"], len(prompts(server))) == ("result", "t0 t1 t2 ", [], 1)
    assert pool.http.get("/v1/sessions").json() == before


def test_a_stream_that_fails_ends_in_one_error_and_stores_nothing(pool, server):
    chat = said(pool)
    before = pool.http.get(path(chat)).json()
    server.script = Script(ending="error")
    names = [name for name, _ in events(say(pool, chat=chat, stream=True).text)]
    assert names == ["delta"] * 3 + ["error"]
    assert pool.http.get(path(chat)).json() == before
    server.script = Script()
    said(pool, chat=chat)


def test_a_waiting_turn_is_kept_alive_holds_its_chat_and_stops_when_its_client_leaves(pool, server):
    chat = said(pool)
    server.script = Script(gate=threading.Event())
    body = {"input": "left", "session_id": chat["session_id"], "stream": True}
    with pool.http.stream("POST", "/v1/chat", json=body) as response:
        assert response.headers["content-type"] == "text/event-stream"
        lines = response.iter_lines()
        assert ": waiting" in lines
        assert say(pool, chat=chat).status_code == 409
        assert pool.http.post(path(chat) + "/compact").status_code == 409
    wait_for(lambda: not server.seen[-1].open, "the model to stop")
    server.script = Script()
    wait_for(lambda: say(pool, "next", chat).status_code == 200, "the chat to be free")
    assert [m["content"] for m in pool.http.get(path(chat)).json()["messages"][::2]] == ["Hello", "next"]


def test_a_plain_request_stops_too_when_its_client_leaves(pool, server):
    server.script = Script(gate=threading.Event())
    before = pool.http.get("/v1/sessions").json()
    with closing(HTTPConnection("127.0.0.1", pool.port)) as connection:
        connection.request("POST", "/v1/chat", '{"input": "left"}', bearer("ann"))
        wait_for(lambda: prompts(server), "the model to start")
        assert server.seen[-1].open
    wait_for(lambda: not server.seen[-1].open, "the model to stop")
    assert pool.http.get("/v1/sessions").json() == before


def test_a_tool_result_is_shortened_for_the_model_and_stored_whole(serve, server):
    async def report(city):
        return words(1200)

    model = server.intercept = Counting(bytes_per_token=1, tool="report")
    with McpServer({"report": report}) as tools:
        agent = {"mcpServers": [{"name": "lab", "url": tools.url}]}
        pool = serve(endpoint("a", server, maxContext=4096), route("clerk", "m", agent=agent), sessions=True)
        chat = said(pool, model="clerk")
    assert (chat["output"], len(tools.calls)) == ("Fine.", 1)
    assert model.turns[-1][-1]["content"].startswith(words(400))
    assert model.turns[-1][-1]["content"].endswith(CUT_MARK)
    assert pool.http.get(path(chat)).json()["messages"][2]["content"] == words(1200)


def test_near_the_limit_every_word_is_summarised_or_kept(pool, server):
    model = server.intercept = Counting()
    chat = None
    for turn in range(6):
        chat = said(pool, words(400, turn * 400), chat)
    assert (chat["context"]["compactions"], model.refused) == (1, 0)
    prompt = " ".join(message["content"] for message in model.turns[-1])
    assert "THE SUMMARY" in prompt
    assert "w0000" not in prompt
    assert set(words(2400).split()) <= set(" ".join([*model.pieces, prompt]).split())
    assert len(pool.http.get(path(chat)).json()["messages"]) == 12


def test_when_the_server_finds_the_prompt_too_long_history_is_summarised_in_pieces(pool, server):
    model = server.intercept = Counting()
    chat = said(pool, words(1500))
    model.bytes_per_token = 1  # four times the estimate
    assert said(pool, "And?", chat)["context"]["compactions"] == 1
    assert model.refused >= 2
    assert len(model.pieces) >= 3
    assert all("THE SUMMARY" in piece for piece in model.pieces[1:])
    assert set(words(1500).split()) <= set(" ".join(model.pieces).split())


def test_an_input_that_cannot_fit_and_a_failed_compaction_change_nothing(pool, server):
    model = server.intercept = Counting()
    chat = said(pool, words(1500))
    before = pool.http.get(path(chat)).json()
    assert "context of 4096 tokens" in refusal(say(pool, words(3000), chat, stream=True))[1]
    assert not model.pieces
    model.bytes_per_token = 1
    status, message = refusal(say(pool, words(1000), chat))
    assert (status, "does not fit" in message, bool(model.pieces)) == (400, True, True)
    model.bytes_per_token, model.fail_turns = 4, True
    assert refusal(say(pool, words(1000), chat, system="new")) == (400, "no")
    model.summary = " "
    assert pool.http.post(path(chat) + "/compact").status_code == 502
    assert pool.http.get(path(chat)).json() == before


def test_a_chat_grows_its_context_before_it_compacts(serve, fake):
    server = fake(runners=Runners(default_context=512))
    pool = serve(endpoint("a", server), route("chat", "m", truncate=True), sessions=True)
    chat = said(pool, "horse " * 900, said(pool, model="chat"))
    assert (chat["context"]["limit"], chat["context"]["compactions"]) == (8192, 0)
    assert (server.seen[-1].context, any(seen.cut or seen.shifted for seen in server.seen)) == (4096, False)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        (["One. Two. Thr"], "One. Two."),
        (["On and", "On and on. And"], "On and on."),
        (["On", "On and"], None),
    ],
)
def test_a_summary_never_ends_in_mid_sentence(pool, server, written, kept):
    chat, texts = said(pool, words(600), said(pool, words(600))), iter(written)

    async def cut_off(request):
        if request.path == "/api/chat":
            message = {"role": "assistant", "content": next(texts)}
            line = {"model": "m", "message": message, "done": True, "done_reason": "length"}
            return web.Response(text=json.dumps(line) + "\n", content_type="application/x-ndjson")
        return None

    server.intercept = cut_off
    reply = pool.http.post(path(chat) + "/compact")
    assert reply.status_code == (200 if kept else 502)
    assert (pool.http.get(path(chat)).json()["summary"] or None) == kept


def test_a_front_gateway_hands_on_chats_and_keeps_runs_and_health(serve, fake, server):
    back = serve(endpoint("a", server), sessions=True)
    flags = ["--sessions-url", back.url, "--allow-anonymous"]
    front = serve(endpoint("a", server), key("ann"), args=flags)
    chat = said(front)
    assert events(say(front, chat=chat, stream=True).text)[-1][0] == "result"
    assert front.http.get(path(chat)).json() == back.http.get(path(chat)).json()
    counted = [pool.metric("corral_tokens_total", type="completion") for pool in (front, back)]
    assert (counted, len(prompts(server))) == ([0, 6], 2)
    assert len(back.http.get("/v1/sessions").json()["sessions"]) == 1  # as (local)
    assert front.http.get("/v1/sessions").status_code == 403  # as (anonymous)
    back.kill()
    assert say(front).status_code == 503
    assert front.http.post("/v1/agent/run", json={"input": "a"}).status_code == 200
    assert front.http.get("/v1/health").status_code == 200


def test_a_store_that_is_down_stops_only_the_chat_routes(serve, server):
    database = f"postgresql://corral:hunter2@127.0.0.1:{free_port()}/chats"
    pool = serve(endpoint("a", server), key("ann"), args=["--database", database, "--allow-anonymous"])
    for response in (say(pool), pool.http.get("/v1/sessions", headers=bearer("ann"))):
        assert response.status_code == 503
        assert "hunter2" not in response.text + pool.log()
    assert not server.seen
    assert pool.http.get("/v1/sessions").status_code == 403
    assert pool.chat().status_code == pool.http.get("/v1/health").status_code == 200
    assert pool.ready()


def test_health_follows_the_servers(serve, fake):
    first, second = fake(), fake()
    pool = serve(endpoint("a", first), endpoint("b", second))
    expected = {"status": "ok", "version": version("corral"), "servers": {"up": 2, "total": 2}, "models": 1}
    assert pool.http.get("/v1/health").json() == expected
    for name, server, status, code in (("a", first, "degraded", 200), ("b", second, "down", 503)):
        server.stop()
        pool.wait_until_up(name, False)
        response = pool.http.get("/v1/health")
        assert (response.json()["status"], response.status_code) == (status, code)
