"""The slots that this gateway holds and requests, and the changes for its next call to Valkey."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field

from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Lease, Ticket
from corral_gateway.sharing.peer_messages import SlotAcquired, SlotReleased


@dataclass(slots=True, eq=False)
class SlotRequest:
    """One lease of our scheduler, from when Valkey is asked to confirm it until it ends."""

    server_model: ServerModel
    message: SlotAcquired
    granted: asyncio.Future[bool]
    cold: bool
    held: bool = False
    ended: bool = False


@dataclass(slots=True)
class Slots:
    """This gateway's slot requests, and its count of held slots for each model on each server."""

    requests: dict[Ticket, SlotRequest] = field(default_factory=dict)
    held: Counter[ServerModel] = field(default_factory=Counter)
    queued: set[ServerModel] = field(default_factory=set)  # where we are in Valkey's queue for a free slot
    # The requests to send. An empty list sends only `held` and `queued`.
    unsent: dict[ServerModel, list[SlotRequest]] = field(default_factory=dict)
    released: list[SlotReleased] = field(default_factory=list)  # not yet sent
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def request(self, ticket: Ticket, lease: Lease) -> SlotRequest:
        server_model, options = lease.candidate.server_model, lease.candidate.load_options
        message = SlotAcquired(
            next(self._ids),
            (server_model.host.name, server_model.model.weights),
            (("num_ctx", lease.num_ctx), *options) if lease.num_ctx else options,
            ticket.prefix.chain,
            ticket.prefix.size,
            ticket.tokens,
            ticket.output,
            lease.evicts.model.weights if lease.evicts else None,
            ticket.streams,
            server_model.slots.seen,
            lease.extra,
        )
        request = self.requests[ticket] = SlotRequest(
            server_model, message, asyncio.get_running_loop().create_future(), lease.cold
        )
        self.unsent.setdefault(server_model, []).append(request)
        return request

    def resolve(self, request: SlotRequest, *, granted: bool) -> None:
        """Grants or denies a request, unless it has its result already."""
        if request.held or (request.granted.done() and not request.granted.cancelled()):
            return
        if not request.granted.done():
            request.granted.set_result(granted)
        if granted and request.ended:  # its client left meanwhile
            self.released.append(SlotReleased(request.message.id, done=False))
            self.mark_changed(request.server_model)
        elif granted:
            request.held = True
            self.held[request.server_model] += 1

    def release(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> bool:
        """Ends the ticket's request, and returns whether that leaves something to send."""
        if (request := self.requests.pop(ticket, None)) is None:
            return False
        request.ended = True
        if request.held:
            self.held[request.server_model] -= 1
            if not self.held[request.server_model]:
                del self.held[request.server_model]
            times = (timing.load, timing.prompt, timing.output) if timing else None
            lease = ticket.lease
            first_byte = lease.first_byte - lease.began if lease and lease.first_byte else None
            released = SlotReleased(request.message.id, ending is Ending.DONE, output, times, first_byte)
            if timing and lease:
                released.total, released.cached_share = timing.total, timing.cached_share
                released.unloads = lease.unloads
            self.released.append(released)
            self.mark_changed(request.server_model)
        return request.held

    def mark_changed(self, server_model: ServerModel) -> None:
        """Has the next call send this model's count."""
        self.unsent.setdefault(server_model, [])

    def set_queued(self, server_model: ServerModel, waits: bool) -> bool:
        """Joins or leaves the queue for this model's slots, and returns whether that is a change."""
        if waits == (server_model in self.queued):
            return False
        self.queued ^= {server_model}
        self.mark_changed(server_model)
        return True
