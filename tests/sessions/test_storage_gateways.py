"""Two real gateways on one database, on SQLite and on PostgreSQL."""

import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from tests.gateway.pools import endpoint
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for

ANSWER = "t0 t1 t2 "


@pytest.fixture
def server(fake):
    return fake()


@pytest.fixture
def start(serve, server, url):
    return lambda *args: serve(endpoint("one", server), args=["--database", url, *args])


def say(gateway, text, id=None):
    return gateway.http.post("/v1/chat", json={"input": text} | ({"session_id": id} if id else {}))


def say_once_free(gateway, text, id):
    def stored():
        response = say(gateway, text, id)
        assert response.status_code in (200, 409, 503), response.text
        return response.is_success

    wait_for(stored, "the chat to take a turn", 60)


def said(gateway, id):
    """The inputs, after checking that each has its whole answer."""
    messages = gateway.http.get(f"/v1/sessions/{id}").raise_for_status().json()["messages"]
    inputs = [message["content"] for message in messages[::2]]
    assert [message["content"] for message in messages[1::2]] == [ANSWER] * len(inputs)
    return inputs


@contextmanager
def midway(gateway, server, text, id):
    """A turn that the model is working on. It ends when the block asks for the reply."""
    gate, before = threading.Event(), len(server.seen)
    server.script = Script(gate=gate)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(say, gateway, text, id)

        def rest():
            gate.set()
            return reply.result()

        try:
            wait_for(lambda: len(server.seen) > before, "the turn to reach the model")
            yield rest
        finally:
            gate.set()


@pytest.mark.slow
def test_a_gateway_that_is_killed_or_frozen_in_a_turn_costs_only_that_turn(start, server):
    first, second = start(), start()
    id = say(first, "one").json()["session_id"]
    say(second, "two", id).raise_for_status()
    say(first, "three", id).raise_for_status()
    with midway(first, server, "killed", id):
        assert say(second, "at the same time", id).status_code == 409
        first.kill()
    assert said(second, id) == ["one", "two", "three"]
    say_once_free(second, "four", id)

    first.start()
    with midway(first, server, "frozen", id) as rest:
        process = psutil.Process(first.pid)
        process.send_signal(signal.SIGSTOP)
        server.script.gate.set()
        say_once_free(second, "five", id)
        process.send_signal(signal.SIGCONT)
        ending = rest()
    assert ending.status_code == 409

    say(second, "six", id).raise_for_status()
    second.kill()
    first.kill()
    assert said(first.start(), id) == ["one", "two", "three", "four", "five", "six"]


@pytest.fixture
def outage(request, url):
    @contextmanager
    def locked():
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            yield "database is locked"

    @contextmanager
    def crashed():
        postgres = request.getfixturevalue("postgres")
        postgres.crash()
        try:
            yield "Connection refused"
        finally:
            postgres.start()

    return locked if url.startswith("sqlite") else crashed


@pytest.mark.slow
def test_while_the_database_is_down_only_chats_fail_and_they_come_back(start, server, outage, url):
    first = start()
    id = say(first, "one").json()["session_id"]
    with midway(first, server, "lost", id) as rest, outage() as cause:
        second = start()
        refusal = say(second, "refused", id)
        ending = rest()
        assert [gateway.chat().status_code for gateway in (first, second)] == [200, 200]
    assert refusal.status_code == 503
    assert cause in refusal.json()["error"]["message"]
    assert ending.status_code == 503
    say_once_free(second, "two", id)
    say_once_free(first, "three", id)
    assert said(second, id) == ["one", "two", "three"]
    assert url.partition("@")[0] not in refusal.text + first.log() + second.log()


def test_the_ttl_flag_expires_chats(start):
    gateway = start("--session-ttl", "1s")
    id = say(gateway, "one").json()["session_id"]
    wait_for(lambda: gateway.http.get(f"/v1/sessions/{id}").status_code == 404, "the chat to expire")
