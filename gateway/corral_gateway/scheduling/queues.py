"""The requests that wait."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator

from corral_gateway.scheduling.choices import Choices
from corral_gateway.scheduling.fairness import AGEING, Flow, Share, rank
from corral_gateway.scheduling.fleet import Model
from corral_gateway.scheduling.speed import OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Ticket


class WaitQueue:
    """Requests with the same choices. Each caller's are oldest first."""

    __slots__ = ("by_flow", "choices", "length", "model")

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.model = choices.tiers[0].models[0]
        self.by_flow: dict[Flow, OrderedDict[Ticket, None]] = {}
        self.length = 0

    @property
    def rank(self) -> float:
        return min(rank(next(iter(tickets))) for tickets in self.by_flow.values())


class Queues:
    def __init__(self) -> None:
        self.all: dict[Choices, WaitQueue] = {}
        self.by_model: dict[Model, dict[WaitQueue, None]] = {}
        self.lengths: Counter[str] = Counter()  # by queue
        self._by_caller: dict[str, dict[str, dict[Ticket, None]]] = {}  # then by queue

    def __iter__(self) -> Iterator[Ticket]:
        return (
            ticket for line in self.all.values() for tickets in line.by_flow.values() for ticket in tickets
        )

    def add(self, ticket: Ticket, choices: Choices) -> WaitQueue:
        if (line := self.all.get(choices)) is None:
            line = self.all[choices] = WaitQueue(choices)
            for model in choices.models:
                self.by_model.setdefault(model, {})[line] = None
        shares = line.model.shares
        share = shares.get(ticket.priority) or shares.setdefault(ticket.priority, Share(ticket.priority))
        ticket.line, ticket.flow = line, (flow := share.join(ticket.caller))
        tickets = line.by_flow.setdefault(flow, OrderedDict())
        # A retry keeps its place.
        younger = [*itertools.takewhile(lambda other: other.arrived > ticket.arrived, reversed(tickets))]
        tickets[ticket] = None
        for other in reversed(younger):
            tickets.move_to_end(other)
        self._by_caller.setdefault(ticket.caller, {}).setdefault(ticket.plan.queue, {})[ticket] = None
        self._count(ticket, line, flow, 1)
        return line

    def remove(self, ticket: Ticket) -> None:
        line, flow = ticket.line, ticket.flow
        if line is None or flow is None:
            return
        ticket.line = ticket.flow = None
        self._count(ticket, line, flow, -1)
        del line.by_flow[flow][ticket]
        if not line.by_flow[flow]:
            del line.by_flow[flow]
        queues = self._by_caller[ticket.caller]
        del queues[ticket.plan.queue][ticket]
        if not queues[ticket.plan.queue]:
            del queues[ticket.plan.queue]
        if not queues:
            del self._by_caller[ticket.caller]
        if not line.length:
            del self.all[line.choices]
            for model in line.choices.models:
                del self.by_model[model][line]
                if not self.by_model[model]:
                    del self.by_model[model]

    def excess(self, newcomer: Ticket) -> Ticket | None:
        """Past the limit, the newest request of the caller with the most: a flood refuses only itself."""
        queue, callers = newcomer.plan.queue, self._by_caller
        if self.lengths[queue] > newcomer.plan.max_waiting:
            caller = max(
                callers, key=lambda name: (len(callers[name].get(queue, ())), name == newcomer.caller)
            )
            return next(reversed(callers[caller][queue]))
        return None

    def _count(self, ticket: Ticket, line: WaitQueue, flow: Flow, step: int) -> None:
        queue = ticket.plan.queue
        self.lengths[queue] += step
        if not self.lengths[queue]:
            del self.lengths[queue]
        line.length += step
        line.model.waiting += step
        flow.waiting += step


def in_turn(queues: Iterable[WaitQueue], enough: Container[WaitQueue]) -> Iterator[Ticket]:
    """Their requests, in the order in which they should be served, until a line is in `enough`."""
    flows = [(line, flow, tickets) for line in queues for flow, tickets in line.by_flow.items()]
    oldest: dict[Share, float] = {}
    least: dict[Share, float] = {}
    for _, flow, tickets in flows:
        arrived = next(iter(tickets)).arrived
        oldest[flow.share] = min(oldest.get(flow.share, arrived), arrived)
        least[flow.share] = min(least.get(flow.share, math.inf), flow.work + flow.running)
    heap = []
    for number, (line, flow, tickets) in enumerate(flows):
        share, rest = flow.share, iter(tickets)
        first, due = next(rest), max(oldest[share], share.served_at) + AGEING * share.priority
        heap.append((due, flow.work + flow.running - least[share], first.arrived, number, first, rest, line))
    heapq.heapify(heap)
    while heap:
        due, lead, _, number, ticket, rest, line = heapq.heappop(heap)
        if line in enough:
            continue
        yield ticket
        if (after := next(rest, None)) is not None:
            usual = line.model.traits.values
            lead += ticket.tokens * usual[PROMPT] + ticket.output * usual[OUTPUT]
            heapq.heappush(heap, (due, lead, after.arrived, number, after, rest, line))
