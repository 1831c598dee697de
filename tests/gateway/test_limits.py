"""Compressed and oversized input."""

import gzip
import json
import socket

import psutil
import pytest
import zstandard

from tests.gateway.pools import HELLO, bearer, endpoint, key, lines
from tests.lab.fake_ollama import Script

MIB = 2**20
ENCODINGS = {"gzip": gzip.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_compressed_body_is_checked_like_a_plain_one(fake, serve, encoding):
    server = fake(models=["m:latest", "secret:latest"])
    pool = serve(endpoint("a", server), key("ann", models="m"), args=["--max-body-mib", "1"])

    def post(content):
        headers = bearer("ann") | {"Content-Encoding": encoding}
        return pool.http.post("/v1/chat/completions", content=content, headers=headers)

    def packed(model):
        return ENCODINGS[encoding](json.dumps({"model": model, "messages": HELLO}).encode())

    assert [post(packed(model)).status_code for model in ("m", "secret")] == [200, 404]
    assert post(packed("m")[:-9]).status_code == post(b"not packed").status_code == 400
    assert post(ENCODINGS[encoding](b" " * 400 * MIB)).status_code == 413
    assert psutil.Process(pool.pid).memory_info().rss < 200 * MIB
    assert [seen.body["messages"] for seen in server.seen] == [HELLO]


def test_an_endless_body_gets_413(fake, serve):
    pool = serve(endpoint("a", fake()), args=["--max-body-mib", "1"])
    reply = pool.http.post("/api/chat", content=(b" " * MIB for _ in range(3)))
    assert (reply.status_code, reply.json()) == (413, {"error": "the request body is larger than 1 MiB"})


def test_the_key_is_checked_before_the_body_is_read(fake, serve):
    pool = serve(endpoint("a", fake()), key("ann"))
    with socket.create_connection(("127.0.0.1", pool.port), timeout=30) as connection:
        connection.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_an_endless_line_from_a_server_is_an_error(fake, serve):
    script = Script(tokens=2, text=lambda number: "x" * (17 * MIB if number else 1))
    pool = serve(endpoint("a", fake(script=script)))
    assert "a line over 16 MiB" in lines(pool.chat())[-1]["error"]
