"""The clients of a soak: they send requests in waves, and bring each to its ending."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from benchmarks.common.replies import LAST_WORDS, MARK
from benchmarks.soak.client import Connection, connect, encode
from benchmarks.soak.pool import RECIPES
from benchmarks.soak.workload import PATHS, Ending, Request
from tests.lab.corral import Gateway

_CLIENTS = 32
_PATIENCE = 60  # seconds for a whole wave
_OCCUPIER = Request(0, Ending.SERVED, 400, PATHS[0], *[False] * 5)


class Traffic:
    def __init__(self, gateway: Gateway) -> None:
        self.ended: Counter[Ending] = Counter()  # as planned, in the client's eyes
        self.surprises: Counter[str] = Counter()  # all others
        self._gateway = gateway
        self._kept: list[Connection] = []
        self._open: set[Connection] = set()
        self._staying: list[tuple[Request, Connection]] = []

    async def occupy(self) -> None:
        """Sends the requests that keep a key in debt and a slot busy for the whole soak."""
        (debtor := await self._connect()).send(encode(_OCCUPIER, "answered", "limited"))
        await debtor.read(whole=True)
        (await self._connect()).send(encode(_OCCUPIER, "queued", "user"))
        await self._until("corral_inflight_requests", lambda: 1, "the request that occupies a slot")

    async def wave(self, requests: Sequence[Request]) -> None:
        """Sends the requests. Those that stay leave together, once the gateway shows the queue of them."""
        remaining = iter(requests)
        try:
            async with asyncio.timeout(_PATIENCE), asyncio.TaskGroup() as clients:
                for _ in range(_CLIENTS):
                    clients.create_task(self._client(remaining))
        except TimeoutError:
            raise TimeoutError(f"a request had no reply after {_PATIENCE} s") from None
        queued = [connection for request, connection in self._staying if request.ending is Ending.LEFT_QUEUED]
        await self._until(
            "corral_queue_depth",
            lambda: sum(not (one.status or one.lost) for one in queued),
            "the queue to fill",
        )
        while self._staying:
            self._end(*self._staying.pop())
        await self._until("corral_queue_depth", lambda: 0, "the queue to empty")
        await self._until("corral_inflight_requests", lambda: 1, "the streams to end")

    def close(self) -> None:
        while self._open:
            self._open.pop().hang_up(reset=True)

    async def _client(self, requests: Iterator[Request]) -> None:
        for request in requests:
            connection, recipe = await self._connection_for(request), RECIPES[request.ending]
            connection.send(encode(request, recipe.route, recipe.key))
            if request.ending is not Ending.LEFT_QUEUED:
                await connection.read(whole=request.ending is not Ending.LEFT_STREAM)
            if request.ending is Ending.LEFT_QUEUED or (
                request.ending is Ending.LEFT_STREAM and request.lingers
            ):
                self._staying.append((request, connection))
            else:
                self._end(request, connection)

    async def _connection_for(self, request: Request) -> Connection:
        while self._kept and not request.new_connection:
            if (connection := self._kept.pop()).reusable:
                return connection
            self._open.remove(connection)
        return await self._connect()

    async def _connect(self) -> Connection:
        self._open.add(connection := await connect(self._gateway.port))
        return connection

    def _end(self, request: Request, connection: Connection) -> None:
        if _as_planned(request, connection):
            self.ended[request.ending] += 1
        else:
            got = f"status {connection.status}" if connection.status else "no reply"
            self.surprises[f"{got} on {request.path} in place of '{request.ending.value}'"] += 1
        if connection.complete and connection.reusable and len(self._kept) < _CLIENTS:
            self._kept.append(connection)
        else:
            connection.hang_up(reset=request.reset)
            self._open.remove(connection)

    async def _until(self, gauge: str, wanted: Callable[[], int], what: str) -> None:
        def reached() -> bool:
            return self._gateway.metric(gauge) == wanted()

        await asyncio.to_thread(self._gateway.wait_for, reached, what)


def _as_planned(request: Request, reply: Connection) -> bool:
    has_token = reply.status == 200 and MARK in reply.body
    match request.ending:
        case Ending.SERVED:
            return (
                has_token
                and reply.complete
                and (not request.stream or LAST_WORDS[request.path] in reply.body)
            )
        case Ending.LEFT_STREAM:
            return has_token and not (reply.complete or reply.lost)
        case Ending.LEFT_QUEUED:
            return not (reply.status or reply.lost)
        case refusal:
            return reply.complete and str(reply.status) == RECIPES[refusal].labels["status"]
