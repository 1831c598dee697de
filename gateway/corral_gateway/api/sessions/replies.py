"""A reply that takes a model's time: plain, or as events."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from corral_gateway.api.agent.completion import OnText
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.wire.body import encode
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.openai import DIALECT

KEEP_ALIVE_SECONDS = 5.0
_UNBUFFERED = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))

Work = Callable[[OnText | None], Awaitable[BaseModel]]


class SlowReply(Response):
    """A response that does its work while it is sent.

    A stream begins with its first event or comment, so an early error keeps its HTTP status.
    """

    def __init__(self, exchange: HttpExchange, work: Work, *, stream: bool = False) -> None:
        super().__init__()
        self._exchange = exchange
        self._work = work
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._stream:
            result = await self._work(None)
            await self._exchange.reply(200, DIALECT.json_type, result.model_dump_json().encode())
            return
        comments = asyncio.create_task(self._keep_alive())
        try:
            result = await self._work(self._deltas)
        finally:
            comments.cancel()
        await self._write(named_event(b"result", result.model_dump_json().encode()), last=True)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await self._write(b": waiting\n\n")

    async def _deltas(self, texts: list[str]) -> None:
        await self._write(b"".join([named_event(b"delta", encode({"text": text})) for text in texts]))

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._exchange.status:
            self._exchange.start(DIALECT.stream_type, _UNBUFFERED)
        await self._exchange.write(data, last=last)
