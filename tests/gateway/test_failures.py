"""Servers that hang, crash and vanish, seen through a real gateway."""

import asyncio
import selectors
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
from aiohttp import web

from corral_gateway.inventory.servers import LiveServer
from corral_gateway.upstream.client import Upstream
from corral_pool.snapshot import Endpoint, Server, Timeouts
from tests.gateway.pools import endpoint, lines, route, served_by
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for

M = ["m:latest"]


def _degraded(pool):
    servers = httpx.get(f"{pool.admin_url}/status", trust_env=False).raise_for_status().json()["servers"]
    return {server["endpoint"] for server in servers if server["degraded"]}


def test_a_hung_host_is_left_avoided_and_shown_as_degraded(fake, serve):
    hung, sound = fake(loaded=M, script=Script(delay=3600)), fake(loaded=M)
    limited = route("chat", "m", timeouts={"firstByte": "2s"})
    pool = serve(endpoint("hung", hung), endpoint("sound", sound, priority=1), limited)
    for _ in range(3):
        reply = pool.chat("chat")
        assert (served_by(reply), reply.headers["x-corral-reason"]) == ("sound", "failover")
    wait_for(lambda: [seen.open for seen in hung.seen] == [False], "its one call to be closed")
    assert _degraded(pool) == {"hung"}
    assert pool.metric("corral_endpoint_up") == 2
    assert pool.metric("corral_retries_total", ollama_endpoint="hung") == 1


def test_each_deadline_ends_its_own_kind_of_wait_and_frees_the_slot(fake, serve):
    server = fake(loaded=M)
    names = {"first": "firstByte", "idle": "idle", "plain": "plainReply"}
    pool = serve(endpoint("one", server), *(route(n, "m", timeouts={t: "300ms"}) for n, t in names.items()))

    server.script = Script(delay=3600)
    assert pool.chat("first").status_code == 504
    assert pool.chat("plain", stream=False).status_code == 504
    server.script = Script(ending="hang")
    *tokens, last = lines(pool.chat("idle"))
    assert len(tokens) == 3
    assert "nothing more" in last["error"]

    server.script = Script(delay=0.6)
    assert pool.chat("first", stream=False).json()["done"]
    assert lines(pool.chat("plain"))[-1]["done"]
    assert pool.chat("idle", stream=False).json()["done"]
    assert _degraded(pool) == set()


def test_nothing_but_the_routes_deadline_limits_the_wait_for_a_first_byte(fake):
    """The event loop's clock jumps 14 minutes while the call is open, which fires any library's timer."""
    assert Timeouts().first_byte == 15 * 60
    server = fake(script=Script(gate=Event()))

    class Loop(asyncio.SelectorEventLoop):
        ahead = 0

        def time(self):
            return super().time() + self.ahead

    async def call():
        upstream, live = Upstream(), LiveServer(Endpoint(name="one"), Server(name="one", url=server.url))
        post = asyncio.create_task(upstream.post(live, "/api/chat", [b'{"model":"m","stream":false}'], {}))
        await asyncio.to_thread(wait_for, lambda: server.seen, "the call")
        asyncio.get_running_loop().ahead = 14 * 60
        await asyncio.sleep(0.1)
        server.script.gate.set()
        return await (await post).read_all(2**20)

    with asyncio.Runner(loop_factory=lambda: Loop(selectors.DefaultSelector())) as runner:
        assert b'"done": true' in runner.run(call())


def test_bad_requests_cannot_take_the_pool_out(fake, serve):
    errors = {
        b"poison": (500, "model runner has unexpectedly stopped"),
        b"wrong": (400, "invalid request"),
        b"deep": (500, "invalid JSON schema in format"),
    }
    met = []

    async def fail(request):
        for word, (status, message) in errors.items():
            if word in await request.read():
                met.append(word)
                return web.json_response({"error": message}, status=status)
        return None

    pool = serve(*(endpoint(name, fake(loaded=M, intercept=fail)) for name in "abcd"))

    def statuses(word):
        return [pool.chat(messages=[{"role": "user", "content": word}]).status_code for _ in range(16)]

    assert statuses("wrong") == [400] * 16
    assert statuses("deep") == [400] * 16
    assert (len(met), pool.metric("corral_retries_total"), _degraded(pool)) == (32, 0, set())
    assert statuses("poison") == [500] + [503] * 15
    assert (met.count(b"poison"), _degraded(pool)) == (2, set())
    assert statuses("fine") == [200] * 16


def test_a_failing_model_is_avoided_until_a_trial_succeeds(fake, serve):
    models = ["m:latest", "n:latest"]
    shaky = fake(models=models, loaded=models, scripts={"m:latest": Script(status=500)})
    pool = serve(endpoint("shaky", shaky), endpoint("sound", fake(models=models, loaded=models), priority=1))
    assert {served_by(pool.chat()) for _ in range(3)} == {"sound"}
    assert _degraded(pool) == {"shaky"}
    assert served_by(pool.chat("n")) == "shaky"
    shaky.scripts = {}
    wait_for(lambda: served_by(pool.chat()) == "shaky", "a trial")
    assert _degraded(pool) == set()


@pytest.mark.slow
def test_no_request_is_lost_when_one_of_three_servers_stops_freezes_and_returns(fake, serve):
    servers = [fake(loaded=M, script=Script(delay=0.05, pause=0.02)) for _ in range(3)]
    pool = serve(*(endpoint(name, server, parallel=2) for name, server in zip("abc", servers, strict=True)))
    victim, over, replies = servers[0], Event(), []

    def load():
        while not over.is_set():
            replies.append(pool.chat())

    def wait_until_it_serves():
        count = len(victim.seen)
        wait_for(lambda: len(victim.seen) > count + 4, "the server to get work")

    with ThreadPoolExecutor(9) as threads:
        clients = [threads.submit(load) for _ in range(9)]
        try:
            wait_until_it_serves()
            victim.stop()
            pool.wait_until_up("a", up=False)
            victim.start()
            wait_until_it_serves()
            victim.frozen = True
            pool.wait_until_up("a", up=False)
            wait_for(lambda: not pool.metric("corral_inflight_requests", ollama_endpoint="a"), "its requests")
            victim.frozen = False
            wait_until_it_serves()
        finally:
            over.set()
        for client in clients:
            client.result()

    assert {reply.status_code for reply in replies} == {200}
    broken = [reply for reply in replies if not lines(reply)[-1].get("done")]
    assert len(broken) <= 4  # its two slots, twice
    for reply in broken:
        assert served_by(reply) == "a"
        assert "message" in lines(reply)[0]
        assert "error" in lines(reply)[-1]
    assert pool.metric("corral_queue_depth") == pool.metric("corral_inflight_requests") == 0
