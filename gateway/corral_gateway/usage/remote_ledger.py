"""The ledger of another gateway of the pool, reached by sealed calls to its client port."""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.errors import GatewayError
from corral_gateway.storage.threads import TIMEOUT_SECONDS
from corral_gateway.upstream.connection import Connection, Origin, why_unreachable
from corral_gateway.usage.messages import PATH, Call, Head, open_reply, seal_call
from corral_gateway.usage.records import LEDGER, Batch, Query, Reading, Row
from corral_pool.sealing import CHALLENGE_HEADER, Seal, SealError

_SMALL_REPLY_BYTES = 2048  # sealed. A larger one is opened on a thread
_NO_LEDGER = "keeps no ledger: it is of an older release, or has --no-usage or no --seal-key-file"
_REFUSALS = {
    401: _NO_LEDGER,
    403: "does not accept this gateway's seal: give both the same --seal-key-file",
    404: _NO_LEDGER,
}


class RemoteLedger:
    def __init__(
        self, origin: Origin, seal: Callable[[], Seal], timeout: float = TIMEOUT_SECONDS + 5
    ) -> None:
        """`timeout` leaves the other gateway the time to say that its database is silent."""
        self._origin, self._seal, self._timeout = origin, seal, timeout

    async def exchange(self, batch: Batch) -> Reading:
        head, totals = await self._call(Call(time.time(), batch=batch), list[tuple[str, Spender, int]])
        return msgspec.structs.replace(head.reading, totals=totals)

    async def query(self, query: Query) -> list[Row]:
        _, rows = await self._call(Call(time.time(), query=query), list[Row])
        return rows

    async def last_uses(self) -> dict[str, float]:
        _, uses = await self._call(Call(time.time(), last_uses=True), list[tuple[str, float]])
        return dict(uses)

    async def has_address(self) -> bool:
        """Whether the other gateway's name resolves, whatever answers there."""
        try:
            host = urlsplit(f"//{self._origin.host_header}").hostname
            return bool(await asyncio.get_running_loop().getaddrinfo(host, None))
        except OSError:
            return False

    async def aclose(self) -> None:
        while connection := self._origin.reuse():
            connection.close()

    async def _call(self, call: Call, kind: Any) -> tuple[Head, list[Any]]:
        seal = self._seal()
        challenge = seal.new_challenge()
        try:
            async with asyncio.timeout(self._timeout):
                sealed = await self._post(challenge, seal_call(seal, challenge, call))
            if len(sealed) <= _SMALL_REPLY_BYTES:
                head, items = open_reply(seal, challenge, sealed, kind)
            else:
                head, items = await asyncio.to_thread(open_reply, seal, challenge, sealed, kind)
        except TimeoutError:
            raise self._unavailable(f"gave no answer in {self._timeout:g} s") from None
        except OSError:
            raise self._unavailable("ended the call with no answer") from None
        except SealError:
            raise self._unavailable("gave a reply that was not sealed for this call") from None
        except (ValueError, msgspec.ValidationError):
            raise self._unavailable("gave a reply that this release cannot read") from None
        if head.status != 200:
            raise GatewayError(head.status, head.error, retry_after=2 if head.status == 503 else None)
        return head, items

    async def _post(self, challenge: str, body: bytes) -> bytes:
        head = (
            f"POST {PATH} HTTP/1.1\r\nhost: {self._origin.host_header}\r\n"
            f"{CHALLENGE_HEADER}: {challenge}\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode()
        # Every call can be repeated.
        return await self._origin.exchange(lambda each: self._round_trip(each, head, body), self._connect)

    async def _connect(self, origin: Origin) -> Connection:
        try:
            return await origin.connect()
        except OSError as error:
            raise self._unavailable(f"cannot be reached: {why_unreachable(error)}") from None

    async def _round_trip(self, connection: Connection, head: bytes, body: bytes) -> bytes:
        try:
            await connection.request(head, body)
            if (status := connection.status) != 200:
                raise self._unavailable(_REFUSALS.get(status, f"answered with status {status}"))
            reply = bytearray()
            while data := await connection.read():
                reply += data
                if len(reply) > limits.LEDGER_REPLY_BYTES:
                    raise self._unavailable(f"sent over {limits.LEDGER_REPLY_BYTES // limits.MIB} MiB")
            return bytes(reply)
        finally:
            connection.release()

    def _unavailable(self, why: str) -> GatewayError:
        message = f"{LEDGER} is unavailable: the gateway at {self._origin.host_header} {why}"
        return GatewayError(503, message, retry_after=2)
