"""Making one change on several servers at once, and answering as one Ollama would."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from corral_gateway.api.management.progress import MergedProgress
from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.deadline import Deadline, Watchdog
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.body import encode
from corral_gateway.wire.ollama import DIALECT
from corral_pool.probe import server_client
from corral_pool.store import SUCCESS, Progress, Store, StoreFailed

OnProgress = Callable[[Progress], Awaitable[None]]
Action = Callable[[Store, LiveServer, OnProgress], Awaitable[None]]

_BARE_JSON = b"application/json"  # Ollama names no charset once a pull or a create has begun


class ChangeResponse(Response):
    """A response that makes the change while it is sent. `stream` is None where Ollama sends no progress."""

    def __init__(
        self,
        exchange: HttpExchange,
        inventory: Inventory,
        servers: Sequence[LiveServer],
        action: Action,
        stream: bool | None = None,
    ) -> None:
        super().__init__()
        self._exchange = exchange
        self._inventory = inventory
        self._servers = servers
        self._action = action
        self._stream = stream
        self._progress = MergedProgress(servers)
        self._failures: dict[LiveServer, GatewayError] = {}
        self._watchdog = Watchdog()
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            for server in self._servers:
                tasks.create_task(self._change(server))
        exchange = self._exchange
        if self._failures:
            raise self._error()
        if self._stream is None:
            await super().__call__(scope, receive, send)
        elif self._stream:
            await self._send_progress([SUCCESS])
            await exchange.write(b"", last=True)
        else:
            await exchange.reply(200, _BARE_JSON, encode(SUCCESS))

    async def _change(self, server: LiveServer) -> None:
        """Changes one server. Its failure does not stop the others."""
        try:
            await self._call(server)
        except GatewayError as error:
            self._failures[server] = error.detached()
        await self._send_progress(self._progress.finish(server, succeeded=server not in self._failures))
        await refresh(self._inventory, [server])

    async def _call(self, server: LiveServer) -> None:
        if server.health == "down":
            raise GatewayError(503, f"it is down ({server.problem})")
        deadline = Deadline(self._watchdog)

        async def report(progress: Progress) -> None:
            deadline.heard = True
            await self._send_progress(self._progress.update(server, progress))

        http = server_client(
            server.endpoint, server.config, self._exchange.upstream_headers.get("authorization")
        )
        try:
            async with aclosing(Store(http)) as store:
                with deadline.calling(server, math.inf):
                    deadline.expect_chunks(math.inf)
                    await self._action(store, server, report)
        except StoreFailed as failure:
            if failure.status in (401, 403) and not server.endpoint.forward_client:
                raise GatewayError(502, f"it refused the gateway with {failure.status}") from None
            raise GatewayError(failure.status, str(failure)) from None

    async def _send_progress(self, lines: Sequence[Progress]) -> None:
        if self._stream and lines:
            async with self._writing:
                if not self._exchange.status:
                    self._exchange.start(DIALECT.stream_type)
                await self._exchange.write(b"".join(encode(line) + b"\n" for line in lines))

    def _error(self) -> GatewayError:
        """All the failures as one, with their status only if all agree: a 404 must not hide a change."""
        by_cause: dict[str, list[str]] = {}
        for server in self._servers:
            if failure := self._failures.get(server):
                by_cause.setdefault(failure.message, []).append(server.title)
        causes = "; ".join(f"{', '.join(titles)}: {cause}" for cause, titles in by_cause.items())
        failed, asked = len(self._failures), len(self._servers)
        statuses = {failure.status for failure in self._failures.values()}
        status = statuses.pop() if failed == asked and len(statuses) == 1 else 502
        message = f"failed on {failed} of {asked} server{'s' * (asked > 1)}: {causes}"
        return UpstreamError(status, message, content_type=None if self._stream is None else _BARE_JSON)


async def refresh(inventory: Inventory, servers: Sequence[LiveServer]) -> None:
    """Waits until the inventory has what these servers hold now. Silent ones would only cost time."""
    watchers = [inventory.watcher_of(server) for server in servers if not server.silent]
    await asyncio.gather(*(watcher.probe_now() for watcher in watchers if watcher))
