"""The requests that wait."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from corral_gateway.scheduling.choices import Choices
from corral_gateway.scheduling.fleet import Model
from corral_gateway.scheduling.ticket import Ticket


class Line:
    """Requests with the same choices, oldest first."""

    __slots__ = ("choices", "tickets")

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()

    @property
    def since(self) -> float:
        return next(iter(self.tickets)).arrived


class Lines:
    def __init__(self) -> None:
        self.all: dict[Choices, Line] = {}
        self.by_model: dict[Model, dict[Line, None]] = {}
        self.lengths: Counter[str] = Counter()  # by queue
        self.bytes = 0

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for line in self.all.values() for ticket in line.tickets)

    def add(self, ticket: Ticket, choices: Choices) -> Line:
        if (line := self.all.get(choices)) is None:
            line = self.all[choices] = Line(choices)
            for model in choices.models:
                self.by_model.setdefault(model, {})[line] = None
        tickets = line.tickets
        younger = []
        for other in reversed(tickets):  # a retry keeps its place
            if other.arrived <= ticket.arrived:
                break
            younger.append(other)
        tickets[ticket] = None
        for other in reversed(younger):
            tickets.move_to_end(other)
        ticket.line = line
        self._count(ticket, line, 1)
        return line

    def remove(self, ticket: Ticket) -> None:
        if (line := ticket.line) is None:
            return
        ticket.line = None
        del line.tickets[ticket]
        self._count(ticket, line, -1)
        if not line.tickets:
            del self.all[line.choices]
            for model in line.choices.models:
                del self.by_model[model][line]
                if not self.by_model[model]:
                    del self.by_model[model]

    def _count(self, ticket: Ticket, line: Line, step: int) -> None:
        queue = ticket.plan.queue
        self.lengths[queue] += step
        if not self.lengths[queue]:
            del self.lengths[queue]
        self.bytes += step * ticket.size
        line.choices.tiers[0].models[0].waiting += step
