"""What the scheduler believes about servers: what is loaded, what runs, and what each slot has cached."""

import math
from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from corral_gateway.scheduling.breaker import Breaker
from corral_gateway.scheduling.contexts import FIRST_STEP, ContextFacts
from corral_gateway.scheduling.demand import Demand
from corral_gateway.scheduling.fairness import PriorityLevel, Waiter
from corral_gateway.scheduling.prefix import NO_PREFIX, Prefix
from corral_gateway.scheduling.speed import OUTPUT, PROMPT, SpeedEstimate, SpeedProfile

# The options, but for `num_ctx`, that Ollama fixes when it loads a model. Any change means a reload.
LoadOptions = tuple[tuple[str, float], ...]

USUAL_PAUSE = 20.0  # seconds between the turns of a chat
_number = attrgetter("number")


@dataclass(frozen=True, slots=True)
class HostConfig:
    """What the config and the probes say of a server."""

    up: bool = True
    drain: bool = False
    max_loaded: int | None = None
    loads: bool = True  # false for a server that holds all its models at all times
    accepts_control: bool = True  # it takes calls that no client sent
    max_context: int | None = None
    endpoint: str = ""
    kind: object = None  # differs between servers that are configured as different hardware


@dataclass(slots=True, eq=False)
class Host:
    """One server, as the scheduler sees it."""

    name: str
    config: HostConfig
    runners: dict["Model", "Runner"] = field(default_factory=dict)  # loaded or loading
    server_models: dict["Model", "ServerModel"] = field(default_factory=dict)
    breaker: Breaker = field(default_factory=Breaker)
    speed_profile: SpeedProfile = field(default_factory=lambda: SpeedProfile((1.0, 1.0, 1.0)))
    loading: "Runner | None" = None
    changed_at: float = -math.inf  # when a load last began or ended; an older probe is out of date
    used_at: float = 0.0
    fits: int | None = None  # how many models it was last seen to hold when it evicted one
    fits_until: float = 0.0
    most_held: int = 0
    seen_at: float = -math.inf  # when the last probe that counts was asked
    default_context: int | None = None
    running: int = 0

    @property
    def needs_probe(self) -> bool:
        return self.loading is not None and self.room is None

    @property
    def room(self) -> int | None:
        """How many more models fit, if that is known."""
        limit = self.config.max_loaded or self.fits
        return None if limit is None else limit - len(self.runners)


@dataclass(slots=True, eq=False)
class Model:
    """One weights file. Every name that is built on it shares its runners."""

    weights: str
    speed_profile: SpeedProfile = field(default_factory=SpeedProfile)
    demand: Demand = field(default_factory=Demand)
    # Its runners, with and without a free slot.
    open: OrderedDict["Runner", None] = field(default_factory=OrderedDict)
    full: OrderedDict["Runner", None] = field(default_factory=OrderedDict)
    slots: int = 0
    capacity: float = 0.0  # requests a second
    waiting: int = 0
    served: int = 0
    levels: dict[int, PriorityLevel] = field(default_factory=dict)  # by priority
    # The last checksum of recent prompts: where each ran, and when it ended.
    recent: OrderedDict[int, tuple[Host, float]] = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class ServerModel:
    """One model on one server, loaded or not."""

    host: Host
    model: Model
    speed: SpeedEstimate
    parallel: int = 1
    contexts: ContextFacts = field(default_factory=ContextFacts)
    breaker: Breaker = field(default_factory=Breaker)
    warm: bool = False  # its endpoint declares it warm
    # The options of clients that did not fit into memory here, and until when they go elsewhere.
    too_large: dict[LoadOptions, float] = field(default_factory=dict)

    @property
    def default_context(self) -> int | None:
        """What it runs with when nothing sets `num_ctx`. None until that has been seen on its server."""
        size = self.contexts.default or self.host.default_context
        return size and self.contexts.capped(size)

    def capacity(self) -> float:
        """The usual requests a second that one runner of it can serve."""
        usual, speed = self.model.demand, self.speed
        return self.parallel / (
            usual.prompt * speed.seconds(PROMPT) + usual.output * speed.seconds(OUTPUT) + 1e-3
        )


@dataclass(slots=True, eq=False)
class Slot:
    """One of a runner's parallel slots, and the prompt that it has cached."""

    number: int
    prefix: Prefix = NO_PREFIX
    tokens: float = 0.0  # cached: the last prompt and its answer
    pause: float = USUAL_PAUSE  # seconds that this conversation waited before its last turn
    began: float = 0.0
    ends: float = 0.0  # when its request ended, or is expected to

    def remaining(self, now: float) -> float:
        """The seconds until it is likely to be free. The longer an answer overruns, the longer it goes on."""
        return max(self.ends - now, 0.0) * 0.8 + 0.1 * (now - self.began) + 0.4 * max(now - self.ends, 0.0)

    def cached(self, prefix: Prefix, tokens: float) -> float:
        """How many of a prompt's tokens this slot holds."""
        shared = prefix.shared(self.prefix)
        if not shared:
            return 0.0
        return min(self.tokens, tokens) if shared == self.prefix.size else tokens * shared / prefix.size


class Claimant(Waiter, Protocol):
    """A `Ticket` that waits for a runner to go idle, to load another model in its place."""

    claim: "Runner | None"


@dataclass(slots=True, eq=False)
class Runner:
    """A model that is loaded, or loading, on one server."""

    server_model: ServerModel
    load_options: LoadOptions | None  # None if someone else loaded it
    context: int | None  # as a probe saw it
    ready_at: float  # when its load ended, or is expected to
    idle_at: float  # when it last had no work
    loading_since: float | None = None
    expires: float = math.inf
    unused: bool = False  # we loaded it, and no client has asked for it yet
    idle: list[Slot] = field(default_factory=list)
    # How many idle slots hold a prompt with each first block, so that a new prompt searches none of them.
    idle_heads: dict[int | None, int] = field(default_factory=dict)
    busy: dict[Slot, None] = field(default_factory=dict)
    claim: Claimant | None = None
    parallel: int = 0
    capacity: float = 0.0
    num_ctx: int | None = None  # what its requests ask for; None for the server's default
    # Set if its context was grown and pushed other models out: when a request last needed that size.
    needed_at: float | None = None
    is_unneeded: bool = False  # for so long that the size should go back

    @property
    def size(self) -> int | None:
        """The context that its requests get. None for a default that has not been seen yet."""
        if self.num_ctx:
            return self.server_model.contexts.capped(self.num_ctx)
        return self.context or self.server_model.default_context

    @property
    def is_grown(self) -> bool:
        return (self.size or 0) > (self.server_model.default_context or FIRST_STEP)

    def note_needed(self, now: float) -> None:
        self.needed_at, self.is_unneeded = now, False

    def attach(self) -> None:
        """Adds the runner to its host and its model."""
        server_model = self.server_model
        server_model.host.runners[server_model.model] = self
        self.measure()

    def detach(self) -> None:
        """Removes the runner from its host and its model, and ends any claim on it."""
        host, model = self.server_model.host, self.server_model.model
        del host.runners[model]
        model.open.pop(self, None)
        model.full.pop(self, None)
        model.slots -= self.parallel
        model.capacity -= self.capacity
        if host.loading is self:
            host.loading = None
        if self.claim is not None:
            drop_claim(self.claim)

    def measure(self) -> None:
        """Brings its part in the model's totals up to date."""
        server_model, model = self.server_model, self.server_model.model
        capacity = server_model.capacity()
        model.slots += server_model.parallel - self.parallel
        model.capacity += capacity - self.capacity
        self.parallel, self.capacity = server_model.parallel, capacity
        self._update_index()

    def slot_for(self, prefix: Prefix, tokens: float) -> tuple[Slot | None, float]:
        """The free slot that the server would use, None for an empty one, and its cached tokens.

        Ollama takes the longest match, and else its first slot. Other servers take the one used longest ago.
        """
        best, most = None, 0.0
        for slot in self.idle if prefix.chain and prefix.head in self.idle_heads else ():
            if slot.prefix.head == prefix.head and (cached := slot.cached(prefix, tokens)) > most:
                best, most = slot, cached
                if cached >= tokens:
                    break
        has_empty = len(self.idle) + len(self.busy) < self.parallel
        if best is None and self.idle and (self.server_model.host.config.loads or not has_empty):
            best = self.idle[0]
        return best, most

    def acquire(self, slot: Slot | None) -> Slot:
        """Marks a free slot as busy. For None, it makes an empty one."""
        if slot is None:
            slot = Slot(len(self.idle) + len(self.busy))
        else:
            self.idle.remove(slot)
            if (others := self.idle_heads.pop(slot.prefix.head) - 1) > 0:
                self.idle_heads[slot.prefix.head] = others
        self.busy[slot] = None
        if len(self.busy) == self.parallel:
            self._update_index()
        return slot

    def release(self, slot: Slot, now: float) -> None:
        del self.busy[slot]
        slot.ends = now
        if len(self.idle) + len(self.busy) < self.parallel:
            self.idle_heads[slot.prefix.head] = self.idle_heads.get(slot.prefix.head, 0) + 1
            if self.server_model.host.config.loads:
                insort(self.idle, slot, key=_number)
            else:
                self.idle.append(slot)
        if not self.busy:
            self.idle_at = now
        if len(self.busy) == self.parallel - 1:
            self._update_index()

    def forget_caches(self) -> None:
        """Empties the idle slots, after a reload."""
        self.idle.clear()
        self.idle_heads.clear()

    def _update_index(self) -> None:
        """Lists the runner among its model's open runners or its full ones."""
        model = self.server_model.model
        into, out_of = (
            (model.open, model.full) if len(self.busy) < self.parallel else (model.full, model.open)
        )
        out_of.pop(self, None)
        into[self] = None


def set_claim(claimant: Claimant, runner: Runner) -> None:
    """Reserves the runner's place for the claimant, in place of any earlier one."""
    if runner.claim is not None:
        drop_claim(runner.claim)
    runner.claim, claimant.claim = claimant, runner


def drop_claim(claimant: Claimant) -> None:
    if claimant.claim is not None:
        claimant.claim.claim = None
        claimant.claim = None
