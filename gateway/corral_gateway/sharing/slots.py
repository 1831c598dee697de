"""The slots that this gateway holds and wants, between one exchange with Valkey and the next."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field

from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Lease, Ticket
from corral_gateway.sharing.peer_messages import Freed, Took


@dataclass(slots=True, eq=False)
class Hold:
    server_model: ServerModel
    news: Took
    answer: asyncio.Future[bool]
    cold: bool
    held: bool = False
    ended: bool = False


@dataclass(slots=True)
class Slots:
    holds: dict[Ticket, Hold] = field(default_factory=dict)
    held: Counter[ServerModel] = field(default_factory=Counter)
    in_turn: set[ServerModel] = field(default_factory=set)  # those for whose next free slot we are in line
    # To be sent.
    wanted: dict[ServerModel, list[Hold]] = field(
        default_factory=dict
    )  # also with none, where `held` changed
    freed: list[Freed] = field(default_factory=list)
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def want(self, ticket: Ticket, lease: Lease) -> Hold:
        server_model, prefix = lease.candidate.server_model, ticket.prefix
        news = Took(
            next(self._ids),
            (server_model.host.name, server_model.model.weights),
            lease.candidate.load_options,
            prefix.chain,
            prefix.size,
            ticket.tokens,
            ticket.output,
            lease.evicts.model.weights if lease.evicts else None,
        )
        hold = self.holds[ticket] = Hold(
            server_model, news, asyncio.get_running_loop().create_future(), lease.cold
        )
        self.wanted.setdefault(server_model, []).append(hold)
        return hold

    def answer(self, hold: Hold, *, granted: bool) -> None:
        if hold.held or (hold.answer.done() and not hold.answer.cancelled()):
            return
        if not hold.answer.done():
            hold.answer.set_result(granted)
        if granted and hold.ended:  # its client left meanwhile
            self.freed.append(Freed(hold.news.id, done=False))
            self.restate(hold.server_model)
        elif granted:
            hold.held = True
            self.held[hold.server_model] += 1

    def give_back(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> bool:
        """Returns whether there is something to tell."""
        if (hold := self.holds.pop(ticket, None)) is None:
            return False
        hold.ended = True
        if hold.held:
            self.held[hold.server_model] -= 1
            if not self.held[hold.server_model]:
                del self.held[hold.server_model]
            times = (timing.load, timing.prompt, timing.output) if timing else None
            lease = ticket.lease
            first_byte = lease.first_byte - lease.began if lease and lease.first_byte else None
            self.freed.append(Freed(hold.news.id, ending is Ending.DONE, output, times, first_byte))
            self.restate(hold.server_model)
        return hold.held

    def restate(self, server_model: ServerModel) -> None:
        self.wanted.setdefault(server_model, [])

    def set_in_turn(self, server_model: ServerModel, waits: bool) -> bool:
        """Returns whether that is a change."""
        if waits == (server_model in self.in_turn):
            return False
        self.in_turn ^= {server_model}
        self.restate(server_model)
        return True
