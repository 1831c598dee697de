"""Reading a request's body within the limits on its size, its time and the memory of all bodies together."""

import asyncio
import gzip
import io
import math
import zlib
from collections.abc import Callable
from time import monotonic

import zstandard
from starlette.types import Receive

from corral_gateway import limits
from corral_gateway.access.body_budget import BodyBudget, HeldBody
from corral_gateway.errors import GatewayError, client_left

_DECOMPRESS_STEP = 4 * limits.MIB


def too_large(limit: int) -> GatewayError:
    return GatewayError(413, f"the request body is larger than {limit / limits.MIB:g} MiB")


def _over_budget() -> GatewayError:
    message = "too many large request bodies are being sent or are waiting, and this caller has the most"
    return GatewayError(503, message, retry_after=5, cause="queue_full")


class BodyReader:
    """Reads one body. What it holds counts against the budget until it is closed."""

    def __init__(
        self,
        budget: BodyBudget,
        account: str,
        declared: int,
        limit: int,
        interrupt: Callable[[GatewayError], None],
    ) -> None:
        self._budget, self._limit = budget, limit
        self._held = HeldBody(account, monotonic(), lambda: interrupt(_over_budget()), declared)

    def mark_whole(self) -> None:
        """From now on the body is not stalled, however long it stays."""
        self._held.grew_at = math.inf

    def close(self) -> None:
        self._budget.release(self._held)

    async def receive(self, receive: Receive) -> bytes:
        body = io.BytesIO()  # which gives its content away without a copy
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise client_left()
                    self._append(body, message.get("body", b""))
                    if not message.get("more_body"):
                        return body.getvalue()
        except TimeoutError:
            raise GatewayError(
                400, f"the request body took over {limits.BODY_SECONDS:g} s to arrive"
            ) from None

    async def decompress(self, packed: bytes, encoding: bytes) -> bytes:
        reader: gzip.GzipFile | zstandard.ZstdDecompressionReader
        if encoding == b"gzip":
            reader = gzip.GzipFile(fileobj=io.BytesIO(packed))
        elif encoding == b"zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        else:
            raise GatewayError(415, "Content-Encoding must be gzip or zstd")

        def step() -> bytes | None:
            # An error that crossed from the thread would form a cycle with its future, and keep the body.
            try:
                return reader.read(_DECOMPRESS_STEP)
            except (OSError, EOFError, zlib.error, zstandard.ZstdError):
                return None

        body = io.BytesIO()
        while data := await asyncio.to_thread(step):
            self._append(body, data)
        if data is None:
            raise GatewayError(400, f"the request body is not valid {encoding.decode()}")
        return body.getvalue()

    def _append(self, body: io.BytesIO, data: bytes) -> None:
        if body.tell() + len(data) > self._limit:
            raise too_large(self._limit)
        if not self._budget.charge(self._held, len(data), monotonic()):
            raise _over_budget()
        body.write(data)
