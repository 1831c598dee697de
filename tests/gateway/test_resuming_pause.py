"""What else can happen while an answer waits to go on."""

from contextlib import contextmanager

import psutil
import pytest

from tests.gateway.pools import bearer, endpoint, key, route
from tests.gateway.prompts import body
from tests.gateway.resuming import (
    QUESTION,
    Faults,
    ask,
    counting,
    error_of,
    frames,
    streams,
    wait_until_idle,
    writing,
)
from tests.lab.fake_ollama import Fault
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey

pytestmark = pytest.mark.slow

PATIENT = route("patient", "m", timeouts={"unavailable": "10m"})


@pytest.fixture
def server(fake):
    return fake(**writing(Faults()))


@contextmanager
def paused(pool, server):
    """The pool's only server is down within the block. Gives a list, which in the end has the frames."""
    server.script_for.append(Fault("hung", lines=3))
    request, got = body("/api/chat", QUESTION, "patient", stream=True), []
    with pool.http.stream("POST", "/api/chat", json=request) as reply:
        lines = reply.iter_lines()
        start = [next(lines) for _ in range(3)]
        server.stop()
        pool.wait_until_up("only", up=False)
        yield got
        got += frames("\n".join([*start, *lines]))


def test_the_answer_goes_on_at_a_server_that_takes_the_dead_ones_place(fake, serve, server):
    pool = serve(endpoint("only", server), PATIENT)
    whole = frames(ask(pool, model="patient").text)
    with paused(pool, server) as got:
        pool.change(endpoint("new", fake(**writing(None))), PATIENT)
    assert got == whole
    wait_until_idle(pool)


def test_the_answer_does_not_go_on_with_a_routes_new_options(serve, server):
    pool = serve(endpoint("only", server), PATIENT)
    whole = frames(ask(pool, model="patient").text)
    changed = route("patient", "m", options={"top_k": 3}, timeouts={"unavailable": "1s"})
    with paused(pool, server) as got:
        pool.change(endpoint("only", server), changed)
        server.start()
    assert "no server with the same model" in error_of(got, whole)
    assert len(streams(server)) == 2


def test_the_answer_of_a_revoked_key_does_not_go_on(serve, server):
    pool = serve(endpoint("only", server), PATIENT, key("ann"), key("bob"))
    pool.http.headers.update(bearer("ann"))
    whole = frames(ask(pool, model="patient").text)
    with counting(pool) as outcomes, paused(pool, server) as got:
        pool.change(endpoint("only", server), PATIENT, key("bob"))
        server.start()
    assert "not resumed" in error_of(got, whole)
    assert (outcomes, len(server.seen)) == ({"failed": 1}, 2)
    wait_until_idle(pool)


def test_a_shutdown_ends_the_answer_in_an_error(serve, server):
    pool = serve(endpoint("only", server), PATIENT, args=["--shutdown-grace", "0.2"])
    whole = frames(ask(pool, model="patient").text)
    with paused(pool, server) as got:
        psutil.Process(pool.pid).terminate()
    assert "shut" in error_of(got, whole)


def test_a_second_gateway_finds_the_slot_and_the_quota_free_afterwards(serve, server, tmp_path):
    with Valkey(tmp_path) as valkey:
        manifests = endpoint("only", server), PATIENT, key("ann", maxConcurrent="1")
        first, second = pools = [serve(*manifests, args=("--valkey", valkey.url)) for _ in range(2)]
        wait_for(lambda: all(pool.metric("corral_valkey_up") for pool in pools), "Valkey to be joined")
        first.http.headers.update(bearer("ann"))
        with paused(first, server) as got:
            server.start()
        second.wait_until_up("only")
        assert got == frames(ask(second, model="patient", headers=bearer("ann")).text)
