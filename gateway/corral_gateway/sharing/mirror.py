"""Copies other gateways' requests into our scheduler, so that it knows what is busy and cached. No I/O."""

from collections import defaultdict
from dataclasses import dataclass, field

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import Host, ServerModel
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Ticket, peer_ticket
from corral_gateway.sharing.peer_messages import Heartbeat, SlotAcquired, SlotReleased


@dataclass
class _Peer:
    last_seen: float = 0.0
    tickets: dict[int, Ticket] = field(default_factory=dict)
    claims: list[Ticket] = field(default_factory=list)


class PeerMirror:
    """Holds a ticket for each request of a peer.

    Each method adds the models whose slots changed to `changed`, the hosts where a peer's request has loaded
    a model and ended to `loaded`, and our own decided tickets to `decided`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._peers: defaultdict[bytes, _Peer] = defaultdict(_Peer)
        self.changed: set[ServerModel] = set()
        self.loaded: set[Host] = set()
        self.decided: list[Ticket] = []

    def apply(
        self,
        name: bytes,
        acquired: list[SlotAcquired],
        released: list[SlotReleased],
        heartbeat: Heartbeat | None,
        now: float,
    ) -> None:
        peer = self._peers[name]
        peer.last_seen = now
        # In this order, a slot that changed hands never looks free.
        for slot in acquired:
            self._acquire(peer, slot, now)
        for ended in released:
            self._release(peer, ended, now)
        if heartbeat is not None:
            for missed in peer.tickets.keys() - set(heartbeat.slot_ids):
                self._release(peer, SlotReleased(missed, done=False), now)
            self._drop_claims(peer, now)
            for claim in heartbeat.claims:
                if server_model := self._scheduler.find_server_model(*claim.server_model):
                    peer.claims.append(self._scheduler.claim_for_peer(server_model, now - claim.waited))

    def expire(self, silent_since: float, now: float) -> None:
        """Drops the peers that have sent nothing since then, with all that they held."""
        for name in [name for name, peer in self._peers.items() if peer.last_seen <= silent_since]:
            self.apply(name, [], [], Heartbeat([], []), now)
            del self._peers[name]

    def _acquire(self, peer: _Peer, slot: SlotAcquired, now: float) -> None:
        if (server_model := self._scheduler.find_server_model(*slot.server_model)) is None:
            return
        ticket = peer.tickets[slot.id] = peer_ticket(
            Prefix.known(slot.prefix_chain, slot.prefix_size), slot.tokens, slot.output
        )
        ticket.streams = slot.streams
        evicts = self._scheduler.find_server_model(slot.server_model[0], slot.evicts) if slot.evicts else None
        options = dict(slot.load_options)
        num_ctx = int(options.pop("num_ctx", 0)) or None
        candidate = Candidate(server_model, (*options.items(),), num_ctx, fixed=True)
        self._scheduler.adopt(ticket, candidate, evicts, now, slot.slots, extra=slot.extra)
        self.changed.add(server_model)

    def _release(self, peer: _Peer, slot: SlotReleased, now: float) -> None:
        if (ticket := peer.tickets.pop(slot.id, None)) and ticket.lease:
            self.changed.add(ticket.lease.candidate.server_model)
            if ticket.lease.cold:
                self.loaded.add(ticket.lease.candidate.server_model.host)
            ticket.lease.unloads = slot.unloads
            if slot.first_byte_after is not None:
                ticket.lease.first_byte = min(ticket.lease.began + slot.first_byte_after, now)
            ending = Ending.DONE if slot.done else Ending.NEUTRAL
            timing = Timing(*slot.timing, slot.total, slot.cached_share) if slot.timing else None
            self.decided += self._scheduler.finish(ticket, ending, now, slot.output, timing)

    def _drop_claims(self, peer: _Peer, now: float) -> None:
        while peer.claims:
            self.decided += self._scheduler.finish(peer.claims.pop(), Ending.NEUTRAL, now)
