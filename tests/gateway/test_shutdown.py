"""What clients see when a real gateway is told to stop."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
from aiohttp import web

from tests.gateway.pools import HELLO, endpoint, lines
from tests.lab.fake_ollama import Script
from tests.lab.fake_ollama.script import passed
from tests.lab.processes import is_free, wait_for

CHAT = {"model": "m", "messages": HELLO, "stream": True}
TURN = {"model": "m", "input": "Hello", "stream": True}


def pulling(gate):
    async def intercept(request):
        if request.path != "/api/pull":
            return None
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"status":"pulling manifest"}\n')
        await passed(gate)
        await response.write(b'{"status":"success"}\n')
        return response

    return intercept


def opened(stack, pool, path, body):
    return stack.enter_context(pool.http.stream("POST", path, json=body))


def last_frame(reply):
    return (
        reply.read().decode().strip().split("\n\n" if "event" in reply.headers["content-type"] else "\n")[-1]
    )


def test_it_turns_unready_but_accepts_during_the_delay_until_a_second_signal(fake, serve):
    server = fake(models=["m:latest", "slow:latest"], scripts={"slow:latest": Script(ending="hang")})
    pool = serve(endpoint("a", server, parallel=2), args=["--shutdown-delay", "600"])
    assert "connection" not in pool.chat().headers
    psutil.Process(pool.pid).send_signal(signal.SIGINT)
    wait_for(lambda: pool.http.get(f"{pool.admin_url}/readyz").status_code == 503, "/readyz to fail")
    assert pool.http.get(f"{pool.admin_url}/livez").is_success
    wait_for(lambda: httpx.get(pool.url, trust_env=False).headers.get("connection") == "close", "the notice")
    for _ in range(2):  # on the kept connection, then on a new one
        reply = pool.chat()
        assert (lines(reply)[-1]["done"], reply.headers["connection"]) == (True, "close")
    with pool.stream("slow") as reply:
        psutil.Process(pool.pid).send_signal(signal.SIGINT)
        assert "shut down" in json.loads(last_frame(reply))["error"]
    assert pool.wait() == 0


def test_open_and_queued_requests_finish_after_the_port_has_closed(fake, serve):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate), intercept=pulling(gate))
    chats = serve(endpoint("a", server, parallel=4), sessions=True)
    pool = serve(
        endpoint("a", server, parallel=1), args=["--sessions-url", chats.url, "--shutdown-delay", "0.2"]
    )
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        stack.callback(gate.set)
        chat, turn = opened(stack, pool, "/api/chat", CHAT), opened(stack, pool, "/v1/chat", TURN)
        pull = opened(stack, pool, "/api/pull", {"model": "m"})
        queued = threads.submit(pool.chat)
        wait_for(lambda: pool.metric("corral_queue_depth") == 1, "a request to wait")
        for gateway in (pool, chats):
            psutil.Process(gateway.pid).terminate()
            wait_for(lambda gateway=gateway: is_free(gateway.port), "the port to close")
        gate.set()
        assert json.loads(last_frame(chat))["done"]
        assert lines(queued.result())[-1]["done"]
        assert last_frame(turn).startswith("event: result")
        assert json.loads(last_frame(pull)) == {"status": "success"}
    assert pool.wait() == chats.wait() == 0


def test_what_outlasts_the_grace_ends_with_an_error_in_its_dialect(fake, serve):
    never, pull = threading.Event(), pulling(threading.Event())

    async def intercept(request):
        if request.path != "/v1/messages":
            return await pull(request)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'event: message_start\ndata: {"type":"message_start","message":{}}\n\n')
        return await asyncio.Event().wait()

    server = fake(loaded=["m:latest"], script=Script(gate=never), intercept=intercept)
    grace = ["--shutdown-grace", "0.3"]
    chats = serve(endpoint("a", server, parallel=4), args=grace, sessions=True)
    pool = serve(endpoint("a", server, parallel=3), args=["--sessions-url", chats.url, *grace])
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        streams = [
            (opened(stack, pool, "/api/chat", CHAT), '{"error":"'),
            (opened(stack, pool, "/v1/chat/completions", CHAT), 'data: {"error":{'),
            (opened(stack, pool, "/v1/messages", CHAT | {"max_tokens": 9}), "event: error\n"),
            (opened(stack, pool, "/api/pull", {"model": "m"}), '{"error":"'),
            (opened(stack, pool, "/v1/chat", TURN), "event: error\n"),
        ]
        turn = opened(stack, chats, "/v1/chat", TURN)
        queued = threads.submit(pool.chat)
        wait_for(lambda: pool.metric("corral_queue_depth") == 1, "a request to wait")
        psutil.Process(pool.pid).terminate()
        assert pool.wait() == 0
        psutil.Process(chats.pid).terminate()
        for reply, start in [*streams, (turn, "event: error\n")]:
            frame = last_frame(reply)
            assert frame.startswith(start)
            assert "shut down" in frame
        assert (queued.result().status_code, queued.result().headers["retry-after"]) == (503, "1")
    assert chats.wait() == 0


def test_a_client_that_reads_nothing_does_not_hold_the_exit(fake, serve):
    server = fake(script=Script(tokens=10_000, text=lambda _: "x" * 100_000))
    pool = serve(endpoint("a", server), args=["--shutdown-grace", "1"])
    body = json.dumps(CHAT).encode()
    with socket.create_connection(("127.0.0.1", pool.port)) as client:
        client.sendall(b"POST /api/chat HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        assert client.recv(12) == b"HTTP/1.1 200"
        psutil.Process(pool.pid).terminate()
        assert pool.wait() == 0
