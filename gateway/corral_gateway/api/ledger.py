"""The route by which other replicas use this gateway's ledger. The pool's seal stands in for a key."""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.usage.messages import ITEMS_AT_ONCE, Call, Head, open_call, seal_reply
from corral_gateway.usage.records import LEDGER, Ledger
from corral_pool.sealing import CHALLENGE_HEADER, Seal, SealError

_CHALLENGE = CHALLENGE_HEADER.lower().encode()
# The ledger forgets a gateway's batches in the end, and a recorded call must not count again then.
_OLDEST_CALL_SECONDS = 3600


class LedgerRoute:
    def __init__(self, ledger: Ledger, seal: Callable[[], Seal]) -> None:
        self._ledger, self._seal = ledger, seal

    async def handle(self, exchange: HttpExchange) -> None:
        seal, challenge = self._seal(), exchange.headers.get(_CHALLENGE, b"").decode("latin-1")
        try:
            seal.check_challenge(challenge)
            call = open_call(seal, challenge, await exchange.read_body(limits.LEDGER_CALL_BYTES))
        except SealError as error:
            raise GatewayError(403, str(error)) from None
        except (ValueError, msgspec.ValidationError):
            call = Call(time.time())  # which asks for nothing that this release knows
        try:
            head, items = await self._answer(call)
        except GatewayError as error:
            head, items = Head(error.status, error.message), ()
        if len(items) <= ITEMS_AT_ONCE:
            sealed = seal_reply(seal, challenge, head, items)
        else:
            sealed = await asyncio.to_thread(seal_reply, seal, challenge, head, items)
        await exchange.reply(200, b"application/octet-stream", sealed)

    async def _answer(self, call: Call) -> tuple[Head, Sequence[object]]:
        if time.time() - call.sent_at > _OLDEST_CALL_SECONDS:
            raise GatewayError(503, f"{LEDGER} refuses a call that is over an hour old: check the clocks")
        if call.batch is not None:
            reading = await self._ledger.exchange(call.batch)
            return Head(reading=msgspec.structs.replace(reading, totals=[])), reading.totals
        if call.query is not None:
            return Head(), await self._ledger.query(call.query)
        if call.last_uses:
            return Head(), [*(await self._ledger.last_uses()).items()]
        raise GatewayError(503, f"{LEDGER} cannot read this call: upgrade the gateway that keeps it")
