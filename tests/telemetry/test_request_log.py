import asyncio
import os
import re
import sys
import threading
import time

import pytest

from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.request_log import RequestLog
from tests.gateway.pools import HELLO, bearer, endpoint, key, route
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT
from tests.telemetry.observing import collected, logged


def test_the_line_agrees_with_a_real_reply_and_with_the_manual(serve, fake, ollama):
    bad = fake(models=["smol:latest"], script=Script(status=500))
    pool = serve(endpoint("bad", bad), endpoint("cpu", ollama, priority=1), route("chat", "smol"), key("ann"))
    began = time.time()
    reply = pool.chat(
        "chat", headers=bearer("ann"), stream=False, options={"num_predict": 3, "num_thread": 1}
    )
    said, (line,) = reply.json(), logged(pool, 1)

    assert line.items() >= {
        ("id", reply.headers["x-request-id"]),
        ("caller", "ann"),
        ("path", "/api/chat"),
        ("status", 200),
        ("refusal", ""),
        ("route", "chat"),
        ("model", "smol:latest"),
        ("endpoint", "cpu"),
        ("reason", reply.headers["x-corral-reason"]),
        ("attempts", 2),
        ("prompt_tokens", said["prompt_eval_count"]),
        ("completion_tokens", said["eval_count"]),
        ("estimated", False),
        ("first_token_ms", None),
    }
    for field, own in (("load", "load"), ("prompt", "prompt_eval"), ("output", "eval")):
        assert line[f"{field}_ms"] == pytest.approx(said[f"{own}_duration"] / 1e6, abs=1)
    assert began <= line["time"] <= time.time()
    assert line["total_ms"] >= line["wait_ms"] + line["prompt_ms"] + line["output_ms"]
    table = (ROOT / "docs/logs.md").read_text().partition("## Traces")[0]
    assert set(line) == set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", table))))


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat"])
def test_a_request_cut_by_the_shutdown_is_503_and_a_client_that_left_499(serve, fake, path):
    server = fake(loaded=["m:latest"])
    pool = serve(endpoint("a", server), args=["--shutdown-grace", "0.1"], sessions=True)
    body = {"model": "m", "stream": True} | ({"input": "x"} if path == "/v1/chat" else {"messages": HELLO})
    assert pool.http.post(path, json=body).is_success  # a first turn also measures the context
    server.script = Script(gate=threading.Event())
    with pool.http.stream("POST", path, json=body) as reply:
        assert reply.is_success, reply.read()
    logged(pool, 2)
    sent = len(server.seen)
    with pool.http.stream("POST", path, json=body):
        wait_for(lambda: len(server.seen) > sent, "the last request")
        pool.stop(timeout=60)
    assert [(line["path"], line["status"]) for line in logged(pool, 3)] == [
        (path, 200),
        (path, 499),
        (path, 503),
    ]


def test_the_log_can_be_turned_off(serve, fake):
    pool = serve(endpoint("a", fake()), args=["--no-request-log"])
    reply = pool.chat()
    pool.stop()
    assert reply.is_success
    assert reply.headers["x-request-id"] not in pool.log()


async def test_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "w") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        log = RequestLog()
        for count in (40_000, 7):
            for _ in range(count):
                log.add(Entry(0, "id", "ann", "/api/chat", 200))
            await asyncio.sleep(0.3)
        assert collected(log)[0].value == 7
        assert all(reader.readline().endswith(b"}\n") for _ in range(40_000))
        log.close()
