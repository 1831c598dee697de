"""Other gateways' requests, as tickets in our scheduler, so that it knows what is busy and cached. Pure."""

from collections import defaultdict
from dataclasses import dataclass, field

from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Candidate, Ending, Ticket, foreign_ticket
from corral_gateway.sharing.peer_messages import Beat, Freed, Took


@dataclass
class _Peer:
    heard_at: float = 0.0
    tickets: dict[int, Ticket] = field(default_factory=dict)
    claims: list[Ticket] = field(default_factory=list)


class Mirror:
    """Each method adds the lanes that changed to `touched`, and our own decided tickets to `decided`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._peers: defaultdict[bytes, _Peer] = defaultdict(_Peer)
        self.touched: set[ServerModel] = set()
        self.decided: list[Ticket] = []

    def hear(self, name: bytes, took: list[Took], freed: list[Freed], beat: Beat | None, now: float) -> None:
        peer = self._peers[name]
        peer.heard_at = now
        # In this order, a slot that changed hands never looks free.
        for news in took:
            self._took(peer, news, now)
        for end in freed:
            self._freed(peer, end, now)
        if beat is not None:
            for missed in peer.tickets.keys() - set(beat.holds):
                self._freed(peer, Freed(missed, done=False), now)
            self._drop_claims(peer, now)
            for claim in beat.claims:
                if server_model := self._scheduler.find_server_model(*claim.place):
                    peer.claims.append(self._scheduler.claim_for_peer(server_model, now - claim.waited))

    def forget(self, silent_since: float, now: float) -> None:
        for name in [name for name, peer in self._peers.items() if peer.heard_at <= silent_since]:
            self.hear(name, [], [], Beat([], []), now)
            del self._peers[name]

    def _took(self, peer: _Peer, news: Took, now: float) -> None:
        if (server_model := self._scheduler.find_server_model(*news.place)) is None:
            return
        ticket = peer.tickets[news.id] = foreign_ticket(
            Prefix.known(news.chain, news.size), news.tokens, news.output
        )
        evicts = self._scheduler.find_server_model(news.place[0], news.evicts) if news.evicts else None
        num_ctx = int(dict(news.load_options).get("num_ctx", 0))
        self._scheduler.adopt(
            ticket, Candidate(server_model, news.load_options, num_ctx or None), evicts, now
        )
        self.touched.add(server_model)

    def _freed(self, peer: _Peer, news: Freed, now: float) -> None:
        if (ticket := peer.tickets.pop(news.id, None)) and ticket.lease:
            self.touched.add(ticket.lease.candidate.server_model)
            if news.first_byte_after is not None:
                ticket.lease.first_byte = min(ticket.lease.began + news.first_byte_after, now)
            ending, timing = (
                Ending.DONE if news.done else Ending.NEUTRAL,
                Timing(*news.timing) if news.timing else None,
            )
            self.decided += self._scheduler.finish(ticket, ending, now, news.output, timing)

    def _drop_claims(self, peer: _Peer, now: float) -> None:
        while peer.claims:
            self.decided += self._scheduler.finish(peer.claims.pop(), Ending.NEUTRAL, now)
