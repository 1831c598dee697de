"""A model with no server stays listed, and its requests wait while one may still come."""

import asyncio
import json
import threading
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest
from aiohttp import web

from corral_pool.snapshot import Key, Queue, hash_key
from tests.gateway.pools import HELLO, bearer, endpoint, key_of, lines, route, served_by
from tests.gateway.snapshots import DETAILS, declaring, pod, routed, scaling
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.processes import free_port, wait_for

IMPATIENT = (routed("m:latest", unavailable=0),)  # so a wait for a server that is down would fail at once


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


def listed(pool):
    return [model["name"] for model in pool.http.get("/api/tags").json()["models"]]


def is_whole(reply):
    return reply.status_code == 200 and lines(reply)[-1]["done"]


def test_a_declared_model_is_listed_and_shown_by_a_gateway_that_never_saw_a_server(pushed):
    pushed.push(scaling(max_context=8192), model_details=(DETAILS,), routes=(routed("m:latest"),))
    tags = pushed.http.get("/api/tags").json()["models"]
    assert {(tag["name"], tag["size"]) for tag in tags} == {("m:latest", 7), ("r:latest", 7)}
    for name in ("m", "r"):
        shown = pushed.http.post("/api/show", json={"model": name, "verbose": True}).json()
        assert shown["capabilities"] == ["completion", "tools"]
        assert shown["model_info"]["llama.context_length"] == 8192
        assert pushed.http.get(f"/v1/models/{name}").status_code == 200
    assert pushed.http.get("/api/ps").json() == {"models": []}
    assert pushed.report().demand["gpu"].idle_seconds is None


@pytest.mark.parametrize("details", [(), (DETAILS.model_copy(update={"entry": "[]"}),)])
def test_a_model_that_was_never_described_is_listed_by_its_name(pushed, details):
    pushed.push(declaring(), model_details=details)
    assert listed(pushed) == ["m:latest"]
    assert pushed.http.post("/api/show", json={"model": "m"}).json()["capabilities"] == ["completion"]


def test_at_a_chosen_zero_the_pool_is_healthy_and_an_apps_pull_succeeds(pushed):
    keys = (Key(name="root", sha256=hash_key(key_of("root").encode()), admin=True),)
    pushed.push(scaling(), keys=keys)
    health = pushed.http.get("/v1/health")
    assert (health.status_code, health.json()["status"]) == (200, "ok")
    assert lines(pushed.http.post("/api/pull", json={"model": "m"}))[-1] == {"status": "success"}
    update = pushed.http.post("/api/pull", json={"model": "m"}, headers=bearer("root"))
    assert (update.status_code, "scaled to zero" in update.text) == (503, True)

    pushed.push(declaring(), keys=keys)
    assert pushed.http.get("/v1/health").status_code == 503


def test_a_chat_with_no_model_named_wakes_the_declared_one(pushed, fake):
    pushed.push(scaling(), model_details=(DETAILS,))
    reply = pushed.later(pushed.http.post, "/v1/agent/run", json={"input": "Hello"})
    pushed.wait_for_queue(1)
    pushed.push(scaling(pod(fake())), model_details=(DETAILS,))
    assert reply.result().status_code == 200


def test_what_only_routes_may_use_is_not_listed_under_its_own_name(pushed):
    pushed.push(declaring(routes_only=True), routes=(routed("m:latest"),))
    assert listed(pushed) == ["r:latest"]
    assert pushed.chat("m").status_code == 404


def test_a_request_waits_while_a_server_is_added_starts_and_pulls(pushed):
    def step(*servers):
        pushed.push(scaling(*servers), routes=IMPATIENT)

    step()
    replies = [pushed.later(pushed.chat, "r") for _ in range(3)]
    pushed.wait_for_queue(3)
    server = FakeOllama(models=())
    step(pod(server, ready=False))
    wait_for(lambda: pushed.report().servers[0].problem, "a probe")
    with server:
        pushed.wait_for_health("up")
        assert not any(reply.done() for reply in replies)
        server.models = ("m:latest",)
        assert all(is_whole(reply.result()) for reply in replies)
    assert (len(server.seen), server.most_at_once) == (3, 1)


def test_a_waiting_request_is_written_by_the_details_of_the_server_that_came(pushed, fake):
    gate = threading.Event()

    async def slow_to_show(request):
        while request.path == "/api/show" and not gate.is_set():
            await asyncio.sleep(0.01)

    pushed.push(scaling())
    reply = pushed.later(pushed.chat)
    pushed.wait_for_queue(1)
    server = fake(intercept=slow_to_show)
    pushed.push(scaling(pod(server)))
    pushed.wait_for_queue(0)
    assert server.seen == []
    gate.set()
    assert is_whole(reply.result())
    assert len(server.seen) == 1


@pytest.mark.parametrize("models", [("m:latest",), ()], ids=["declared", "undeclared"])
def test_a_restart_of_the_only_pod_fails_no_request(pushed, fake, models):
    old, new = fake(), fake()
    pushed.push(declaring(pod(old), models=models))
    assert is_whole(pushed.chat())
    replies = []
    for servers in ([pod(old, ready=False, terminating=True)], [], [pod(nowhere(), ready=False)]):
        pushed.push(declaring(*servers, models=models))
        replies.append(pushed.later(pushed.chat))
        pushed.wait_for_queue(len(replies))
        assert listed(pushed) == ["m:latest"]
    pushed.push(declaring(pod(new), models=models))
    assert all(is_whole(reply.result()) for reply in replies)
    assert (len(old.seen), len(new.seen)) == (1, 3)


def test_a_new_pod_with_an_empty_disk_gets_no_request_for_what_the_old_one_had(pushed, fake):
    old, new = fake(), fake(models=())
    pushed.push(declaring(pod(old)))
    assert is_whole(pushed.chat())
    pushed.push(declaring(pod(old, ready=False, terminating=True)))
    reply = pushed.later(pushed.chat)
    pushed.wait_for_queue(1)
    pushed.push(declaring(pod(new, ready=False)))
    pushed.wait_for_health("up")
    assert new.seen == []
    new.models = ("m:latest",)
    assert is_whole(reply.result())


def test_an_undeclared_model_goes_once_the_next_pod_lacks_it(pushed, fake):
    pushed.push(declaring(pod(fake()), models=()))
    assert is_whole(pushed.chat())
    pushed.push(declaring(models=()))
    reply = pushed.later(pushed.chat)
    pushed.wait_for_queue(1)
    pushed.push(declaring(pod(fake(models=())), models=()))
    assert reply.result().status_code == 503
    assert "no server has it" in reply.result().json()["error"]
    assert (listed(pushed), pushed.chat().status_code) == ([], 404)


@pytest.mark.parametrize("noticed", [True, False])
def test_a_request_waits_for_a_server_that_is_down(fake, serve, noticed):
    server = fake()
    pool = serve(endpoint("a", server))
    server.stop()
    if noticed:
        pool.wait_until_up("a", False)
    replies = []
    thread = threading.Thread(target=lambda: replies.append(pool.chat()))
    thread.start()
    wait_for(lambda: pool.metric("corral_queue_depth") == 1, "the request to wait")
    server.start()
    thread.join()
    assert is_whole(replies[0])


def test_a_request_waits_for_a_server_that_only_one_of_its_two_endpoints_has_found_down(pushed, fake):
    server = fake()
    pushed.push(declaring(pod(server), name="a", priority=1), declaring(pod(server), name="b"))
    pushed.wait_for_health("up", "up")
    server.stop()
    reply = pushed.later(pushed.chat)
    pushed.wait_for_queue(1)
    server.start()
    assert is_whole(reply.result())


def test_a_fallback_that_is_up_spares_the_wait(fake, serve):
    first, second = fake(), fake(models=["other:latest"])
    backends = "m", {"model": "other", "priority": 1}
    pool = serve(endpoint("a", first), endpoint("b", second), route("r", *backends))
    first.stop()
    assert served_by(pool.chat("r")) == "b"


@pytest.mark.parametrize("spec", [{"optional": True}, {"drain": True}])
def test_nothing_waits_for_an_endpoint_that_is_optional_or_drains(pushed, spec):
    for servers in ([], [pod(nowhere())]):
        pushed.push(declaring(*servers, **spec), routes=(routed("m:latest", unavailable=3600),))
        reply = pushed.chat("r")
        assert reply.status_code == 503
        assert "waiting" not in reply.json()["error"]


@pytest.mark.parametrize("ready", [True, False])
def test_nothing_waits_for_a_scaled_server_whose_credential_is_wrong(pushed, fake, ready):
    async def refuse(request):
        return web.json_response({"error": "unauthorized"}, status=401)

    pushed.push(scaling(pod(fake(intercept=refuse), ready=ready)), routes=(routed("m:latest", queue=5),))
    reply = pushed.chat("r")
    assert reply.status_code == 503
    assert "wait" not in reply.json()["error"]


@pytest.mark.slow
def test_a_second_outage_is_waited_for_as_long_as_the_first(pushed, fake):
    gate, patient = threading.Event(), (routed("m:latest", unavailable=3600),)
    server = fake(script=Script(gate=gate))
    pushed.push(declaring(pod(server)), routes=patient)
    running = pushed.later(pushed.chat, "r")
    wait_for(lambda: server.seen, "the slot to be taken")
    pushed.push(declaring(), routes=patient)
    waiting = pushed.later(pushed.chat, "r")
    pushed.wait_for_queue(1)
    pushed.push(declaring(pod(server)), routes=patient)
    pushed.wait_for_health("up")
    time.sleep(0.5)  # so that the first outage began longer ago than the second may last

    began = time.monotonic()
    pushed.push(declaring(), routes=(routed("m:latest", unavailable=0.5),))
    status, waited = waiting.result().status_code, time.monotonic() - began
    gate.set()
    assert (status, running.result().status_code) == (503, 200)
    assert waited >= 0.5


@pytest.mark.slow
def test_the_models_of_a_pod_that_has_gone_stay_while_it_ends_an_answer(pushed, fake):
    gate, probes = threading.Event(), []

    async def count(request):
        if request.path == "/api/ps":
            probes.append(request.path)

    server = fake(script=Script(gate=gate), intercept=count)
    pushed.push(declaring(pod(server), models=()))
    running = pushed.later(pushed.chat)
    wait_for(lambda: server.seen, "the request")
    pushed.push(declaring(models=()))
    probes.clear()
    wait_for(lambda: len(probes) >= 2, "a whole probe of the Pod that has gone")
    models = listed(pushed)
    gate.set()
    assert (models, is_whole(running.result())) == (["m:latest"], True)


def test_errors_say_what_was_waited_for(pushed, fake):
    def error(endpoint, health, **timeouts):
        pushed.push(endpoint, routes=(routed("m:latest", **timeouts),))
        pushed.wait_for_health(*health)
        reply = pushed.chat("r")
        assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
        return reply.json()["error"]

    overdue = "the route's queue timeout passed while model 'r' waited for "
    assert error(scaling(), [], queue=0.1) == overdue + "endpoint gpu to start a server"
    assert (
        error(declaring(pod(nowhere(), ready=False)), ["down"], queue=0.1)
        == overdue + "server gpu/p0 to start"
    )
    assert (
        error(declaring(pod(fake(models=()))), ["up"], queue=0.1)
        == overdue + "server gpu/p0 to pull m:latest"
    )
    assert " s for endpoint gpu to get a server: " in error(declaring(), [], unavailable=0.1)
    assert " s for server gpu/p0 to come back: " in error(
        declaring(pod(nowhere())), ["down"], unavailable=0.1
    )
    assert pushed.metric("corral_queue_depth") == 0


def test_a_model_that_cannot_be_pulled_is_refused_at_once_and_wakes_nothing(pushed):
    pushed.push(scaling(problem="the registry has no such model"))
    reply = pushed.chat()
    assert reply.status_code == 404
    assert reply.json()["error"].endswith("cannot pull m:latest: the registry has no such model")
    assert listed(pushed) == []
    assert pushed.report().demand["gpu"].idle_seconds is None


def test_a_failing_pull_of_a_model_that_was_pulled_before_is_waited_for_like_an_outage(pushed, fake):
    failing = declaring(pod(fake(models=())), problem="the download stalled")
    pushed.push(failing, model_details=(DETAILS,), routes=(routed("m:latest", unavailable=0.1),))
    error = pushed.chat("r").json()["error"]
    assert error.endswith("to pull m:latest: endpoint gpu cannot pull m:latest: the download stalled")


def test_an_embedding_does_not_wait_for_a_fallback_that_it_may_not_use(pushed):
    pushed.push(scaling(), routes=(routed("embed:latest", "m:latest"),))
    assert pushed.http.post("/api/embed", json={"model": "r", "input": "a"}).status_code == 503
    assert pushed.report().demand["gpu"].idle_seconds is None


def test_waiting_requests_obey_the_queues_length_and_leave_it_when_they_hang_up(pushed):
    pushed.push(scaling(), routes=(routed("m:latest").model_copy(update={"queue": Queue(max_length=1)}),))
    with closing(HTTPConnection("127.0.0.1", pushed.port)) as leaving:
        leaving.request("POST", "/api/chat", json.dumps({"model": "r", "messages": HELLO}))
        pushed.wait_for_queue(1)
        assert "too many requests are waiting" in pushed.chat("r").json()["error"]
    pushed.wait_for_queue(0)
    assert pushed.report().demand["gpu"].waiting == 0
    wait_for(lambda: pushed.metric("corral_requests_total", status="499") == 1, "its record")


def test_an_unready_pod_that_answers_serves_only_when_no_other_can(pushed, fake):
    gate = threading.Event()
    ready, unready = fake(script=Script(gate=gate)), fake()
    pushed.push(declaring(pod(ready), pod(unready, "p1", ready=False)))
    pushed.wait_for_health("up", "up")
    assert [server.degraded for server in pushed.report().servers] == ["", "its Pod is not ready"]
    replies = [pushed.later(pushed.chat) for _ in range(2)]
    pushed.wait_for_queue(1)
    assert unready.seen == []

    # As when a node has lost the API server for too long.
    pushed.push(declaring(pod(ready, ready=False), pod(unready, "p1", ready=False)))
    wait_for(lambda: unready.seen, "the waiting request to go to the free Pod")
    gate.set()
    assert all(is_whole(reply.result()) for reply in replies)


def test_a_pod_that_is_unready_for_a_model_that_cannot_be_pulled_serves_the_rest(pushed, fake):
    gate = threading.Event()
    servers = fake(script=Script(gate=gate)), fake(script=Script(gate=gate))
    both = declaring(pod(servers[0]), pod(servers[1], "p1", ready=False))
    misspelt = declaring(models=("n:latest",), problem="the registry has no such model")
    pushed.push(both.model_copy(update={"models": both.models + misspelt.models}))
    pushed.wait_for_health("up", "up")
    replies = [pushed.later(pushed.chat) for _ in servers]
    wait_for(lambda: all(server.seen for server in servers), "a request on each")
    gate.set()
    assert all(is_whole(reply.result()) for reply in replies)
