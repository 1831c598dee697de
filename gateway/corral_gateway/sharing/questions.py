"""Asking the other gateways a question through Valkey, and answering theirs.

Answers can be large, so they use connections of their own, which the calls for slots never wait behind.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable

from valkey.asyncio import Valkey

from corral_gateway.sharing.client import QUESTIONS, ValkeyUnavailable, as_unavailable
from corral_gateway.sharing.local import Answers

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.5
_MOST_ANSWERING = 8
_ANSWERS = b"corral:answers:"

# Channels span Valkey's databases, so each peer that is registered in ours is asked on its own channel.
_ASK = """
local prefix, me, peers, listening = ARGV[1], ARGV[2], 0, 0
local time = redis.call('TIME')
for _, gateway in ipairs(redis.call('ZRANGEBYSCORE', 'corral:gateways', time[1] + time[2] / 1e6, '+inf')) do
  local name = string.sub(gateway, 1, #me)
  if name ~= me then
    peers = peers + 1
    listening = listening + math.min(1, redis.call('PUBLISH', prefix .. name, ARGV[3]))
  end
end
return {peers, listening}
"""


class Questions:
    def __init__(self, url: str, own_name: str) -> None:
        self._valkey = Valkey.from_url(url)
        self._password: str = self._valkey.connection_pool.connection_kwargs.get("password", "")
        self._own_name = own_name
        self._answering: set[asyncio.Task[None]] = set()

    async def ask(self, question: bytes) -> Answers | None:
        """The answers that come in time. None if Valkey fails before the question has gone out."""
        token, answers = secrets.token_hex(8).encode(), None
        with contextlib.suppress(ValkeyUnavailable), as_unavailable(self._password):
            async with self._valkey.pubsub() as inbox, asyncio.timeout(_PATIENCE_SECONDS):
                await inbox.subscribe(_ANSWERS + token)
                await inbox.parse_response()  # from this confirmation on, no answer is missed
                peers, listening = await self._valkey.execute_command(
                    "EVAL", _ASK, 0, QUESTIONS, self._own_name, token + b" " + question
                )
                answers = Answers(peers, [])
                while len(answers.bodies) < listening:
                    if message := await inbox.get_message(ignore_subscribe_messages=True, timeout=None):
                        answers.bodies.append(message["data"])
        return answers

    def answer(self, message: bytes, answer_to: Callable[[bytes], Awaitable[bytes]]) -> None:
        """Answers a peer's message in the background, unless too many answers are under way."""
        if len(self._answering) < _MOST_ANSWERING:
            task = asyncio.create_task(self._answer(message, answer_to))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def aclose(self) -> None:
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)
        with contextlib.suppress(ValkeyUnavailable), as_unavailable(self._password):
            await self._valkey.aclose()

    async def _answer(self, message: bytes, answer_to: Callable[[bytes], Awaitable[bytes]]) -> None:
        token, _, question = message.partition(b" ")
        try:
            body = await answer_to(question)
        except ValueError:
            log.warning("Another gateway asked a question that this release cannot read")
            return
        # The asker reports an answer that does not come.
        with contextlib.suppress(ValkeyUnavailable), as_unavailable(self._password):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._valkey.publish(_ANSWERS + token, body)
