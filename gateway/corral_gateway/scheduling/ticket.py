"""A request as the scheduler sees it, the places where it may run, and the ways it can end."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fairness import Charge, Flow
from corral_gateway.scheduling.fleet import Host, Model, Runner, ServerModel
from corral_gateway.scheduling.prefix import NO_PREFIX, Prefix
from corral_gateway.scheduling.prompt_cache import USUAL_PAUSE, Prompt, Slot
from corral_pool.snapshot import DEFAULT_QUEUE_LENGTH

PEER = "(peer)"  # the caller of another gateway's requests


@dataclass(slots=True, eq=False)
class Tier:
    """Candidates that are equally preferred: those of one backend and one endpoint priority."""

    candidates: list[Candidate]
    by_host: dict[Host, Candidate]
    models: tuple[Model, ...]
    preferred: bool  # the plan has nothing that comes before it
    cursor: int = 0  # where the next sample of its candidates begins


@dataclass(frozen=True, slots=True, eq=False)
class Choices:
    """The candidates that a request may use now, best tier first. Requests that share them share a queue."""

    tiers: tuple[Tier, ...]
    models: frozenset[Model]


@dataclass(frozen=True, slots=True, eq=False)
class UsableCandidates:
    """What is left of a plan after health checks, circuit breakers and a request's earlier tries."""

    backends: list[list[Candidate]]
    contexts: list[int]  # the most context that each can have, sorted
    by_min_context: dict[int, Choices] = field(default_factory=dict)


# A ticket's `tried` and `counted_tries`.
RetryHistory = tuple[tuple[ServerModel, ...], tuple[ServerModel, ...]]


@dataclass(slots=True, eq=False)
class Plan:
    """Where the requests for one name may run."""

    queue_name: str  # the plans of one route share its limit
    backends: tuple[tuple[Candidate, ...], ...]  # in the order to try them
    max_waiting: int = DEFAULT_QUEUE_LENGTH
    overflow_after: float = 10.0
    # The cache of `choices_for`, and the scheduler's epoch for which it holds.
    usable: dict[RetryHistory | None, UsableCandidates] = field(default_factory=dict)
    epoch: int = -1


class Ending(enum.Enum):
    """How an attempt ended, which decides the breakers' state and where a retry may go."""

    DONE = enum.auto()
    NEUTRAL = enum.auto()  # the client left or was wrong, which says nothing about the server
    UNFIT = enum.auto()  # the server is sound, but not for this request
    TOO_LARGE = enum.auto()  # a grown context, or its client's load options, need more memory than there is
    REJECTED = enum.auto()  # with an error reply, which counts only once `Scheduler.judge` confirms it
    UNREACHABLE = enum.auto()
    CUT = enum.auto()
    FAILED = enum.auto()  # this model on this server
    CRASHED = enum.auto()  # its runner died, perhaps of this very request, so this too must be confirmed
    HUNG = enum.auto()


NO_SERVER_FAULT = (Ending.NEUTRAL, Ending.UNFIT, Ending.TOO_LARGE)
UNCONFIRMED = (Ending.REJECTED, Ending.CRASHED)


class Denial(enum.Enum):
    """Why a request got no slot."""

    QUEUE_FULL = enum.auto()
    UNAVAILABLE = enum.auto()
    REVOKED = enum.auto()


class Recall(NamedTuple):
    """A displaced prompt that a request could use, which will show whether its server has kept it."""

    read_if_kept: float  # tokens
    read_if_lost: float
    depth: float
    is_newest: bool


class Lease(Struct, eq=False):
    """A slot, held until the ticket ends."""

    candidate: Candidate
    runner: Runner
    slot: Slot
    began: float
    reason: str
    cold: bool
    uncached: float  # prompt tokens that the server was not expected to hold
    before: Prompt  # what the slot held
    others: int  # requests that ran on the server when it began
    busy_seconds: float  # the server's, when it began
    evicts: ServerModel | None = None
    unload: ServerModel | None = None  # `evicts`, if we must unload it lest the server evict another
    num_ctx: int | None = None  # what the request must ask for; None for the server's default
    recall: Recall | None = None
    loads: bool = False  # it began the load, which has not been counted yet
    times_load: bool = False  # it began the load, with no other under way
    charge: Charge | None = None
    tests_breaker: bool = False  # it is the one request that a half-open breaker lets through
    extra: bool = False  # a trial, or sent ahead: it is beyond the known slots, and may wait in the server
    patience: float = math.inf  # seconds after which a trial with no first byte is better placed again
    unloads: bool = False  # it was sent with a `keep_alive` of 0
    first_byte: float | None = None

    @property
    def context(self) -> int | None:
        """The context that the request runs with, if that is known."""
        if self.num_ctx:
            return self.runner.server_model.contexts.capped(self.num_ctx)
        return (self.runner.load_options is not None and self.runner.context) or self.candidate.usual


class Ticket(Struct, eq=False):
    """One request, from its arrival until it ends."""

    plan: Plan
    prefix: Prefix
    tokens: float  # in the prompt, estimated
    max_output: float  # tokens
    caller: str = ""
    priority: int = 0
    affinity: int | None = None  # set while replicas must agree on a server without talking
    background: bool = False  # a load that the scheduler placed by itself
    context: int = 0  # the tokens of context that it wants, for its prompt and a part of its answer
    tokens_after: float | None = None  # for a part of a batch: those of the parts that are yet to come
    person: str | None = None  # for whom its caller asks, if that names people
    streams: bool = True
    resumes: bool = False  # its caller has a part of the answer, so it goes before all that have none
    may_park: bool = False  # with no server up it stays queued, until it is denied or one comes
    down_since: float | None = None  # since when it has been parked for a server that is down
    # The scheduler sets the rest.
    arrived: float = 0.0
    due: float = 0.0  # its place among its caller's requests
    seconds: float = 0.0  # of a slot, as first estimated
    turn: float = 0.0  # its place among those of its caller's people, which counts before `due`
    output: float = 0.0
    kind: int = 0
    seen_before: float = 0.0  # tokens of the turn that it continues
    pause: float = USUAL_PAUSE
    last_host: Host | None = None  # of the conversation's previous turn
    affinity_host: Host | None = None  # where `affinity` points
    flow: Flow | None = None
    tried: tuple[ServerModel, ...] = ()
    counted_tries: tuple[ServerModel, ...] = ()  # those of `tried` that use up its retries
    claim: Runner | None = None  # the busy runner that it waits to replace
    lease: Lease | None = None
    denial: Denial | None = None


def peer_ticket(prefix: Prefix = NO_PREFIX, tokens: float = 0, output: float = 0) -> Ticket:
    """A ticket that represents another gateway's request, so that its slot counts as busy."""
    return Ticket(Plan("", ()), prefix, tokens, output, caller=PEER)
