"""Whose turn it is: by priority, with ageing, and within a priority by the work that each caller has had.

This is start-time fair queueing, with one virtual clock for each model and priority. The people of one
caller take turns in the same way, within that caller's share.
"""

import math
from dataclasses import dataclass, field
from typing import Protocol

# Waiting this long is worth one step of priority.
AGEING = 10.0
# A request for the loaded model may overtake a swap that is older by up to this many load times.
_GROUPING = 3.0
_MOST_FLOWS = 1024
# Among one caller's requests, each second that one needs counts as arriving this much later, up to a limit.
_DELAY_PER_SECOND = 3.0
_LONGEST_DELAY = 30.0
_LEAST_SECONDS = 0.001
# A resumed answer counts as this much older. It is finite, as ranks travel to other gateways as ages.
HEAD_START = 1e6


@dataclass(slots=True, eq=False)
class PriorityLevel:
    """The callers of one model that have one priority."""

    priority: int
    clock: float = 0.0  # the work that the last caller to be served had had
    served_at: float = -math.inf
    flows: dict[str, "Flow"] = field(default_factory=dict)

    def join(self, caller: str) -> "Flow":
        """The caller's flow, moved up to the clock: it gets no credit for the time when it was idle."""
        if (flow := self.flows.get(caller)) is None:
            if len(self.flows) >= _MOST_FLOWS:
                self.forget_idle(math.inf)
            flow = self.flows[caller] = Flow(self)
        if not flow.waiting:
            flow.work = max(flow.work, self.clock)
        return flow

    def forget_idle(self, since: float) -> None:
        """Drops the callers that have nothing waiting, and were last served before that time."""
        self.flows = {
            name: flow for name, flow in self.flows.items() if flow.waiting or flow.served_at > since
        }


@dataclass(slots=True, eq=False)
class People:
    """The turns of the people who wait under one caller, on a clock of estimated seconds."""

    clock: float = 1.0  # above 0, which stands for a request that has no turn yet
    # For each, how many of their requests wait, and the turn of their next.
    waiting: dict[str, tuple[int, float]] = field(default_factory=dict)

    def join(self, person: str, turn: float, seconds: float, *, was_last: bool) -> float:
        """The turn of a request that begins to wait. One that has had a `turn` keeps it."""
        # Whoever was served last starts behind the clock, or their backlog would tie with a newcomer.
        count, following = self.waiting.get(person, (0, self.clock + _LEAST_SECONDS if was_last else 0.0))
        turn = min(turn or math.inf, max(following, self.clock))
        self.waiting[person] = count + 1, max(following, turn + max(seconds, _LEAST_SECONDS))
        return turn

    def leave(self, person: str) -> None:
        count, following = self.waiting.pop(person)
        if count > 1:
            self.waiting[person] = count - 1, following

    def served(self, turn: float, seconds: float) -> None:
        """Moves the clock on by less than one person's share, so that a newcomer goes before a backlog."""
        self.clock = max(self.clock, turn) + max(seconds, _LEAST_SECONDS) / (len(self.waiting) + 1)


@dataclass(slots=True, eq=False)
class Flow:
    """One caller's requests for one model."""

    level: PriorityLevel
    work: float = 0.0  # seconds of a slot, for requests that have ended
    running: float = 0.0  # estimated seconds of open requests, kept apart so that no guess moves the clock
    served_at: float = -math.inf
    waiting: int = 0
    people: People = field(default_factory=People)


@dataclass(slots=True)
class Charge:
    """A request's cost to its caller: an estimate, until it has ended."""

    flow: Flow
    seconds: float
    _before: tuple[float, float]

    @classmethod
    def make(cls, flow: Flow, seconds: float, now: float) -> "Charge":
        level = flow.level
        charge = cls(flow, seconds, (flow.served_at, level.served_at))
        level.clock = max(level.clock, flow.work)
        flow.running += seconds
        flow.served_at = level.served_at = now
        return charge

    def settle(self, seconds: float) -> None:
        self.flow.work += seconds
        self.flow.running -= self.seconds

    def undo(self) -> None:
        self.settle(0.0)
        self.flow.served_at, self.flow.level.served_at = self._before


class Waiter(Protocol):
    """The part of a `Ticket` that decides its turn."""

    caller: str
    priority: int
    arrived: float
    resumes: bool
    flow: Flow | None


def due_at(arrived: float, seconds: float) -> float:
    """A request's place among its caller's: short ones first, but none passes one that is much older."""
    return arrived + min(_DELAY_PER_SECOND * seconds, _LONGEST_DELAY)


def rank(ticket: Waiter) -> float:
    """A request's place across models, lowest first. A busy caller's wait counts from when it was served."""
    if ticket.resumes:
        return ticket.arrived - HEAD_START
    served_at = ticket.flow.served_at if ticket.flow else -math.inf
    return max(ticket.arrived, served_at) + AGEING * ticket.priority


def may_overtake(ticket: Waiter, swap: Waiter, load_seconds: float) -> bool:
    """Whether a request for a loaded model goes before one that waits to take that model's place."""
    window = _GROUPING * load_seconds
    if ticket.caller == swap.caller:
        return ticket.arrived <= swap.arrived + window
    if swap.flow is not None and swap.arrived < swap.flow.served_at:
        window *= 3  # between two backlogs, swapping more often would only waste the server
    return rank(ticket) <= rank(swap) + window
