"""Clients that ask for another protocol, pipeline, or stop reading."""

import asyncio
import json
import time
from contextlib import ExitStack

import psutil
import pytest

from corral_gateway.access.body_budget import BodyBudget
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.server import Server, listen
from tests.gateway import raw
from tests.gateway.pools import HELLO, Pool, endpoint, route
from tests.lab.corral import Sidecar
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.processes import wait_for

CHAT = json.dumps({"model": "m", "messages": HELLO, "stream": False}).encode()
CLOSE = {"Connection": "close"}
UPGRADES = {
    "java": {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAAP__"},
    "websocket": {"Connection": "Upgrade", "Upgrade": "websocket"},
}


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    home = tmp_path_factory.mktemp("upgrades")
    with (
        FakeOllama() as server,
        Pool(home, [endpoint("a", server)]) as pool,
        Sidecar(home, pool.url) as sidecar,
    ):
        yield {"gateway": pool.port, "sidecar": sidecar.port}


def _requests(headers):
    """One request in each framing, as the pieces in which it is sent."""
    large = CHAT + b" " * 300_000
    chunked = raw.head("/api/chat", None, headers | {"Transfer-Encoding": "chunked"})
    yield [raw.head("/api/chat", len(CHAT), headers) + CHAT]
    yield [raw.head("/api/chat", len(CHAT), headers), CHAT]
    yield [raw.head("/api/chat", len(large), headers) + large[:9], large[9:]]
    yield [chunked[:30], chunked[30:] + b"%x\r\n%s\r\n0\r\n\r\n" % (len(CHAT), CHAT)]


@pytest.mark.parametrize("upgrade", UPGRADES)
@pytest.mark.parametrize("through", ["gateway", "sidecar"])
def test_a_request_that_offers_an_upgrade_is_served_as_http_1(ports, through, upgrade):
    with raw.connect(ports[through]) as connection:
        for pieces in _requests(UPGRADES[upgrade]):
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.02)
            status, body = raw.read_reply(connection)
            assert (status, json.loads(body).get("done")) == (200, True)
        connection.sendall(raw.head("/", None, UPGRADES[upgrade], "GET"))
        assert raw.read_reply(connection) == (200, b"Ollama is running")


def test_pipelined_requests_are_each_answered_and_connect_is_refused(ports):
    with raw.connect(ports["gateway"]) as connection:
        first, last = (raw.head("/api/chat", len(CHAT), h) for h in (UPGRADES["java"], CLOSE))
        connection.sendall(first + CHAT + first + CHAT + last + CHAT)
        assert connection.makefile("rb").read().count(b'"done": true') == 3
    with raw.connect(ports["gateway"]) as connection:
        connection.sendall(raw.head("localhost:1", None, method="CONNECT"))
        assert raw.read_reply(connection)[0] == 400


def _is_connected(pool, client):
    ours = client.getsockname()[1]
    return any(each.raddr and each.raddr.port == ours for each in psutil.Process(pool.pid).net_connections())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"messages": HELLO}),
        ("/v1/chat/completions", {"messages": HELLO}),  # one plain reply, which is all written at once
        ("/v1/agent/run", {"input": "Hi", "stream": True}),
    ],
)
@pytest.mark.parametrize("stopping", [False, True])
def test_a_client_that_stops_reading_is_dropped_at_the_idle_timeout(fake, serve, path, fields, stopping):
    server = fake(loaded=["m:latest"])
    pool = serve(
        endpoint("a", server), route("chat", "m", timeouts={"idle": "1s"}), args=["--shutdown-grace", "600"]
    )
    assert pool.http.post("/v1/agent/run", json={"model": "chat", "input": "Hi"}).is_success
    server.script = Script(tokens=300, text=lambda _: "x" * 100_000)
    with raw.send(pool.port, path, {"model": "chat", **fields}) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        if stopping:
            psutil.Process(pool.pid).terminate()
            assert pool.wait(timeout=20) == 0
        else:
            wait_for(lambda: not _is_connected(pool, client), "the connection to close", timeout=20)
            assert not pool.metric("corral_inflight_requests")
            assert not pool.metric("corral_breaker_state")


@pytest.mark.slow
def test_a_slow_reader_gets_the_whole_answer_and_the_server_no_blame(fake, serve):
    server = fake(loaded=["m:latest"], script=Script(tokens=300, text=lambda _: "x" * 100_000))
    pool = serve(endpoint("a", server), route("chat", "m", timeouts={"idle": "2s"}))
    with ExitStack() as stack:
        reply, size = stack.enter_context(pool.stream("chat")), 0
        for line in reply.iter_lines():
            size += len(json.loads(line)["message"]["content"])
            time.sleep(0.015)
    assert size == 30_000_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_is_slower_than_the_kernels_buffer_is_not_taken_for_stalled(fake, serve, stream):
    server = fake(loaded=["m:latest"], script=Script(tokens=120, text=lambda _: "x" * 100_000))
    pool = serve(endpoint("a", server), route("chat", "m", timeouts={"idle": "2s"}))
    with raw.send(
        pool.port, "/api/chat", {"model": "chat", "messages": HELLO, "stream": stream}, CLOSE
    ) as client:
        for _ in range(40):
            assert client.recv(30_000)
            time.sleep(0.1)
        assert b'"eval_count"' in client.makefile("rb").read()[-200:]


def test_a_sidecar_drops_a_client_that_stops_reading_at_the_routes_timeout(fake, serve, tmp_path):
    server = fake(loaded=["m:latest"], script=Script(tokens=300, text=lambda _: "x" * 100_000))
    pool = serve(endpoint("a", server), route("chat", "m", timeouts={"idle": "1s"}))
    with (
        Sidecar(tmp_path, pool.url, "--shutdown-grace", "600") as sidecar,
        raw.send(sidecar.port, "/api/chat", {"model": "chat", "messages": HELLO}) as client,
    ):
        assert b"idle" not in client.recv(500)
        psutil.Process(sidecar.pid).terminate()
        assert sidecar.wait(timeout=20) == 0


async def test_a_connection_is_closed_once_it_has_been_idle_for_the_keep_alive_time():
    async def slow(exchange):
        await asyncio.sleep(0.5)
        await exchange.reply(200, b"text/plain", b"done")

    async def app(scope, receive, send):
        await HttpExchange(scope, receive, send, BodyBudget(0)).serve(slow)

    server, listener = Server(app), listen("127.0.0.1", 0, "")
    server.config.timeout_keep_alive = 0.4
    serving = asyncio.create_task(server.serve([listener]))
    for request, ending in ((raw.head("/", None, method="GET"), b"done"), (b"", b"")):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(request)
        assert (await asyncio.wait_for(reader.read(), 30))[-4:] == ending
        writer.close()
    server.should_exit = True
    await serving
