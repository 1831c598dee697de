"""A reply that takes a model's time: plain or as events, and given up when the client leaves."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.models import OnText
from corral_gateway.wire.body import encode
from corral_gateway.wire.openai import DIALECT

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_UNBUFFERED = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))

Work = Callable[[OnText | None], Coroutine[Any, Any, BaseModel]]


class SlowReply(Response):
    """A stream begins with its first event or comment, so an early refusal keeps its HTTP status."""

    def __init__(self, exchange: HttpExchange, work: Work, *, stream: bool = False) -> None:
        super().__init__()
        self._exchange = exchange
        self._work = work
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._work(self._delta if self._stream else None))
        leaving = asyncio.create_task(self._left())
        tasks, pause = (work, leaving), KEEP_ALIVE_SECONDS if self._stream else None
        try:
            while not (await asyncio.wait(tasks, timeout=pause, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._write(b": waiting\n\n")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if work.cancelled():
            return
        try:
            result = work.result().model_dump_json().encode()
        except GatewayError as refusal:
            await self._refuse(refusal)
        except Exception as error:
            # Without the error's own text, which can quote the chat.
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error(
                "Request %s failed with %s\n%s", self._exchange.id.decode(), type(error).__name__, place
            )
            await self._refuse(GatewayError(500, "internal error in the gateway"))
        else:
            if self._stream:
                await self._write(_event(b"result", result), last=True)
            else:
                await self._exchange.reply(200, DIALECT.json_type, result)

    async def _left(self) -> None:
        while (await self._exchange.receive())["type"] != "http.disconnect":
            pass

    async def _delta(self, text: str) -> None:
        await self._write(_event(b"delta", encode({"text": text})))

    async def _refuse(self, refusal: GatewayError) -> None:
        if self._exchange.started:
            await self._write(_event(b"error", DIALECT.error_body(refusal)), last=True)
        else:
            await DIALECT.refuse(self._exchange, refusal)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._exchange.started:
            await self._exchange.start(200, DIALECT.stream_type, _UNBUFFERED)
        await self._exchange.write(data, last=last)


def _event(name: bytes, data: bytes) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name, data)
