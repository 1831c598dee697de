"""The slots that this gateway holds and wants, between one exchange with Valkey and the next."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field

from corral_gateway.scheduling.fleet import Lane
from corral_gateway.scheduling.pace import Timing
from corral_gateway.scheduling.ticket import Ending, Lease, Ticket
from corral_gateway.sharing.news import Freed, Took


@dataclass(slots=True, eq=False)
class Hold:
    lane: Lane
    news: Took
    answer: asyncio.Future[bool]
    cold: bool
    held: bool = False
    ended: bool = False


@dataclass(slots=True)
class Slots:
    holds: dict[Ticket, Hold] = field(default_factory=dict)
    held: Counter[Lane] = field(default_factory=Counter)
    in_turn: set[Lane] = field(default_factory=set)  # those for whose next free slot we are in line
    # To be sent.
    wanted: dict[Lane, list[Hold]] = field(default_factory=dict)  # also with none, where `held` changed
    freed: list[Freed] = field(default_factory=list)
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def want(self, ticket: Ticket, lease: Lease) -> Hold:
        lane, prefix = lease.option.lane, ticket.prefix
        news = Took(
            next(self._ids),
            (lane.host.name, lane.model.weights),
            lease.option.shape,
            prefix.chain,
            prefix.size,
            ticket.tokens,
            ticket.output,
            lease.evicts.model.weights if lease.evicts else None,
        )
        hold = self.holds[ticket] = Hold(lane, news, asyncio.get_running_loop().create_future(), lease.cold)
        self.wanted.setdefault(lane, []).append(hold)
        return hold

    def answer(self, hold: Hold, *, granted: bool) -> None:
        if hold.held or (hold.answer.done() and not hold.answer.cancelled()):
            return
        if not hold.answer.done():
            hold.answer.set_result(granted)
        if granted and hold.ended:  # its client left meanwhile
            self.freed.append(Freed(hold.news.id, done=False))
            self.restate(hold.lane)
        elif granted:
            hold.held = True
            self.held[hold.lane] += 1

    def give_back(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> bool:
        """Returns whether there is something to tell."""
        if (hold := self.holds.pop(ticket, None)) is None:
            return False
        hold.ended = True
        if hold.held:
            self.held[hold.lane] -= 1
            if not self.held[hold.lane]:
                del self.held[hold.lane]
            times = (timing.load, timing.prompt, timing.output) if timing else None
            lease = ticket.lease
            first_byte = lease.first_byte - lease.began if lease and lease.first_byte else None
            self.freed.append(Freed(hold.news.id, ending is Ending.DONE, output, times, first_byte))
            self.restate(hold.lane)
        return hold.held

    def restate(self, lane: Lane) -> None:
        self.wanted.setdefault(lane, [])

    def set_in_turn(self, lane: Lane, waits: bool) -> bool:
        """Returns whether that is a change."""
        if waits == (lane in self.in_turn):
            return False
        self.in_turn ^= {lane}
        self.restate(lane)
        return True
