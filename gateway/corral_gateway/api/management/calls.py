"""Calling the stores of several servers for one request, and telling their failures as one error."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.deadline import Deadline, Watchdog
from corral_gateway.inventory.servers import LiveServer
from corral_pool.probe import server_client
from corral_pool.store import Store, StoreFailed

# It sets the deadline's `heard` at each sign of life, so that slow probes alone do not end it.
Call = Callable[[Deadline], Awaitable[None]]


class StoreCalls:
    """One call to each of these servers. A failure is kept, and does not stop the others."""

    def __init__(self, exchange: HttpExchange, servers: Sequence[LiveServer]) -> None:
        self._authorization = exchange.upstream_headers.get("authorization")
        self._servers = servers
        self._failures: dict[LiveServer, GatewayError] = {}
        self._watchdog = Watchdog()

    async def run(self, server: LiveServer, call: Call) -> bool:
        """Returns whether the call succeeded."""
        try:
            await self._call(server, call)
        except GatewayError as error:
            self._failures[server] = error.detached()
        return server not in self._failures

    def store(self, server: LiveServer) -> aclosing[Store]:
        return aclosing(Store(server_client(server.endpoint, server.config, self._authorization)))

    def error(self) -> GatewayError | None:
        """All the failures as one, with their status only if all agree: a 404 must not hide a change."""
        if not self._failures:
            return None
        by_cause: dict[str, list[str]] = {}
        for server in self._servers:
            if failure := self._failures.get(server):
                by_cause.setdefault(failure.message, []).append(server.title)
        causes = "; ".join(f"{', '.join(titles)}: {cause}" for cause, titles in by_cause.items())
        failed, asked = len(self._failures), len(self._servers)
        status = shared_status([*self._failures.values()], asked)
        return UpstreamError(status, f"failed on {failed} of {asked} server{'s' * (asked > 1)}: {causes}")

    async def _call(self, server: LiveServer, call: Call) -> None:
        if server.health == "down":
            raise GatewayError(503, f"it is down ({server.problem})")
        deadline = Deadline(self._watchdog)
        try:
            with deadline.calling(server, math.inf):
                deadline.expect_chunks(math.inf)
                await call(deadline)
        except StoreFailed as failure:
            if failure.status in (401, 403) and not server.endpoint.forward_client:
                raise GatewayError(502, f"it refused the gateway with {failure.status}") from None
            raise GatewayError(failure.status, str(failure)) from None


def shared_status(failures: Sequence[GatewayError], asked: int) -> int:
    """The status with which all that were asked have failed, or else 502."""
    statuses = {failure.status for failure in failures}
    return statuses.pop() if len(failures) == asked and len(statuses) == 1 else 502
