"""Passing on a request's body as it arrives, for a file that is too large to hold."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from corral_gateway import limits
from corral_gateway.errors import GatewayError, client_left
from corral_gateway.http.exchange import HttpExchange

Write = Callable[[bytes], Awaitable[None]]


def is_upload(exchange: HttpExchange) -> bool:
    return exchange.scope["method"] == "POST" and exchange.path.startswith("/api/blobs/")


@contextmanager
def streaming_body(exchange: HttpExchange, write: Write) -> Iterator[None]:
    """While the block runs, gives `write` each piece of the body, and an empty one at its end.

    The client is read no faster than `write` returns. If it leaves or stalls, the request is interrupted.
    """
    if exchange.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
        raise GatewayError(415, "a file must be sent as it is, with no Content-Encoding")
    task = asyncio.create_task(_pass_on(exchange, write))
    try:
        yield
    finally:
        task.cancel()


async def _pass_on(exchange: HttpExchange, write: Write) -> None:
    seconds, more = limits.UPLOAD_PAUSE_SECONDS, True
    while more:
        try:
            async with asyncio.timeout(seconds):
                message = await exchange.receive()
        except TimeoutError:
            return exchange.interrupt(GatewayError(400, f"no more of the file arrived for {seconds:g} s"))
        if message["type"] == "http.disconnect":
            return exchange.interrupt(client_left())
        more = message.get("more_body", False)
        if piece := message.get("body"):
            await write(piece)
    exchange.transport.watch_for_close()
    return await write(b"")
