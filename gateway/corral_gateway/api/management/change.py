"""Making a change on several servers at once, and answering as one Ollama would."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from corral_gateway.api.management.audit import record_of
from corral_gateway.api.management.calls import StoreCalls, shared_status
from corral_gateway.api.management.progress import MergedProgress
from corral_gateway.api.management.scope import distinct
from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.body import encode
from corral_gateway.wire.ollama import DIALECT
from corral_pool.store import SUCCESS, Progress, Store

OnProgress = Callable[[Progress], Awaitable[None]]
Action = Callable[[Store, LiveServer, OnProgress], Awaitable[None]]

_BARE_JSON = b"application/json"  # Ollama names no charset once a pull or a create has begun


@dataclass(frozen=True)
class Change:
    """What to do to one model, and where."""

    model: str
    servers: Sequence[LiveServer]
    action: Action
    subject: str = ""  # starts its error, if the request does not name the model


class ChangeResponse(Response):
    """A response that makes the changes, one after another, while it is sent.

    `stream` is None where Ollama sends no progress.
    """

    def __init__(
        self,
        exchange: HttpExchange,
        inventory: Inventory,
        changes: Sequence[Change],
        stream: bool | None = None,
    ) -> None:
        super().__init__()
        self._exchange = exchange
        self._inventory = inventory
        self._changes = changes
        self._stream = stream
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        if failures := [error for change in self._changes if (error := await self._make(change))]:
            raise UpstreamError(
                shared_status(failures, len(self._changes)),
                "; ".join(failure.message for failure in failures),
                content_type=None if self._stream is None else _BARE_JSON,
            )
        if self._stream is None:
            await super().__call__(scope, receive, send)
        elif self._stream:
            await self._send_progress([SUCCESS])
            await exchange.write(b"", last=True)
        else:
            await exchange.reply(200, _BARE_JSON, encode(SUCCESS))

    async def _make(self, change: Change) -> GatewayError | None:
        servers = distinct(change.servers)
        calls, merged = StoreCalls(self._exchange, servers), MergedProgress(servers)
        async with asyncio.TaskGroup() as tasks:
            for server in servers:
                tasks.create_task(self._make_on(server, change, calls, merged))
        if (error := calls.error()) and change.subject:
            return UpstreamError(error.status, f"{change.subject} {error.message}")
        return error

    async def _make_on(
        self, server: LiveServer, change: Change, calls: StoreCalls, merged: MergedProgress
    ) -> None:
        async def call(deadline: Deadline) -> None:
            async def report(progress: Progress) -> None:
                deadline.heard = True
                await self._send_progress(merged.update(server, progress))

            async with calls.store(server) as store:
                await change.action(store, server, report)
                record_of(self._exchange).changed.setdefault(change.model, []).append(server.title)

        succeeded = await calls.run(server, call)
        await self._send_progress(merged.finish(server, succeeded=succeeded))
        await refresh(self._inventory, [server])

    async def _send_progress(self, lines: Sequence[Progress]) -> None:
        if self._stream and lines:
            async with self._writing:
                if not self._exchange.status:
                    self._exchange.start(DIALECT.stream_type)
                await self._exchange.write(b"".join(encode(line) + b"\n" for line in lines))


async def refresh(inventory: Inventory, servers: Sequence[LiveServer]) -> None:
    """Waits until the inventory has what these servers hold now. Silent ones would only cost time."""
    listings = {each: None for server in servers for each in inventory.listings_of(server)}
    watchers = [inventory.watcher_of(server) for server in listings if not server.silent]
    await asyncio.gather(*(watcher.probe_now() for watcher in watchers if watcher))
