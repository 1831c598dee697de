"""The relay's own HTTP client, on a socket that sends exactly the bytes given."""

import asyncio
import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.upstream.connection import Origin

REQUEST = b"POST / HTTP/1.1\r\n\r\n"
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"
UNTIL_CLOSED = b"HTTP/1.0 200 OK\r\n\r\nhello"


@contextlib.asynccontextmanager
async def _sending(*parts, close=True):
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.readuntil(b"\r\n\r\n")
            for part in parts:
                writer.write(part)
                await asyncio.sleep(0.001)
            if not close:
                await reader.read()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        origin = Origin(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
        connection = await origin.connect()
        try:
            yield origin, connection
        finally:
            connection.close()
            await asyncio.sleep(0.002)


async def _body(connection):
    await connection.request(REQUEST, b"")
    body = b""
    while data := await connection.read():
        body += data
    return body


@settings(max_examples=40)
@given(
    st.sampled_from([SIZED, CHUNKED, UNTIL_CLOSED, b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED]),
    st.integers(0, 80),
)
async def test_a_reply_is_read_whole_wherever_it_is_split(reply, split):
    async with _sending(reply[:split], reply[split:]) as (_, connection):
        assert (await _body(connection), connection.status) == (b"hello", 200)


@pytest.mark.parametrize(
    "reply",
    [b"", b"SSH-2.0\r\n", SIZED[:-1], CHUNKED[:-5], b"HTTP/1.1 200 OK\r\nX: " + b"x" * 2**20],
    ids=["nothing", "not HTTP", "short", "no last chunk", "endless header"],
)
async def test_a_cut_or_malformed_reply_is_an_error(reply):
    async with _sending(reply) as (_, connection):
        with pytest.raises(ConnectionError):
            await _body(connection)


@pytest.mark.parametrize(
    ("reply", "kept"),
    [(SIZED, True), (SIZED + SIZED, False), (SIZED.replace(b"OK", b"OK\r\nConnection: close"), False)],
)
async def test_only_a_clean_connection_is_used_again(reply, kept):
    async with _sending(reply, close=False) as (origin, connection):
        assert await _body(connection) == b"hello"
        connection.release()
        assert (origin.reuse() is connection) == kept


@pytest.mark.parametrize("reads", [True, False], ids=["read", "refused unread"])
async def test_a_large_request_is_sent_in_order_while_its_reply_is_awaited(reads):
    pieces = [random.Random(size).randbytes(size) for size in (10, 2**24 + 1, 0, 2**20)]
    whole, is_over = b"".join(pieces), asyncio.Event()

    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(len(whole)) if reads else b"no"
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            await is_over.wait()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        origin = Origin(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
        connection, echo = await origin.connect(), []
        await connection.request(REQUEST, *pieces)
        await connection.pipe(lambda data: echo.append(data) is None)
        connection.release()
        assert (b"".join(echo) == whole, origin.reuse() is connection) == (reads, reads)
        connection.close()
        is_over.set()
        await asyncio.sleep(0.002)
