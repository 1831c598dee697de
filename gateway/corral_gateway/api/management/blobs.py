"""The files that models are created from. The gateway keeps none, so each call may reach another replica."""

import asyncio
import re
from collections.abc import Sequence

from corral_gateway.api.management.calls import StoreCalls
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.upload import streaming_body
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.upstream.client import upload

_DIGEST = re.compile(r"sha256[:-][0-9a-fA-F]{64}")


def check_digest(digest: str) -> None:
    """A digest becomes part of a URL, so nothing else may pass for one."""
    if not _DIGEST.fullmatch(digest):
        raise GatewayError(400, "invalid digest format: it must be sha256: and 64 hex digits")


async def servers_without(
    exchange: HttpExchange, servers: Sequence[LiveServer], digest: str
) -> list[LiveServer]:
    """Those of the servers that lack the file. Raises if one does not say."""
    calls, lacking = StoreCalls(exchange, servers), set()

    async def ask(server: LiveServer) -> None:
        async def call(_: Deadline) -> None:
            async with calls.store(server) as store:
                if not await store.has_blob(digest):
                    lacking.add(server)

        await calls.run(server, call)

    await asyncio.gather(*map(ask, servers))
    if error := calls.error():
        raise error
    return [server for server in servers if server in lacking]


class Upload:
    """Sends a request's body to several servers at once, at the pace of the slowest."""

    def __init__(self, exchange: HttpExchange, servers: Sequence[LiveServer], digest: str) -> None:
        self._exchange = exchange
        self._digest = digest
        self._calls = StoreCalls(exchange, servers)
        # The next piece, for each server that still reads. An empty one ends the file.
        self._queues = {server: asyncio.Queue[bytes](maxsize=1) for server in servers}

    async def run(self) -> None:
        with streaming_body(self._exchange, self._write):
            async with asyncio.TaskGroup() as tasks:
                for server in self._queues:
                    tasks.create_task(self._send(server))
        if error := self._calls.error():
            raise error

    async def _write(self, piece: bytes) -> None:
        for queue in [*self._queues.values()]:
            await queue.put(piece)

    async def _send(self, server: LiveServer) -> None:
        queue = self._queues[server]

        async def call(deadline: Deadline) -> None:
            async def next_piece() -> bytes:
                deadline.heard = True
                return await queue.get()

            await upload(server, f"/api/blobs/{self._digest}", next_piece, self._exchange.upstream_headers)

        await self._calls.run(server, call)
        del self._queues[server]
        if queue.full():
            queue.get_nowait()  # `_write` may be waiting for this server
