"""What a client's load options and a route's `keepAlive` cost the other requests: nothing."""

import asyncio
import threading

import pytest
from aiohttp import web

from tests.gateway.pools import bearer, endpoint, key, route, served_by
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for

M = ["m:latest"]
NO_MEMORY = [
    "model requires more system memory (61.2 GiB) than is available (22.0 GiB)",
    "llama runner process has terminated: cudaMalloc failed: out of memory",
    "llama runner process has terminated: signal: killed",
    "memory layout cannot be allocated with num_gpu = 99",
    "model failed to load, this may be due to resource limitations or an internal error",
]


class Small:
    """An `intercept` for a server that fails to load with any of the client's options."""

    def __init__(self, error=NO_MEMORY[0]):
        self.error, self.failed = error, 0

    async def __call__(self, request):
        if request.path in ("/api/chat", "/api/generate") and (await request.json()).get("options"):
            self.failed += 1
            return web.json_response({"error": self.error}, status=500)
        return None


@pytest.mark.parametrize("options", [{"num_gpu": 99}, {"num_batch": 65536}], ids=str)
def test_options_that_do_not_fit_are_that_callers_error_alone(fake, serve, options):
    small, callers = Small(), [f"caller-{number}" for number in range(len(NO_MEMORY))]
    pool = serve(endpoint("a", fake(loaded=M, intercept=small)), *map(key, [*callers, "bob"]))
    [(name, value)] = options.items()
    for caller, small.error in zip(callers, NO_MEMORY, strict=True):
        for _ in range(4):
            reply = pool.chat(headers=bearer(caller), options=options)
            assert reply.status_code == 400
            assert f"does not fit into memory with {name} {value}: {small.error}" in reply.json()["error"]
        assert pool.chat(headers=bearer(caller)).is_success
    assert small.failed == len(callers)  # each try could have evicted every other model
    assert pool.metric("corral_breaker_state") == 0
    assert pool.http.get("/v1/health", headers=bearer("bob")).json()["status"] == "ok"
    assert pool.chat(headers=bearer("bob")).headers["x-corral-reason"] != "failover"


@pytest.mark.parametrize("error", NO_MEMORY)
def test_a_num_ctx_that_does_not_fit_is_tried_once_and_is_its_callers_error_alone(fake, serve, error):
    small = Small(error)
    pool = serve(endpoint("a", fake(loaded=M, intercept=small)), *map(key, ["ann", "bob"]))
    replies = [pool.chat(headers=bearer(name), options={"num_ctx": 131072}) for name in ["ann", "bob"] * 4]
    assert all("does not fit into memory with num_ctx" in reply.json()["error"] for reply in replies)
    assert ({reply.status_code for reply in replies}, error in replies[0].json()["error"]) == ({400}, True)
    assert (small.failed, pool.metric("corral_breaker_state")) == (1, 0)
    assert pool.chat(headers=bearer("bob")).headers["x-corral-reason"] != "failover"


def test_a_larger_server_is_found_but_not_by_trying_the_whole_pool(fake, serve):
    small = Small()
    servers = [endpoint(f"small-{number}", fake(loaded=M, intercept=small)) for number in range(6)]
    pool = serve(*servers)
    assert pool.chat(options={"num_ctx": 8192}).status_code == 400
    assert small.failed == 2
    pool.change(servers[0], endpoint("large", fake(), priority=1))
    pool.wait_until_up("large")
    assert served_by(pool.chat(options={"num_ctx": 8000})) == "large"


@pytest.mark.parametrize("asked", [{}, {"num_ctx": 512}, {"num_thread": 2}], ids=str)
def test_a_server_short_of_memory_for_a_usual_request_is_still_blamed(fake, serve, asked):
    pool = serve(endpoint("a", fake(loaded=M, script=Script(status=500, error=NO_MEMORY[0]))))
    assert [pool.chat(options=asked).status_code for _ in range(4)] == [500] * 4
    assert pool.metric("corral_breaker_state", model="m:latest") > 0


@pytest.mark.parametrize(
    "error",
    [
        "llama runner process has terminated: CUDA error: no CUDA-capable device is detected",
        "llama runner process has terminated: exit status 2",
        "an error was encountered while running the model: CUDA error: an illegal memory access",
    ],
)
def test_a_broken_server_is_blamed_whatever_options_its_clients_send(fake, serve, error):
    broken = Small(error)
    pool = serve(endpoint("broken", fake(intercept=broken)), endpoint("sound", fake(), priority=1))
    assert {served_by(pool.chat(options={"num_ctx": 8192})) for _ in range(6)} == {"sound"}
    assert pool.metric("corral_breaker_state", model="m:latest") > 0


def test_options_that_did_not_fit_go_elsewhere_first_and_the_rest_stay(fake, serve):
    small = Small()
    pool = serve(endpoint("small", fake(loaded=M, intercept=small)), endpoint("large", fake(), priority=1))
    assert {served_by(pool.chat(options={"num_ctx": 8192})) for _ in range(6)} == {"large"}
    assert (small.failed, served_by(pool.chat())) == (1, "small")


def test_keep_alive_on_v1_takes_no_call_of_its_own(fake, serve):
    server = fake(loaded=M)
    pool = serve(endpoint("a", server), route("chat", "m", keepAlive="1h"))
    for stream in (False, True):
        assert pool.chat("chat", "/v1/chat/completions", stream=stream).is_success
    assert [seen.body["keep_alive"] for seen in server.seen] == [3600, 3600]


def test_keep_alive_on_a_relayed_route_holds_up_neither_the_reply_nor_the_slot(fake, serve):
    calls, answered = [], threading.Event()

    async def slow_load(request):
        if request.path == "/api/generate":
            calls.append(call := {"keep_alive": (await request.json())["keep_alive"], "open": True})
            try:
                while not answered.is_set():
                    await asyncio.sleep(0.01)
            finally:
                call["open"] = False

    pool = serve(
        endpoint("a", fake(loaded=M, intercept=slow_load, profile="new"), parallel=1),
        route("chat", "m", keepAlive="1h"),
    )
    for _ in range(2):
        assert pool.chat("chat", "/v1/responses/compact", input="Hello").is_success
    assert wait_for(lambda: calls, "the call") == [{"keep_alive": 3600, "open": True}]
    answered.set()
