"""An error reply counts against a server only if a minimal request fails there too."""

import asyncio
from threading import Event

import pytest
from aiohttp import web

from tests.gateway.pools import endpoint, lines, route, served_by
from tests.lab.fake_ollama import Runners, Script
from tests.lab.processes import wait_for

M = ["m:latest"]
CRASH = Script(status=500, error="model runner has unexpectedly stopped")
BAD = {"type": "string", "pattern": "^\\d+$"}
MENDED = {"type": "string", "pattern": "^[0-9]+$"}


def say(pool, text, model="m", **fields):
    return pool.chat(model, messages=[{"role": "user", "content": text}], **fields)


def on(word, script):
    return lambda body: script if word in str(body) else None


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
@pytest.mark.parametrize("error", ["error parsing tool call: raw='{'", "words that no list has"])
def test_a_request_that_fails_everywhere_runs_twice_and_moves_nobody_else(fake, serve, protocol, error):
    servers = [fake(loaded=M, script_for=on("odd", Script(status=500, error=error))) for _ in range(3)]
    endpoints = [endpoint(f"s{number}", server, protocol=protocol) for number, server in enumerate(servers)]
    fallback = endpoint("fallback", fake(models=["n:latest"]))
    pool = serve(*endpoints, fallback, route("r", "m", {"model": "n", "priority": 1}))
    for _ in range(6):
        reply = say(pool, "odd", "r")
        assert (reply.status_code, error in reply.json()["error"]) == (500, True)
    assert sum(len(server.seen) for server in servers) == 12
    assert pool.metric("corral_breaker_state") == 0
    assert pool.chat("r").headers["x-corral-reason"] != "failover"
    assert pool.metric("corral_tokens_total", type="completion") == 3  # checks are charged to nobody


def test_an_error_in_mid_stream_is_checked_too(fake, serve):
    pool = serve(endpoint("a", fake(loaded=M, script_for=on("odd", Script(ending="error")))))
    assert all("error" in lines(say(pool, "odd"))[-1] for _ in range(4))
    assert pool.metric("corral_breaker_state") == 0


def test_a_known_mistake_gets_400_one_attempt_and_no_check(fake, serve):
    script = Script(status=500, error="no user query found in messages")
    servers = [fake(loaded=M, script=script) for _ in range(2)]
    pool = serve(endpoint("a", servers[0]), endpoint("b", servers[1]))
    assert pool.chat().status_code == 400
    assert sum(len(server.seen) + len(server.checks) for server in servers) == 1


def test_broken_servers_are_blamed_and_use_up_none_of_a_requests_two_tries(fake, serve):
    broken = [endpoint(name, fake(loaded=M, script=Script(status=500))) for name in "ab"]
    pool = serve(*broken, endpoint("sound", fake(loaded=M), priority=1))
    assert {served_by(pool.chat()) for _ in range(3)} == {"sound"}
    assert all(pool.metric("corral_breaker_state", ollama_endpoint=name) for name in "ab")


def test_a_slow_check_holds_up_no_failover_and_still_counts(fake, serve):
    held, release = [], Event()

    async def hold_checks(request):
        if b'"Hi"' in await request.read():
            held.append(request.transport)
            while not release.is_set():
                await asyncio.sleep(0.02)

    slow = fake(loaded=M, script=Script(status=500), intercept=hold_checks)
    pool = serve(endpoint("slow", slow), endpoint("sound", fake(loaded=M), priority=1))
    assert served_by(pool.chat()) == "sound"
    assert [check.is_closing() for check in wait_for(lambda: held, "the check")] == [False]
    release.set()
    wait_for(lambda: pool.chat().is_success and pool.metric("corral_breaker_state"), "the breaker")


def test_a_check_causes_no_reload(fake, serve):
    server = fake(runners=Runners(), script_for=on("odd", Script(ending="error")))
    pool = serve(endpoint("a", server))
    assert "error" in lines(say(pool, "odd " * 1000, options={"num_gpu": 3}))[-1]
    assert (len(server.checks), server.runners.loads[-1]) == (1, ("m:latest", 4096))
    assert len(server.runners.loads) == 2  # the first showed the default


def test_a_context_that_fails_in_unknown_words_is_not_the_servers_fault(fake, serve):
    async def small(request):
        if request.method == "POST" and (await request.json()).get("options", {}).get("num_ctx", 0) > 4096:
            return web.json_response(
                {"error": "llama runner process has terminated: exit status 2"}, status=500
            )
        return None

    pool = serve(endpoint("a", fake(loaded=M, intercept=small)))
    for _ in range(4):
        assert (
            "does not fit into memory with num_ctx 8192"
            in pool.chat(options={"num_ctx": 8192}).json()["error"]
        )
    assert (pool.metric("corral_breaker_state"), pool.chat().status_code) == (0, 200)


@pytest.mark.parametrize("count", [1, 3])
def test_a_schema_that_crashes_is_refused_after_two_crashes_and_a_mended_one_is_served(fake, serve, count):
    servers = [
        fake(loaded=M, script_for=lambda body: CRASH if body.get("format") == BAD else None)
        for _ in range(count)
    ]
    pool = serve(*(endpoint(f"s{number}", server) for number, server in enumerate(servers)))
    for number in range(10):
        reply = say(pool, f"text {number}", format=BAD)
        assert (reply.status_code, "schema has crashed" in reply.text) == (400, True)
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": BAD}}
    assert say(pool, "text", path="/v1/chat/completions", response_format=wanted).status_code == 400
    calls = [call for server in servers for call in (*server.seen, *server.checks)]
    assert sum(call.body.get("format") == BAD for call in calls) == 2
    assert say(pool, "text 0", format=MENDED).status_code == say(pool, "text 0").status_code == 200
    assert pool.metric("corral_breaker_state") == 0


@pytest.mark.parametrize(("count", "statuses"), [(1, [500, 500, 503, 503]), (3, [500, 503, 503, 503])])
def test_a_prompt_that_crashes_is_refused_and_its_schema_is_not(fake, serve, count, statuses):
    pool = serve(*(endpoint(f"s{n}", fake(loaded=M, script_for=on("poison", CRASH))) for n in range(count)))
    assert [say(pool, "poison", format=MENDED).status_code for _ in statuses] == statuses
    assert say(pool, "fine", format=MENDED).status_code == 200
    assert pool.metric("corral_breaker_state") == 0


def test_a_server_that_crashes_on_everything_quarantines_nothing(fake, serve):
    server = fake(loaded=M, script=CRASH)
    pool = serve(endpoint("a", server))
    assert [pool.chat(format=MENDED).status_code for _ in range(3)] == [500] * 3
    assert pool.metric("corral_breaker_state") > 0
    server.script = Script()
    assert pool.chat(format=MENDED).status_code == 200


def test_a_slow_check_that_blames_the_server_frees_the_prompt(fake, serve):
    slow = Script(status=500, error=CRASH.error, delay=1.2)
    servers = [fake(loaded=M, script=CRASH, script_for=on("'Hi'", slow)) for _ in range(2)]
    pool = serve(endpoint("a", servers[0]), endpoint("b", servers[1]))
    assert pool.chat().status_code == 500
    wait_for(lambda: not any(check.open for server in servers for check in server.checks), "the checks")
    for server in servers:
        server.script = Script()
    wait_for(lambda: pool.chat().is_success, "the prompt to be served")  # a quarantine lasts longer


@pytest.mark.parametrize("more", [{}, {"num_ctx": 5000}], ids=str)
def test_a_clients_option_that_crashes_the_model_harms_no_other_request(fake, serve, more):
    server = fake(runners=Runners(), script_for=on("num_thread", CRASH))
    pool = serve(endpoint("a", server))
    for _ in range(4):
        assert not pool.chat(options={"num_thread": 100_000} | more).is_success
    assert (pool.metric("corral_breaker_state"), pool.chat().status_code) == (0, 200)
    assert say(pool, " horse" * 6000).status_code == 200
