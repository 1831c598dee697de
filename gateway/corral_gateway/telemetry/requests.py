"""The requests that run now and the latest that have ended, and finding some among them."""

from collections import deque
from typing import Literal

import msgspec
from msgspec.structs import astuple

from corral_gateway.http.exchange import HttpExchange
from corral_gateway.slices import in_slices
from corral_gateway.telemetry.entry import Entry
from corral_gateway.wire.operations import OPERATIONS, TURN_PATHS

KEPT = 10_000

# docs/status.md explains each.
Phase = Literal["preparing", "waiting", "running", "finishing"]


class _PackedEntry(Entry, array_like=True, gc=False):
    """An entry as it is kept. Packed without its fields' names, it takes a third of the memory."""


_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_PackedEntry).decode


class OpenRequest(msgspec.Struct, gc=False):
    """A request that has not ended, at one moment."""

    id: str
    client_id: str
    caller: str
    team: str
    user: str | None
    model: str
    phase: Phase
    server: str  # as `endpoint/server`, while it runs on one
    age_ms: int


class RequestFilter:
    """Words that must all match: the whole of an id or a status, or a part of a name. Case is ignored."""

    def __init__(self, text: str) -> None:
        self._words = {*text.casefold().split()}

    def matches(self, request: Entry | OpenRequest) -> bool:
        if not self._words:
            return True
        wholes = [request.id, request.client_id.casefold()]
        names = f"{request.caller} {request.team} {request.user or ''} {request.model}"
        if isinstance(request, Entry):
            wholes += str(request.status), f"{request.status // 100}xx", request.error, request.refusal
            names += f" {request.route} {request.unknown_model}"
        names = names.casefold()
        return all(word in wholes or word in names for word in self._words)


def asks_for_model(exchange: HttpExchange) -> bool:
    return bool(exchange.outcomes) or exchange.route in OPERATIONS or exchange.route in TURN_PATHS


class Requests:
    def __init__(self) -> None:
        self.open: dict[HttpExchange, None] = {}  # oldest first
        self._ended: deque[bytes] = deque(maxlen=KEPT)

    def add(self, entry: Entry) -> None:
        self._ended.append(_pack(astuple(entry)))

    async def latest(self, wanted: RequestFilter, most: int) -> list[Entry]:
        """The newest that match, newest first. Other tasks run during a long search."""
        found: list[Entry] = []
        async for packed in in_slices([*reversed(self._ended)]):
            if wanted.matches(entry := _unpack(packed)):
                found.append(entry)
                if len(found) == most:
                    break
        return found

    async def running(self, wanted: RequestFilter, now: float) -> list[OpenRequest]:
        """Those that match, oldest first."""
        found: list[OpenRequest] = []
        async for exchange in in_slices([*self.open]):
            # With no `on_end` it has been recorded, or is forwarded to a gateway that lists it.
            is_listed = exchange.on_end and (exchange.model or asks_for_model(exchange))
            if is_listed and wanted.matches(request := _open_request(exchange, now)):
                found.append(request)
        return found


def _open_request(exchange: HttpExchange, now: float) -> OpenRequest:
    caller, model, server = exchange.caller, exchange.model, ""
    phase: Phase
    if placement := exchange.placement:
        phase, model, server = "running", placement.target.label, placement.target.server.title
    elif model:
        phase = "waiting"
    elif exchange.outcomes:
        phase, model = "finishing", exchange.outcomes[-1].served_model.name
    else:
        phase = "preparing"
    age_ms = int(1000 * (now - exchange.began))
    return OpenRequest(
        exchange.id.decode(),
        exchange.client_id,
        caller.name,
        caller.team,
        caller.user,
        model,
        phase,
        server,
        age_ms,
    )
