"""The queues of waiting requests, and the order in which they are served."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import TypeVar

from corral_gateway.scheduling.fairness import AGEING, Flow, PriorityLevel, Waiter, rank
from corral_gateway.scheduling.fleet import Model
from corral_gateway.scheduling.speed import OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Choices, Ticket

_K = TypeVar("_K")


def _due(ticket: Ticket) -> tuple[bool, float, float]:
    return not ticket.resumes, ticket.turn, ticket.due


def _backlog(ticket: Ticket) -> float:
    """How far the request is behind the next turn of its caller's people."""
    return max(ticket.turn - ticket.flow.people.clock, 0.0) if ticket.turn and ticket.flow else 0.0


class WaitQueue:
    """The waiting requests that have the same choices. Each caller's are in the order of `_due`."""

    __slots__ = ("by_flow", "choices", "length", "model")

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.model = choices.tiers[0].models[0]
        self.by_flow: dict[Flow, list[Ticket]] = {}
        self.length = 0

    @property
    def rank(self) -> float:
        return min(rank(tickets[0]) for tickets in self.by_flow.values())

    def is_first(self, ticket: Ticket) -> bool:
        """Whether it is the first of its caller's."""
        return ticket.flow is not None and self.by_flow[ticket.flow][0] is ticket


class Queues:
    """All waiting requests, indexed by choices, model, ticket and caller."""

    def __init__(self) -> None:
        self.all: dict[Choices, WaitQueue] = {}
        self.by_model: dict[Model, dict[WaitQueue, None]] = {}
        self.by_ticket: dict[Waiter, WaitQueue] = {}
        self.parked: dict[Ticket, None] = {}  # those with no server up, which are in no WaitQueue
        self.lengths: Counter[str] = Counter()  # by queue name
        self._by_caller: dict[str, dict[str, dict[Ticket, None]]] = {}  # then by queue name
        self._by_person: dict[tuple[str, str], dict[str, dict[Ticket, None]]] = {}  # by those two first

    def __iter__(self) -> Iterator[Ticket]:
        yield from self.parked
        for queue in self.all.values():
            for tickets in queue.by_flow.values():
                yield from tickets

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.by_ticket or ticket in self.parked

    def park(self, ticket: Ticket) -> None:
        self.parked[ticket] = None
        self._index(ticket)

    def add(self, ticket: Ticket, choices: Choices, *, in_order: bool = True) -> WaitQueue:
        """Queues the ticket. Without `in_order`, which is cheaper for many at once, `sort` must follow."""
        if (queue := self.all.get(choices)) is None:
            queue = self.all[choices] = WaitQueue(choices)
            for model in choices.models:
                self.by_model.setdefault(model, {})[queue] = None
        levels = queue.model.levels
        level = levels.get(ticket.priority) or levels.setdefault(
            ticket.priority, PriorityLevel(ticket.priority)
        )
        self.by_ticket[ticket] = queue
        flow = ticket.flow = level.join(ticket.caller)
        if ticket.person is not None:
            was_last = queue.model.last_person == (ticket.caller, ticket.person)
            ticket.turn = flow.people.join(ticket.person, ticket.turn, ticket.seconds, was_last=was_last)
        if in_order:
            insort(queue.by_flow.setdefault(flow, []), ticket, key=_due)
        else:
            queue.by_flow.setdefault(flow, []).append(ticket)
        self._index(ticket)
        _count(queue, flow, 1)
        return queue

    def sort(self) -> None:
        for queue in self.all.values():
            for tickets in queue.by_flow.values():
                tickets.sort(key=_due)

    def clear(self) -> None:
        """Does what `remove` would do for every ticket."""
        for queue in self.all.values():
            for flow, tickets in queue.by_flow.items():
                flow.people.waiting.clear()
                _count(queue, flow, -len(tickets))
                for ticket in tickets:
                    ticket.flow = None
            queue.by_flow.clear()
        for index in (
            self.all,
            self.by_model,
            self.by_ticket,
            self.parked,
            self.lengths,
            self._by_caller,
            self._by_person,
        ):
            index.clear()

    def remove(self, ticket: Ticket) -> None:
        """Takes the ticket out, if it waits."""
        if ticket in self.parked:
            del self.parked[ticket]
            self._unindex(ticket)
        queue, flow = self.by_ticket.pop(ticket, None), ticket.flow
        if queue is None or flow is None:
            return
        ticket.flow = None
        if ticket.person is not None:
            flow.people.leave(ticket.person)
        self._unindex(ticket)
        _count(queue, flow, -1)
        tickets = queue.by_flow[flow]
        del tickets[tickets.index(ticket, bisect_left(tickets, _due(ticket), key=_due))]
        if not tickets:
            del queue.by_flow[flow]
        if not queue.length:
            del self.all[queue.choices]
            for model in queue.choices.models:
                del self.by_model[model][queue]
                if not self.by_model[model]:
                    del self.by_model[model]

    def excess(self, arrival: Ticket) -> Ticket | None:
        """The request to shed, if the queue is over its limit.

        It is the newest of the caller, and then the person, with the most: a flood sheds only its own.
        """
        queue_name, callers = arrival.plan.queue_name, self._by_caller
        if self.lengths[queue_name] > arrival.plan.max_waiting:
            caller = max(
                callers, key=lambda name: (len(callers[name].get(queue_name, ())), name == arrival.caller)
            )
            tickets = callers[caller][queue_name]
            if people := self._by_person.get((caller, queue_name)):
                tickets = max(people.values(), key=lambda each: (len(each), arrival in each))
            return next((ticket for ticket in reversed(tickets) if not ticket.resumes), arrival)
        return None

    def _index(self, ticket: Ticket) -> None:
        queue_name = ticket.plan.queue_name
        self._by_caller.setdefault(ticket.caller, {}).setdefault(queue_name, {})[ticket] = None
        self.lengths[queue_name] += 1
        if ticket.person is not None:
            people = self._by_person.setdefault((ticket.caller, queue_name), {})
            people.setdefault(ticket.person, {})[ticket] = None

    def _unindex(self, ticket: Ticket) -> None:
        queue_name = ticket.plan.queue_name
        _discard(self._by_caller, ticket.caller, queue_name, ticket)
        if ticket.person is not None:
            _discard(self._by_person, (ticket.caller, queue_name), ticket.person, ticket)
        self.lengths[queue_name] -= 1
        if not self.lengths[queue_name]:
            del self.lengths[queue_name]


def _discard(index: dict[_K, dict[str, dict[Ticket, None]]], outer: _K, inner: str, ticket: Ticket) -> None:
    """Takes the ticket out of an index, and leaves no empty entry."""
    del index[outer][inner][ticket]
    if not index[outer][inner]:
        del index[outer][inner]
    if not index[outer]:
        del index[outer]


def _count(queue: WaitQueue, flow: Flow, step: int) -> None:
    queue.length += step
    queue.model.waiting += step
    flow.waiting += step


def in_fair_order(queues: Iterable[WaitQueue], skipped: Container[WaitQueue]) -> Iterator[Ticket]:
    """Yields the queues' requests in serving order. It drops a queue once that is in `skipped`."""
    flows = [(queue, flow, tickets) for queue in queues for flow, tickets in queue.by_flow.items()]
    oldest: dict[PriorityLevel, float] = {}
    least: dict[PriorityLevel, float] = {}
    for _, flow, tickets in flows:
        arrived = tickets[0].arrived
        oldest[flow.level] = min(oldest.get(flow.level, arrived), arrived)
        least[flow.level] = min(least.get(flow.level, math.inf), flow.work + flow.running)
    heap = []
    for number, (queue, flow, tickets) in enumerate(flows):
        level, rest = flow.level, iter(tickets)
        first, due = next(rest), max(oldest[level], level.served_at) + AGEING * level.priority
        lead = flow.work + flow.running - least[level]
        heap.append((not first.resumes, due, lead, _backlog(first), first.due, number, first, rest, queue))
    heapq.heapify(heap)
    while heap:
        _, due, lead, _, _, number, ticket, rest, queue = heapq.heappop(heap)
        if queue in skipped:
            continue
        yield ticket
        if (after := next(rest, None)) is not None:
            usual = queue.model.speed_profile.values
            lead += ticket.tokens * usual[PROMPT] + ticket.output * usual[OUTPUT]
            heapq.heappush(
                heap, (not after.resumes, due, lead, _backlog(after), after.due, number, after, rest, queue)
            )
