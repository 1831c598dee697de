"""The requests that wait."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator

from corral_gateway.scheduling.fairness import AGEING, Flow, Share, Waiter, rank
from corral_gateway.scheduling.fleet import Model
from corral_gateway.scheduling.speed import OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Choices, Ticket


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
        self.by_ticket: dict[Waiter, WaitQueue] = {}
        self.lengths: Counter[str] = Counter()  # by queue name
        self._by_caller: dict[str, dict[str, dict[Ticket, None]]] = {}  # then by queue name

    def __iter__(self) -> Iterator[Ticket]:
        return (
            ticket for queue in self.all.values() for tickets in queue.by_flow.values() for ticket in tickets
        )

    def add(self, ticket: Ticket, choices: Choices) -> WaitQueue:
        if (queue := self.all.get(choices)) is None:
            queue = self.all[choices] = WaitQueue(choices)
            for model in choices.models:
                self.by_model.setdefault(model, {})[queue] = None
        shares = queue.model.shares
        share = shares.get(ticket.priority) or shares.setdefault(ticket.priority, Share(ticket.priority))
        self.by_ticket[ticket] = queue
        flow = ticket.flow = share.join(ticket.caller)
        tickets = queue.by_flow.setdefault(flow, OrderedDict())
        # A retry keeps its place.
        newer = [*itertools.takewhile(lambda other: other.arrived > ticket.arrived, reversed(tickets))]
        tickets[ticket] = None
        for other in reversed(newer):
            tickets.move_to_end(other)
        self._by_caller.setdefault(ticket.caller, {}).setdefault(ticket.plan.queue_name, {})[ticket] = None
        self._count(ticket, queue, flow, 1)
        return queue

    def remove(self, ticket: Ticket) -> None:
        queue, flow = self.by_ticket.pop(ticket, None), ticket.flow
        if queue is None or flow is None:
            return
        ticket.flow = None
        self._count(ticket, queue, flow, -1)
        del queue.by_flow[flow][ticket]
        if not queue.by_flow[flow]:
            del queue.by_flow[flow]
        by_name = self._by_caller[ticket.caller]
        del by_name[ticket.plan.queue_name][ticket]
        if not by_name[ticket.plan.queue_name]:
            del by_name[ticket.plan.queue_name]
        if not by_name:
            del self._by_caller[ticket.caller]
        if not queue.length:
            del self.all[queue.choices]
            for model in queue.choices.models:
                del self.by_model[model][queue]
                if not self.by_model[model]:
                    del self.by_model[model]

    def excess(self, arrival: Ticket) -> Ticket | None:
        """Past the limit, the newest request of the caller with the most: a flood refuses only itself."""
        queue_name, callers = arrival.plan.queue_name, self._by_caller
        if self.lengths[queue_name] > arrival.plan.max_waiting:
            caller = max(
                callers,
                key=lambda caller: (len(callers[caller].get(queue_name, ())), caller == arrival.caller),
            )
            return next(reversed(callers[caller][queue_name]))
        return None

    def _count(self, ticket: Ticket, queue: WaitQueue, flow: Flow, step: int) -> None:
        queue_name = ticket.plan.queue_name
        self.lengths[queue_name] += step
        if not self.lengths[queue_name]:
            del self.lengths[queue_name]
        queue.length += step
        queue.model.waiting += step
        flow.waiting += step


def in_turn(queues: Iterable[WaitQueue], skipped: Container[WaitQueue]) -> Iterator[Ticket]:
    """Their requests, in the order in which they should be served, until a line is in `skipped`."""
    flows = [(queue, flow, tickets) for queue in queues for flow, tickets in queue.by_flow.items()]
    oldest: dict[Share, float] = {}
    least: dict[Share, float] = {}
    for _, flow, tickets in flows:
        arrived = next(iter(tickets)).arrived
        oldest[flow.share] = min(oldest.get(flow.share, arrived), arrived)
        least[flow.share] = min(least.get(flow.share, math.inf), flow.work + flow.running)
    heap = []
    for number, (queue, flow, tickets) in enumerate(flows):
        share, rest = flow.share, iter(tickets)
        first, due = next(rest), max(oldest[share], share.served_at) + AGEING * share.priority
        heap.append((due, flow.work + flow.running - least[share], first.arrived, number, first, rest, queue))
    heapq.heapify(heap)
    while heap:
        due, lead, _, number, ticket, rest, queue = heapq.heappop(heap)
        if queue in skipped:
            continue
        yield ticket
        if (after := next(rest, None)) is not None:
            usual = queue.model.traits.values
            lead += ticket.tokens * usual[PROMPT] + ticket.output * usual[OUTPUT]
            heapq.heappush(heap, (due, lead, after.arrived, number, after, rest, queue))
