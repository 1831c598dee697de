"""Where and when a cut answer goes on: on which server, before whom, and after how long a wait."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.gateway import raw
from tests.gateway.pools import bearer, endpoint, key, route
from tests.gateway.prompts import TOOL, body
from tests.gateway.resuming import (
    QUESTION,
    Faults,
    ask,
    counting,
    error_of,
    frames,
    mostly_slow,
    streams,
    wait_until_idle,
    writing,
)
from tests.lab.fake_ollama import Fault, Script, Template, Writer
from tests.lab.processes import wait_for

PATIENT = route("patient", "m", timeouts={"unavailable": "10m"})
HUNG = Fault("hung", lines=3)
HASTY = {"unavailable": "0s"}


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def threads():
    """Ask for it before `serve`, so that a test that fails does not wait for its requests."""
    with ThreadPoolExecutor(8) as threads:
        yield threads


def begin(pool, threads, faults, model="m", fault=HUNG):
    """Returns once the client has had the fault's lines. The future has all the frames."""
    faults.append(fault)
    has_begun = Event()

    def read():
        lines = []
        request = body("/api/chat", QUESTION, model, stream=True)
        with pool.http.stream("POST", "/api/chat", json=request) as reply:
            for line in reply.iter_lines():
                lines.append(line)
                if len(lines) == fault.lines:
                    has_begun.set()
        return frames("\n".join(lines))

    answer = threads.submit(read)
    assert has_begun.wait(60)
    return answer


def test_an_answer_goes_on_only_with_the_same_digest_options_and_model(threads, fake, serve, faults):
    digest = "1" * 64
    first, same = (fake(**writing(faults, digests={"m:latest": digest})) for _ in range(2))
    others = {
        "digest": fake(**writing(faults, digests={"m:latest": "0" * 64})),
        "options": fake(**writing(faults, digests={"m:latest": digest})),
        "model": fake(**writing(faults, digests={"closed:latest": digest})),
    }

    def on(label, model="m", **fields):
        return {"model": model, "endpointSelector": {"matchLabels": {"has": label}}, **fields}

    backends = on("it"), on("options", options={"top_k": 3}, priority=1), on("model", "closed", priority=1)
    manifests = [
        endpoint("first", first, {"has": "it"}),
        endpoint("digest", others["digest"], {"has": "it"}, priority=1),
        *(endpoint(name, others[name], {"has": name}) for name in ("options", "model")),
        endpoint("same", same, {"has": "it"}, priority=2),
        route("chat", *backends, timeouts=HASTY),
    ]
    pool = serve(*manifests)
    whole = frames(ask(pool, model="chat").text)
    faults.append(Fault(lines=3))
    assert frames(ask(pool, model="chat").text) == whole
    assert [len(streams(server)) for server in (first, same)] == [2, 1]

    same.stop()
    with counting(pool) as outcomes:
        answer = begin(pool, threads, faults, "chat")
        first.stop()
        assert "no server with the same model" in error_of(answer.result(), whole)
    assert outcomes == {"no_server": 1}
    assert [server.seen for server in others.values()] == [[], [], []]
    assert frames(ask(pool, model="chat").text)[-1]["done"]  # a new answer may begin on any of them


def test_the_rest_of_an_answer_goes_before_all_that_wait(threads, fake, serve, faults):
    dying, busy, gate = fake(**writing(faults)), fake(**writing(faults)), Event()
    only_busy = route("other", {"model": "m", "endpointSelector": {"matchLabels": {"is": "busy"}}})
    pool = serve(endpoint("dying", dying), endpoint("busy", busy, {"is": "busy"}, priority=1), only_busy)
    holder = begin(pool, threads, faults, "other", Fault("paused", lines=1, gate=gate))
    waiting = [threads.submit(ask, pool, model="other", text=f"Number {number}") for number in range(3)]
    wait_for(lambda: pool.metric("corral_queue_depth") == 3, "the others to wait")
    answer = begin(pool, threads, faults)
    dying.stop()
    wait_for(lambda: pool.metric("corral_queue_depth") == 4, "the cut answer to wait")
    gate.set()
    assert answer.result()[-1]["done"] and holder.result()[-1]["done"]
    assert {reply.result().status_code for reply in waiting} == {200}
    assert ["Number" in seen.prompt for seen in streams(busy)] == [False, False, True, True, True]


@pytest.mark.slow
def test_a_full_queue_has_room_for_the_rest_of_an_answer(threads, fake, serve, faults):
    dying, busy, gate = fake(**writing(faults)), fake(**writing(faults)), Event()
    full = route("full", "m", queue={"maxLength": 0, "overflowAfter": "1ms"})
    only_busy = route("other", {"model": "m", "endpointSelector": {"matchLabels": {"is": "busy"}}})
    pool = serve(
        endpoint("dying", dying), endpoint("busy", busy, {"is": "busy"}, priority=1), full, only_busy
    )
    begin(pool, threads, faults, "other", Fault("paused", lines=1, gate=gate))
    answer = begin(pool, threads, faults, "full")
    dying.stop()
    wait_for(lambda: pool.metric("corral_queue_depth") or answer.done(), "the cut answer to wait")
    gate.set()
    assert answer.result()[-1].get("done")


def test_an_answer_waits_for_its_only_server_to_come_back(threads, fake, serve, faults):
    server = fake(**writing(faults))
    pool = serve(endpoint("only", server), PATIENT)
    whole = frames(ask(pool, model="patient").text)
    answer = begin(pool, threads, faults, "patient")
    server.stop()
    pool.wait_until_up("only", up=False)
    server.runners.loaded.clear()
    server.start()
    assert answer.result() == whole
    assert pool.metric("corral_resumes_total", outcome="resumed") == 1


@pytest.mark.slow
def test_a_plain_request_waits_for_its_only_server_too(threads, fake, serve):
    server = fake(**writing(None))
    pool = serve(endpoint("only", server), PATIENT)
    whole = frames(ask(pool, model="patient", stream=False).text)
    server.script = Script(gate=Event())
    answer = threads.submit(ask, pool, model="patient", stream=False)
    wait_for(lambda: len(server.seen) == 2, "the request")
    server.stop()
    pool.wait_until_up("only", up=False)
    server.script = Script()
    server.start()
    assert frames(answer.result().text) == whole


def test_an_answer_ends_in_an_error_if_its_only_server_stays_away(threads, fake, serve, faults):
    server = fake(**writing(faults))
    pool = serve(endpoint("only", server), route("brief", "m", timeouts={"unavailable": "300ms"}))
    whole = frames(ask(pool, model="brief").text)
    answer = begin(pool, threads, faults, "brief")
    server.stop()
    assert "server only/" in error_of(answer.result(), whole)
    assert (
        pool.metric("corral_resumes_total") == pool.metric("corral_resumes_total", outcome="no_server") == 1
    )
    wait_until_idle(pool)


@pytest.mark.slow
def test_an_answer_waits_for_a_server_that_two_endpoints_have(threads, fake, serve, faults):
    server = fake(**writing(faults))
    pool = serve(endpoint("a", server, priority=1), endpoint("b", server), PATIENT)
    whole = frames(ask(pool, model="patient").text)
    answer = begin(pool, threads, faults, "patient")
    server.stop()
    for name in "ab":
        pool.wait_until_up(name, up=False)
    server.start()
    assert answer.result(60) == whole
    wait_until_idle(pool)


@pytest.mark.slow
def test_an_answer_does_not_go_on_when_its_server_comes_back_with_another_model(threads, fake, serve, faults):
    server = fake(**writing(faults))
    pool = serve(endpoint("only", server), route("brief", "m", timeouts={"unavailable": "2s"}))
    whole = frames(ask(pool, model="brief").text)
    answer = begin(pool, threads, faults, "brief")
    server.stop()
    server.digests = {"m:latest": "0" * 64}
    pool.wait_until_up("only", up=False)
    server.start()
    assert "not resumed" in error_of(answer.result(), whole)
    assert len(streams(server)) == 2


@pytest.mark.slow
def test_an_answer_does_not_go_on_with_a_model_that_was_replaced_as_it_was_cut(threads, fake, serve, faults):
    server, gate = fake(**writing(faults)), Event()
    pool = serve(endpoint("only", server), route("brief", "m", timeouts={"unavailable": "1s"}))
    whole = frames(ask(pool, model="brief").text)
    answer = begin(pool, threads, faults, "brief", Fault(lines=3, gate=gate))
    server.digests = {"m:latest": "0" * 64}
    gate.set()
    assert "not resumed" in error_of(answer.result(), whole)
    assert len(streams(server)) == 2


def test_an_answer_goes_on_at_its_only_server_after_the_runner_crashed(fake, serve, faults):
    pool = serve(endpoint("only", fake(**writing(faults))))
    whole = frames(ask(pool).text)
    faults.append(Fault("crashed", lines=3))
    assert frames(ask(pool).text) == whole


@pytest.mark.slow
def test_the_probes_find_a_frozen_server_long_before_the_idle_timeout(threads, fake, serve, faults):
    frozen, sound = fake(**writing(faults)), fake(**writing(faults))
    pool = serve(
        endpoint("frozen", frozen),
        endpoint("sound", sound, priority=1),
        route("chat", "m", timeouts={"idle": "1h"}),
    )
    whole = frames(ask(pool, model="chat").text)
    answer = begin(pool, threads, faults, "chat")
    frozen.frozen = True
    assert answer.result() == whole
    assert len(streams(sound)) == 1


@pytest.mark.slow
def test_a_stream_that_hangs_on_a_live_server_goes_on_after_the_idle_timeout(fake, serve, faults):
    hung, sound = fake(**writing(faults)), fake(**writing(faults))
    pool = serve(
        endpoint("hung", hung),
        endpoint("sound", sound, priority=1),
        route("chat", "m", timeouts={"idle": "500ms"}),
    )
    faults.append(Fault("hung", lines=3))
    assert frames(ask(pool, model="chat").text) == frames(ask(pool, model="chat").text)
    wait_for(lambda: not hung.seen[0].open, "the hung stream to be closed")


def test_a_request_that_keeps_crashing_runners_meets_the_quarantine(fake, serve):
    def crash(request):
        return Script(fault=Fault("crashed", lines=2)) if "poison" in str(request) else None

    servers = [fake(**writing(crash)) for _ in range(4)]
    pool = serve(*(endpoint(name, server) for name, server in zip("abcd", servers, strict=True)))
    with counting(pool) as outcomes:
        assert "not resumed" in frames(ask(pool, text="poison").text)[-1]["error"]
    assert outcomes == {"resumed": 1, "limit": 1}
    refusal = ask(pool, text="poison")
    assert (refusal.status_code, "crashed the model twice" in refusal.text) == (503, True)
    assert sum(len(streams(server)) for server in servers) == 2
    assert frames(ask(pool).text)[-1]["done"]


@pytest.mark.slow
def test_a_continuation_that_cuts_each_server_before_its_first_byte_is_tried_twice(fake, serve):
    servers = [fake(**writing(Faults([Fault(lines=0 if number else 3)] * 99))) for number in range(5)]
    pool = serve(*(endpoint(f"s{number}", server, priority=number) for number, server in enumerate(servers)))
    with counting(pool) as outcomes:
        assert "not resumed" in frames(ask(pool).text)[-1]["error"]
    assert (outcomes, [len(streams(server)) for server in servers]) == ({"limit": 1}, [1, 1, 1, 0, 0])


@pytest.mark.slow
def test_an_answer_whose_last_characters_a_new_parser_drops_ends_in_an_error(fake, serve, faults):
    writer = Writer(text="So it is.\n", template=Template(opens_thinking="model"))
    pool = serve(endpoint("only", fake(**writing(faults, writers={"m:latest": writer}))))
    whole = frames(ask(pool, tools=[TOOL]).text)
    faults.append(Fault(lines=len(whole) - 2))
    with counting(pool) as outcomes:
        assert "dropped its last characters" in error_of(frames(ask(pool, tools=[TOOL]).text), whole)
    assert outcomes == {"template": 1}
    wait_until_idle(pool)


@pytest.mark.slow
def test_the_rest_moves_on_from_a_server_that_fails_it_and_ends_where_it_is_refused(fake, serve, faults):
    first, picky, last = fake(**writing(faults)), fake(**writing(None)), fake(**writing(faults))
    pool = serve(endpoint("a", first), endpoint("b", picky, priority=1), endpoint("c", last, priority=2))
    whole = frames(ask(pool).text)
    picky.script = Script(status=400, error="a secret of the server")
    faults.append(Fault(lines=3))
    with counting(pool) as outcomes:
        assert "the connection was cut" in error_of(frames(ask(pool).text), whole)
    assert outcomes == {"failed": 1}

    picky.script = Script(status=503)
    faults.append(Fault(lines=3))
    with counting(pool) as outcomes:
        assert frames(ask(pool).text) == whole
    assert (outcomes, len(streams(last))) == ({"resumed": 1}, 1)


@pytest.mark.parametrize("waits_for", mostly_slow(["a reply", "its server"]))
def test_a_client_that_leaves_during_the_pause_frees_its_slot_and_its_quota(fake, serve, faults, waits_for):
    server = fake(**writing(faults))
    pool = serve(endpoint("only", server), PATIENT, key("ann", maxConcurrent="1", tokensPerMinute="100000"))
    faults.append(Fault(lines=3, gate=(gate := Event())))
    request = body("/api/chat", QUESTION, "patient", stream=True, longest=90_000)
    with raw.send(pool.port, "/api/chat", request, bearer("ann")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        if waits_for == "its server":
            server.stop()
            pool.wait_until_up("only", up=False)
        else:
            server.script = Script(delay=3600)
            gate.set()
            wait_for(lambda: len(server.seen) > 1, "the gateway to prepare the rest")
    wait_for(lambda: pool.metric("corral_resumes_total", outcome="left"), "the request to end")
    wait_until_idle(pool)
    wait_for(lambda: not any(seen.open for seen in server.seen), "its calls to be closed")
    assert pool.metric("corral_requests_total", status="499") == 1
    assert pool.metric("corral_tokens_total", type="completion") in range(1, 10)

    server.script = Script()
    if waits_for == "its server":
        server.start()
        pool.wait_until_up("only")
    reply = ask(pool, headers=bearer("ann"), longest=100)
    assert frames(reply.text)[-1]["done"]
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) > 99_000
