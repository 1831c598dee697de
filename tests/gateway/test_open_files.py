"""More clients than the limit on open files."""

import asyncio
import json
import resource
import ssl
import threading
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from tests.gateway import raw
from tests.gateway.pools import HELLO, endpoint, lines, route
from tests.lab.certificates import Authority
from tests.lab.corral import COMMANDS
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for

CHAT = {"model": "chat", "messages": HELLO, "stream": False}
CLIENTS = 1100


@pytest.fixture
def limited(tmp_path):
    """Makes a `corral` that starts under the given `ulimit`. The test itself needs more files than that."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 4096), before[1]))

    def command(ulimit):
        script = tmp_path / "limited-corral"
        script.write_text(f'#!/bin/sh\nulimit {ulimit}\nexec "{COMMANDS / "corral"}" "$@"\n')
        script.chmod(0o700)
        return script

    yield command
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def _replies(pool, gate, have_arrived):
    with ExitStack() as stack:
        clients = [stack.enter_context(raw.send(pool.port, "/api/chat", CHAT)) for _ in range(CLIENTS)]
        wait_for(have_arrived, "every request to arrive", timeout=60)
        gate.set()
        return [raw.read_reply(client) for client in clients]


def _arrived(pool):
    open_now = pool.metric("corral_queue_depth") + pool.metric("corral_inflight_requests")
    return open_now + pool.metric("corral_refusals_total") == CLIENTS


def test_the_soft_limit_is_raised(fake, serve, limited):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate))
    chat = route("chat", "m", queue={"maxLength": 2000})
    pool = serve(endpoint("a", server, parallel=32), chat, command=limited("-Sn 1024"))
    assert psutil.Process(pool.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 2 * CLIENTS
    assert {status for status, _ in _replies(pool, gate, lambda: _arrived(pool))} == {200}


@pytest.mark.parametrize("parallel", [32, 1024], ids=["clients wait", "each client needs a second file"])
def test_past_the_hard_limit_clients_are_told_and_the_rest_are_served(fake, serve, limited, parallel):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate))
    chat = route("chat", "m", queue={"maxLength": 2000})
    pool = serve(endpoint("a", server, parallel=parallel), chat, command=limited("-n 1024"))
    replies = _replies(pool, gate, lambda: _arrived(pool))
    statuses = Counter(status for status, _ in replies)
    assert statuses.keys() == {200, 503}
    assert statuses[200] > 100
    assert all(b"limit of 1,024 open files" in body for status, body in replies if status == 503)
    assert 1 <= pool.log().count("Refusing requests") < 10
    wait_for(lambda: pool.chat().is_success, "room for a new client")
    assert pool.metric("corral_refusals_total", cause="too_many_connections") >= statuses[503]
    assert (pool.metric("corral_endpoint_up"), pool.metric("corral_breaker_state")) == (1, 0)
    assert lines(pool.chat())[-1]["done"]


@pytest.mark.slow
async def test_a_burst_of_tls_handshakes_does_not_use_up_the_files(fake, serve, limited, tmp_path):
    gate, authority, pair = threading.Event(), Authority(), (tmp_path / "tls.crt", tmp_path / "tls.key")
    authority.write(*pair)
    server = endpoint("a", fake(loaded=["m:latest"], script=Script(gate=gate)), parallel=32)
    flags = "--tls-cert", pair[0], "--tls-key", pair[1]
    pool = serve(
        server, route("chat", "m", queue={"maxLength": 2000}), args=flags, command=limited("-n 1024")
    )
    trust, body = ssl.create_default_context(cadata=authority.pem), json.dumps(CHAT).encode()

    async def status():
        reader, writer = await asyncio.open_connection("127.0.0.1", pool.port, ssl=trust)
        writer.write(raw.head("/api/chat", len(body)) + body)
        try:
            return int((await reader.readline()).split()[1])
        finally:
            writer.transport.abort()

    statuses = asyncio.gather(*(status() for _ in range(CLIENTS)))
    await asyncio.to_thread(wait_for, lambda: _arrived(pool), "every request to arrive", 60)
    gate.set()
    assert set(await statuses) == {200, 503}
    assert pool.metric("corral_endpoint_up") == 1
