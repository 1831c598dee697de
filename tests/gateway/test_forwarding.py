"""A Forwarder on a real socket, in front of a peer that writes its replies byte by byte."""

import asyncio
import gzip
import socket
from contextlib import AsyncExitStack, suppress

import httpx
import pytest
import uvicorn

from corral_gateway.access.body_budget import BodyBudget
from corral_gateway.config.settings import Settings
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.forwarding import Forwarder
from corral_gateway.http.uvicorn_transport import ClientProtocol
from corral_gateway.limits import MIB
from tests.gateway.pools import bearer, endpoint, key
from tests.lab.processes import free_port, wait_for

KEY = "a key/with+signs"
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EMPTY = OK + b"Content-Length: 0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def saying(reply):
    async def answer(reader, writer):
        writer.write(reply)

    return answer


class Bench(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.requests = []  # the peer's: request line, headers, body

    async def peer(self, answer):
        async def serve(reader, writer):
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (field.split(": ", 1) for field in fields)}
            self.requests.append(
                (line, headers, await reader.readexactly(int(headers.get("content-length", 0))))
            )
            with suppress(ConnectionError):
                await answer(reader, writer)
            writer.close()

        server = await self.enter_async_context(await asyncio.start_server(serve, "127.0.0.1", 0))
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def front(self, url=None, **settings):
        """A client of a gateway that hands everything to `url`, or to itself."""
        listener = socket.create_server(("127.0.0.1", 0))
        own_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        authenticator = Authenticator(Settings(endpoints=(own_url,), **settings))
        forwarder = Forwarder(url or own_url, MIB)

        async def forward(exchange):
            authenticator.admit(exchange)
            await forwarder.forward(exchange)

        async def app(scope, receive, send):
            await HttpExchange(scope, receive, send, BodyBudget(16 * MIB)).serve(forward)

        config = uvicorn.Config(
            app, http=ClientProtocol, lifespan="off", log_config=None, server_header=False
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        self.push_async_callback(lambda: serving)
        self.callback(setattr, server, "should_exit", True)
        return await self.enter_async_context(
            httpx.AsyncClient(base_url=own_url, trust_env=False, timeout=30)
        )

    async def before(self, answer, **settings):
        return await self.front(await self.peer(answer), **settings)


@pytest.fixture
async def bench(caplog):
    async with Bench() as bench:
        yield bench
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PATCH", "DELETE"])
async def test_method_path_query_and_body_arrive(bench, method):
    http = await bench.before(saying(EMPTY))
    target = "/v1/sessions/a%20b%3F%25?cursor=a%2Bb%26c&q=x+y&q="
    assert (await http.request(method, target, content=b"\xff{}")).status_code == 200
    [(line, _, body)] = bench.requests
    assert (line, body) == (f"{method} {target} HTTP/1.1", b"\xff{}")


@pytest.mark.parametrize("name", ["authorization", "x-api-key"])
async def test_a_key_in_a_header_arrives(bench, name):
    http = await bench.before(saying(EMPTY), token=KEY)
    await http.get("/v1/sessions", headers={name: KEY})
    assert bench.requests[0][1][name] == KEY


async def test_a_second_gateway_does_not_judge_host_and_origin_again(bench):
    inner = await bench.before(saying(EMPTY))
    rules = {"allow_origins": ("https://app.example",), "allow_hosts": ("llm.example",)}
    http = await bench.front(str(inner.base_url), **rules)
    headers = {"Origin": "https://app.example", "Host": "llm.example"}
    assert (await inner.get("/v1/sessions", headers=headers)).status_code == 403
    reply = await http.get("/v1/sessions", headers=headers)
    assert reply.status_code == 200
    assert reply.headers.get_list("access-control-allow-origin") == ["https://app.example"]
    assert len(reply.headers.get_list("x-request-id")) == len(reply.headers.get_list("date")) == 1


async def test_only_end_to_end_headers_pass_and_no_redirect_or_cookie_is_acted_on(bench):
    theirs = b"Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: 5\r\nAccess-Control-Allow-Origin: *\r\n"
    kept = b"Location: /elsewhere\r\nSet-Cookie: a=b\r\nContent-Length: 2\r\n\r\nhi"
    http = await bench.before(saying(b"HTTP/1.1 307 Moved\r\n" + theirs + kept))
    ours = {"Connection": "X-Hop", "X-Hop": "1", "TE": "trailers", "Proxy-Authorization": "p", "X-Own": "1"}
    for _ in range(2):
        reply = await http.send(httpx.Request("GET", http.base_url.join("/v1/sessions"), headers=ours))
        assert (reply.status_code, reply.text) == (307, "hi")
        assert set(reply.headers) == {"location", "set-cookie", "content-length", "date", "x-request-id"}
    assert [set(headers) for _, headers, _ in bench.requests] == [{"host", "x-own", "via", "connection"}] * 2


async def test_a_body_is_bounded_also_after_decompression(bench):
    http = await bench.before(saying(EMPTY))
    for size, status in ((MIB + 1, 413), (MIB, 200)):
        packed = gzip.compress(b"x" * size)
        reply = await http.post("/v1/chat", content=packed, headers={"Content-Encoding": "gzip"})
        assert reply.status_code == status
    [(_, headers, body)] = bench.requests
    assert body == b"x" * MIB and "content-encoding" not in headers


async def test_a_reply_streams_and_a_slow_client_slows_the_peer(bench):
    stalled = asyncio.Event()
    sent = 0

    async def flood(reader, writer):
        nonlocal sent
        writer.write(CHUNKED)
        while sent < 200 * MIB and not stalled.is_set():
            writer.write(chunk(b"x" * MIB))
            sent += MIB
            try:
                await asyncio.wait_for(writer.drain(), 1)
            except TimeoutError:
                break
        stalled.set()
        writer.write(chunk(b""))

    http = await bench.before(flood)
    async with http.stream("POST", "/v1/chat") as reply:
        await stalled.wait()
        assert sent < 100 * MIB
        assert len(await reply.aread()) == sent


@pytest.mark.parametrize("begun", [b"", CHUNKED + chunk(b"event")], ids=["waiting", "streaming"])
async def test_a_client_that_leaves_closes_the_call(bench, begun):
    arrived, closed = asyncio.Event(), asyncio.Event()

    async def silent(reader, writer):
        writer.write(begun)
        arrived.set()
        await reader.read()
        closed.set()

    http = await bench.before(silent)
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    writer.write(b"POST /v1/chat HTTP/1.1\r\nHost: localhost\r\n\r\n")
    async with asyncio.timeout(30):
        await (reader.readuntil(b"event\r\n") if begun else arrived.wait())
        assert not closed.is_set()
        writer.close()
        await closed.wait()


@pytest.mark.parametrize("part", [CHUNKED + chunk(b"half"), OK + b"Content-Length: 8\r\n\r\nhalf"])
async def test_a_cut_reply_arrives_cut(bench, part):
    http = await bench.before(saying(part))
    with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
        await http.post("/v1/chat")


@pytest.mark.parametrize("method", ["POST", "DELETE"])
@pytest.mark.parametrize("reply", [b"", b"not HTTP\r\n\r\n"])
async def test_no_answer_is_a_503_and_is_not_tried_again(bench, method, reply):
    http = await bench.before(saying(reply))
    refused = await http.request(method, "/v1/sessions/a")
    assert refused.status_code == 503 and "with no answer" in refused.text
    assert len(bench.requests) == 1


async def test_a_gateway_that_is_not_there_is_a_503_with_the_cause(bench):
    address = f"127.0.0.1:{free_port()}"
    refused = await (await bench.front(f"http://{address}")).post("/v1/chat")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    assert address in refused.text and "connection refused" in refused.text


async def test_a_gateway_that_names_itself_says_so(bench):
    refused = await (await bench.front()).get("/v1/sessions")
    assert refused.status_code == 503 and "loop" in refused.text


def test_two_real_gateways_share_one_chat_and_count_it_once(serve, fake):
    manifests = [endpoint("a", fake(models=["m:latest"], loaded=["m:latest"])), key("ann")]
    keeper = serve(*manifests, sessions=True)
    front = serve(*manifests, args=("--sessions-url", keeper.url))
    wait_for(lambda: front.http.get("/v1/sessions", headers=bearer("ann")).is_success, "the store")
    first = front.http.post("/v1/chat", json={"input": "Hello"}, headers=bearer("ann")).json()
    before = keeper.metric("corral_tokens_total")
    ask = {"input": "And then?", "session_id": first["session_id"]}
    second = front.http.post("/v1/chat", json=ask, headers=bearer("ann")).json()
    stored = keeper.http.get(f"/v1/sessions/{first['session_id']}", headers=bearer("ann")).json()
    assert len(stored["messages"]) == 4
    assert keeper.metric("corral_tokens_total") - before == second["usage"]["total_tokens"] > 0
    assert front.metric("corral_tokens_total") == 0
