"""Where and when requests run, seen through a real gateway."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx
import msgspec
import pytest

from tests.gateway.pools import HELLO, endpoint, lines, route, served_by
from tests.lab.fake_ollama import Script
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

M = ["m:latest"]


@pytest.fixture
def later():
    """Runs a call in the background."""
    threads = ThreadPoolExecutor(32)
    yield threads.submit
    threads.shutdown(wait=False)


def _held(fake):
    """A warm server whose answers stall until `server.script.gate` is set."""
    return fake(loaded=M, script=Script(gate=Event()))


def _wait_for_queue(pool, depth):
    wait_for(lambda: pool.metric("corral_queue_depth") == depth, f"{depth} waiting")


def _placed(reply):
    assert lines(reply)[-1].get("done"), reply.text
    return served_by(reply), reply.headers["x-corral-reason"]


def _says(text):
    return [{"role": "user", "content": text}]


@contextmanager
def _leaving_client(pool, stream):
    body = msgspec.json.encode({"model": "m", "messages": HELLO, "stream": stream})
    head = b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", pool.port)) as connection:
        connection.sendall(head + body)
        yield


def test_a_full_queue_and_a_long_wait_are_refused(fake, serve, later):
    server = _held(fake)
    routes = route("short", "m", queue={"maxLength": 1}), route("hasty", "m", timeouts={"queue": "200ms"})
    pool = serve(endpoint("one", server), *routes)
    calls = [later(pool.chat, "short") for _ in range(6)]
    wait_for(lambda: sum(call.done() for call in calls) == 4, "four refusals")
    for refusal in [call.result() for call in calls if call.done()]:
        assert refusal.status_code == 503
        assert int(refusal.headers["retry-after"]) >= 1
    assert pool.metric("corral_queue_depth", model="short:latest") == 1

    late = pool.chat("hasty")
    assert (late.status_code, "retry-after" in late.headers) == (503, True)
    assert "queue timeout" in late.json()["error"]
    assert pool.metric("corral_queue_wait_seconds_sum", model="hasty:latest") >= 0.19

    server.script.gate.set()
    assert sorted(call.result().status_code for call in calls) == [200] * 2 + [503] * 4
    assert (len(server.seen), server.most_at_once, pool.metric("corral_queue_depth")) == (2, 1, 0)


def test_a_client_that_leaves_frees_its_place(fake, serve):
    server = _held(fake)
    pool = serve(endpoint("one", server))
    for count, stream in enumerate([True, False], 1):
        with _leaving_client(pool, stream):
            wait_for(lambda count=count: len(server.seen) == count, "the one slot to be taken")
            with _leaving_client(pool, stream):
                _wait_for_queue(pool, 1)
            _wait_for_queue(pool, 0)
        wait_for(lambda: not server.seen[-1].open, "the upstream call to close")
    server.script.gate.set()
    assert _placed(pool.chat()) == ("one", "loaded")
    assert len(server.seen) == 3
    assert pool.metric("corral_requests_total", status="499") == 4


@pytest.mark.parametrize("change", ["drain", "delete"])
def test_a_stream_outlives_its_endpoint_and_the_queue_moves(fake, serve, later, change):
    old, new = _held(fake), fake(loaded=M)
    pool = serve(endpoint("old", old))
    running = later(pool.chat)
    wait_for(lambda: old.seen, "the stream")
    queued = [later(pool.chat) for _ in range(3)]
    _wait_for_queue(pool, 3)
    pool.change(endpoint("new", new), *([endpoint("old", old, drain=True)] if change == "drain" else []))
    assert [_placed(call.result())[0] for call in queued] == ["new"] * 3
    old.script.gate.set()
    assert _placed(running.result())[0] == "old"
    assert {served_by(pool.chat()) for _ in range(4)} == {"new"}


def test_waiting_chats_each_draw_their_own_backend_when_their_route_gets_a_second(fake, serve, later):
    old, new = _held(fake), fake(models=["a:latest", "b:latest"])
    pool = serve(endpoint("old", old), endpoint("new", new), route("chat", "m"))
    later(pool.chat)
    wait_for(lambda: old.seen, "the stream")
    chats = [_says(f"Topic {number}") for number in range(6)]
    queued = [later(pool.chat, "chat", messages=chat) for chat in chats]
    _wait_for_queue(pool, 6)
    pool.change(endpoint("old", old), endpoint("new", new), route("chat", "a", "b"))
    assert [call.result().status_code for call in queued] == [200] * 6
    old.script.gate.set()
    for chat in chats:
        pool.chat("chat", messages=chat)
    drawn = {(seen.body["messages"][0]["content"], seen.body["model"]) for seen in new.seen}
    assert (len(drawn), {model for _, model in drawn}) == (6, {"a:latest", "b:latest"})


def test_a_preferred_host_overflows_fails_over_and_gets_its_traffic_back(fake, serve, later):
    first, second = _held(fake), fake(loaded=M)
    routes = route("eager", "m", queue={"overflowAfter": "0s"}), route("now", "m", queue={"maxLength": 0})
    pool = serve(endpoint("first", first), endpoint("second", second, priority=1), *routes)
    running = later(pool.chat)
    wait_for(lambda: first.seen, "the stream")
    assert _placed(pool.chat("eager")) == ("second", "overflow")
    assert _placed(pool.chat("now")) == ("second", "overflow")
    first.script.gate.set()
    assert _placed(running.result()) == ("first", "loaded")

    first.stop()
    assert {_placed(pool.chat()) for _ in range(3)} == {("second", "failover")}
    pool.wait_until_up("first", up=False)
    first.start()
    pool.wait_until_up("first")
    assert {_placed(pool.chat())[0] for _ in range(3)} == {"first"}


def test_parallel_is_filled_and_never_exceeded(fake, serve, later):
    wide, narrow = _held(fake), _held(fake)
    pool = serve(endpoint("wide", wide, parallel=3), endpoint("narrow", narrow))
    calls = [later(pool.chat) for _ in range(24)]
    _wait_for_queue(pool, 20)
    wait_for(lambda: len(wide.seen) + len(narrow.seen) == 4, "every slot to be taken")
    wide.script.gate.set()
    narrow.script.gate.set()
    assert {call.result().status_code for call in calls} == {200}
    assert (wide.most_at_once, narrow.most_at_once) == (3, 1)


def test_a_chat_returns_to_its_cache_and_a_long_answer_does_not_hold_others_up(fake, serve, later):
    # A prompt must cost something, or chance in the learned speeds would outweigh its cache.
    pool = serve(*(endpoint(name, fake(loaded=M, script=Script(delay=0.5))) for name in "ab"))
    chats = [_says(word * 200) for word in ("north ", "south ")]
    homes = [served_by(pool.chat(messages=chat)) for chat in chats]
    assert sorted(homes) == ["a", "b"]
    for chat, home in zip(chats, homes, strict=True):
        reply = pool.chat(messages=[*chat, {"role": "assistant", "content": "Yes"}, *HELLO])
        assert _placed(reply) == (home, "cached prefix")

    warm, cold = _held(fake), fake()
    pool.change(endpoint("warm", warm), endpoint("cold", cold))
    pool.wait_until_up("warm")
    pool.wait_until_up("cold")
    running = later(pool.chat)
    wait_for(lambda: warm.seen, "the long answer")
    assert _placed(pool.chat())[0] == "cold"
    warm.script.gate.set()
    assert _placed(running.result())[0] == "warm"


def test_a_server_that_never_tells_its_context_is_not_asked_for_ever(fake, serve):
    mute = fake()
    pool = serve(endpoint("mute", mute), endpoint("spare", fake(), priority=1))
    for _ in range(3):
        assert served_by(pool.chat(messages=_says("word " * 2000))) == "mute"
    assert [seen.path for seen in mute.seen] == ["/api/generate"] * 3 + ["/api/chat"] * 3


def test_a_prompt_is_not_cut_when_another_server_fits_it(tmp_path, serve):
    with (
        Ollama(tmp_path, {"OLLAMA_CONTEXT_LENGTH": "512"}, ["smol-q8"]) as small,
        Ollama(tmp_path, {"OLLAMA_CONTEXT_LENGTH": "4096"}, ["smol-q8"]) as large,
    ):
        pool = serve(endpoint("small", small, maxContext=512), endpoint("large", large, priority=1))
        for _ in range(2):
            reply = pool.chat("smol-q8", messages=_says("cat " * 540), options={"num_predict": 1})
            assert served_by(reply) == "large"
            assert lines(reply)[-1]["prompt_eval_count"] > 540
        assert served_by(pool.chat("smol-q8", options={"num_predict": 1})) == "small"


def test_names_with_the_same_weights_share_slots(ollama, serve):
    pool = serve(endpoint("one", ollama), route("now", "smol-tools", queue={"maxLength": 0}))
    endless = {"model": "smol", "prompt": "1, 2, 3, 4, 5,", "raw": True, "options": {"temperature": 0}}
    with pool.http.stream("POST", "/api/generate", json=endless):
        assert pool.chat("now", options={"num_predict": 1}).status_code == 503
    wait_for(lambda: pool.metric("corral_inflight_requests") == 0, "the slot")
    assert _placed(pool.chat("now", options={"num_predict": 1}))[1] != "cold load"


def test_the_gateway_unloads_the_model_that_it_chose(tmp_path, serve):
    """The server has room for all three, so only the gateway can have unloaded one."""
    env = {"OLLAMA_MAX_LOADED_MODELS": "3"}
    with Ollama(tmp_path, env, ["smol", "smol-q8", "minilm"]) as server:
        pool = serve(endpoint("one", server, maxLoadedModels=2))

        def loaded():
            return {m["name"] for m in httpx.get(f"{server.url}/api/ps", trust_env=False).json()["models"]}

        pool.http.post("/api/embed", json={"model": "minilm", "input": "x"}).raise_for_status()
        pool.chat("smol-q8", options={"num_predict": 1}).raise_for_status()
        assert loaded() == {"minilm:latest", "smol-q8:latest"}
        assert _placed(pool.chat("smol", options={"num_predict": 1})) == ("one", "cold load")
        assert loaded() in ({"smol:latest", "smol-q8:latest"}, {"smol:latest", "minilm:latest"})
