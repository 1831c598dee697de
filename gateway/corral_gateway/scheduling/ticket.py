"""A request as the scheduler sees it, the places where it may run, and the ways it can end."""

import enum
from dataclasses import dataclass, field

from corral_gateway.scheduling.fairness import Charge, Flow
from corral_gateway.scheduling.fleet import USUAL_PAUSE, Host, LoadOptions, Model, Runner, ServerModel, Slot
from corral_gateway.scheduling.prefix import NO_PREFIX, Prefix

_TOO_LARGE_SECONDS = 300.0
_MOST_TOO_LARGE = 16  # sets of options, for one model on one server


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A model on a server that could run a request, with the options that it would be loaded with."""

    server_model: ServerModel
    load_options: LoadOptions = ()
    num_ctx: int | None = None  # if the model, the route or the client sets it
    priority: int = 0  # the endpoint's priority

    @property
    def context(self) -> int | None:
        """The context length that it would run with. None until the server's default has been seen."""
        server_model = self.server_model
        length = self.num_ctx or server_model.context or server_model.host.default_context
        return length and min(length, server_model.trained_context or length)

    def did_not_fit(self, now: float) -> float:
        """Notes that these options need more memory than the server has. Returns when that is forgotten."""
        recent = [item for item in self.server_model.too_large.items() if item[1] > now][-_MOST_TOO_LARGE:]
        self.server_model.too_large = dict(recent) | {self.load_options: now + _TOO_LARGE_SECONDS}
        return now + _TOO_LARGE_SECONDS

    def may_fit(self, now: float) -> bool:
        """False for a while after the model did not fit into this server's memory with these options."""
        return self.server_model.too_large.get(self.load_options, now) <= now

    def runs_on(self, runner: Runner) -> bool:
        """Whether the runner can take the request without a reload."""
        if runner.load_options is not None:
            return runner.load_options == self.load_options or not self.server_model.host.config.loads
        return (
            runner.context is None
            or not self.server_model.host.config.loads
            or self.context in (None, runner.context)
        )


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
    contexts: list[int]  # their context lengths, sorted
    by_min_context: dict[int, Choices] = field(default_factory=dict)


RetryHistory = tuple[
    tuple[ServerModel, ...], tuple[ServerModel, ...]
]  # a ticket's `tried` and `counted_tries`


@dataclass(slots=True, eq=False)
class Plan:
    """Where the requests for one name may run."""

    queue_name: str  # the plans of one route share its limit
    backends: tuple[tuple[Candidate, ...], ...]  # in the order to try them
    max_waiting: int = 512
    overflow_after: float = 10.0
    # The cache of `choices_for`, and the scheduler's epoch for which it holds.
    usable: dict[RetryHistory | None, UsableCandidates] = field(default_factory=dict)
    epoch: int = -1


class Ending(enum.Enum):
    """How an attempt ended, which decides the breakers' state and where a retry may go."""

    DONE = enum.auto()
    NEUTRAL = enum.auto()  # the client left or was wrong, which says nothing about the server
    UNFIT = enum.auto()  # the server is sound, but not for this request
    TOO_LARGE = enum.auto()  # the load options that its client chose need more memory than the server has
    UNREACHABLE = enum.auto()
    CUT = enum.auto()
    FAILED = enum.auto()  # this model on this server
    CRASHED = enum.auto()  # its runner died, perhaps of this very request
    HUNG = enum.auto()


NO_SERVER_FAULT = (Ending.NEUTRAL, Ending.UNFIT, Ending.TOO_LARGE)


class Denial(enum.Enum):
    """Why a request got no slot."""

    QUEUE_FULL = enum.auto()
    UNAVAILABLE = enum.auto()
    REVOKED = enum.auto()


@dataclass(slots=True, eq=False)
class Lease:
    """A slot, held until the ticket ends."""

    candidate: Candidate
    runner: Runner
    slot: Slot
    began: float
    reason: str
    cold: bool
    uncached: float  # prompt tokens that the slot did not hold
    before: tuple[Prefix, float, float]  # what the slot held
    evicts: ServerModel | None = None
    unload: ServerModel | None = None  # `evicts`, if we must unload it lest the server evict another
    charge: Charge | None = None
    loads: bool = False  # it began the load, which has not been counted yet
    trial: bool = False  # it is the one request that a half-open breaker lets through
    first_byte: float | None = None


@dataclass(slots=True, eq=False)
class Ticket:
    """One request, from its arrival until it ends."""

    plan: Plan
    prefix: Prefix
    tokens: float  # in the prompt, estimated
    max_output: float  # tokens
    caller: str = ""
    priority: int = 0
    affinity: int | None = None  # set while replicas must agree on a server without talking
    background: bool = False  # a load that the scheduler placed by itself
    # The scheduler sets the rest.
    arrived: float = 0.0
    output: float = 0.0
    pause: float = USUAL_PAUSE
    last_host: Host | None = None  # of the conversation's previous turn
    affinity_host: Host | None = None  # where `affinity` points
    flow: Flow | None = None
    tried: tuple[ServerModel, ...] = ()
    counted_tries: tuple[ServerModel, ...] = ()  # those of `tried` that use up its retries
    crashes: int = 0
    claim: Runner | None = None  # the busy runner that it waits to replace
    lease: Lease | None = None
    denial: Denial | None = None


def peer_ticket(prefix: Prefix = NO_PREFIX, tokens: float = 0, output: float = 0) -> Ticket:
    """A ticket that represents another gateway's request, so that its slot counts as busy."""
    return Ticket(Plan("", ()), prefix, tokens, output, caller="(peer)")
