"""Growing and cutting where servers, probes and estimates mislead the gateway."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from tests.gateway.pools import endpoint, route
from tests.gateway.prompts import too_long
from tests.gateway.test_context import ask, contexts, words
from tests.lab.fake_ollama import Runners, Script
from tests.lab.processes import wait_for

DENSE = "{;" * 300  # 600 tokens, which the estimate takes for 150


def test_requests_that_share_a_load_which_runs_out_of_memory_get_a_smaller_one(fake, serve):
    runners = Runners(trained=65536, out_of_memory_at=16384, gate=threading.Event())
    server = fake(runners=runners)
    pool = serve(endpoint("a", server, parallel=4))
    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(ask, pool, words(7000)) for _ in range(4)]
        wait_for(lambda: runners.loading == 4, "all to wait for the load")
        runners.gate.set()
    assert {reply.result().headers["x-corral-context"] for reply in replies} == {"8192"}
    assert contexts(server).count(16384) == 4


def test_a_listed_context_that_keeps_running_out_of_memory_ends_the_request(fake, serve):
    script = Script(status=500, error="CUDA error: out of memory")
    server = fake(runners=Runners(16384, trained=65536), loaded=["m:latest"], script=script)
    reply = ask(serve(endpoint("a", server)), "Hello")
    assert ("out of memory" in reply.text, len(server.seen) <= 3) == (True, True)


def test_a_default_that_no_probe_shows_is_outgrown(fake, serve):
    async def blind(request):
        return web.json_response({"models": []}) if request.path == "/api/ps" else None

    for profile in ("0.24", "new"):
        server = fake(runners=Runners(trained=4096), intercept=blind, profile=profile)
        reply = ask(serve(endpoint("a", server)), DENSE)
        assert (reply.status_code, reply.headers.get("x-corral-context")) == (200, "4096")
        assert len(server.seen) == 2


def test_a_fallback_with_more_room_may_be_the_same_model(fake, serve):
    backends = [
        {"model": "m", "priority": priority, "options": {"num_ctx": size}}
        for priority, size in enumerate([512, 2048])
    ]
    pool = serve(endpoint("a", fake(runners=Runners())), route("r", *backends))
    assert ask(pool, DENSE, model="r").headers["x-corral-context"] == "2048"
    assert too_long(ask(pool, DENSE * 4, model="r"), "/api/chat")[1] == 2048


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_a_prompt_that_is_denser_at_its_end_is_cut_until_it_fits(fake, serve, path):
    pool = serve(endpoint("a", fake(runners=Runners(trained=512), profile="new")))
    reply = ask(pool, " elephant" * 1000 + DENSE * 2, path, truncate=True)
    assert (reply.status_code, reply.headers.get("x-corral-truncated")) == (200, "true")


def test_a_cut_spares_a_short_question_after_a_long_system_prompt(fake, serve):
    server = fake(runners=Runners(trained=512), profile="new")
    system, question = {"role": "system", "content": words(420)}, {"role": "user", "content": "Which one?"}
    messages = [system, {"role": "user", "content": words(400)}, question]
    pool = serve(endpoint("a", server))
    assert pool.chat(messages=messages, truncate=True).is_success
    assert server.seen[-1].body["messages"] == [system, question]
    messages[0] = {"role": "system", "content": words(600)}
    assert too_long(pool.chat(messages=messages, truncate=True), "/api/chat")[0] >= 1000


@pytest.mark.parametrize("quoted", ["prompt is too long", "out of memory"])
def test_the_models_words_in_an_error_are_not_taken_for_the_servers(fake, serve, quoted):
    garbled = Script(status=500, error=f'error parsing tool call: raw=\'{{"code":"{quoted}\', err=EOF')
    server = fake(runners=Runners(trained=32768), script_for=lambda body: "odd" in str(body) and garbled)
    pool = serve(endpoint("a", server))
    assert (ask(pool, "odd" + words(5000)).status_code, len(server.seen)) == (500, 1)
    assert ask(pool, words(5000)).is_success
    assert contexts(server) == [8192]


@pytest.mark.parametrize(
    "fields",
    [{"prompt": "The word is лошадь, or a horse. " * 100}, {"prompt": "And?", "context": [12345] * 1000}],
    ids=["escapes", "token numbers"],
)
def test_digits_that_are_not_text_cause_no_growth(fake, serve, fields):
    server = fake(runners=Runners(2048, trained=32768))
    body = json.dumps({"model": "m", **fields})
    assert serve(endpoint("a", server)).http.post("/api/generate", content=body).is_success
    assert contexts(server) == [2048]


def test_a_long_prompt_that_ran_out_of_memory_does_not_hold_its_callers_short_ones(fake, serve):
    pool = serve(endpoint("a", fake(runners=Runners(trained=65536, out_of_memory_at=16384))))
    assert "does not fit into memory" in ask(pool, words(12000), options={"num_gpu": 99}).text
    assert ask(pool, "Hello", options={"num_gpu": 99}).is_success


def test_a_prompt_whose_server_goes_while_it_waits_to_grow_is_not_called_too_long(fake, serve):
    server = fake(runners=Runners(), script=Script(gate=threading.Event()))
    pool = serve(endpoint("a", server, parallel=2))
    with pool.stream(), ThreadPoolExecutor(1) as threads:
        reply = threads.submit(ask, pool, DENSE)
        wait_for(lambda: len(server.seen) == 2 and pool.metric("corral_queue_depth"), "it to wait")
        pool.change(endpoint("a", server, parallel=2, drain=True))
        assert reply.result().status_code == 503


def test_a_failed_load_that_was_to_show_the_default_hides_a_routes_model(fake, serve):
    server = fake(models=["secret:latest"], script=Script(status=500, error="cannot load secret:latest"))
    reply = ask(serve(endpoint("a", server), route("r", "secret")), words(1000), model="r")
    assert reply.json()["error"].endswith("cannot load r")
