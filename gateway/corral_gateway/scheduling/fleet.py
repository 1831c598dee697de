"""What the scheduler believes about servers: what is loaded, what runs, and what each slot has cached."""

import math
from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from corral_gateway.scheduling.breaker import Breaker
from corral_gateway.scheduling.contexts import FIRST_STEP, ContextFacts
from corral_gateway.scheduling.demand import Demand, Regret
from corral_gateway.scheduling.fairness import PriorityLevel, Waiter
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.prompt_cache import CacheSize, DisplacedPrompts, Prompt, Slot
from corral_gateway.scheduling.slot_count import SlotCount
from corral_gateway.scheduling.speed import OUTPUT, PROMPT, Slowdown, SpeedEstimate, SpeedProfile

# The options, but for `num_ctx`, that Ollama fixes when it loads a model. Any change means a reload.
LoadOptions = tuple[tuple[str, float], ...]

_LEAST_DISPLACED = 0.05  # seconds of reading; a smaller loss is not tracked
_LEAST_CAPACITY = 1e-6  # far above the rounding errors in a model's total, which must stay positive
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
    last_resort: bool = False  # it takes only requests that no other server can


@dataclass(slots=True, eq=False)
class Host:
    """One server, as the scheduler sees it."""

    name: str
    config: HostConfig
    runners: dict["Model", "Runner"] = field(default_factory=dict)  # loaded or loading
    server_models: dict["Model", "ServerModel"] = field(default_factory=dict)
    breaker: Breaker = field(default_factory=Breaker)
    speed_profile: SpeedProfile = field(default_factory=lambda: SpeedProfile((1.0, 1.0, 1.0)))
    slowdown: Slowdown = field(default_factory=Slowdown)
    loading: "Runner | None" = None
    changed_at: float = -math.inf  # when a load last began or ended; an older probe is out of date
    used_at: float = 0.0
    fits: int | None = None  # how many models it was last seen to hold when it evicted one
    fits_until: float = 0.0
    most_held: int = 0
    after_load: int = 0  # how many models it holds if its last load evicted none that we did not pick
    seen_at: float = -math.inf  # when the last probe that counts was asked
    default_context: int | None = None
    running: int = 0
    _busy_seconds: float = 0.0
    _counted_at: float = 0.0

    @property
    def room(self) -> int | None:
        """How many more models fit, if that is known."""
        limit = self.config.max_loaded or self.fits
        return None if limit is None else limit - len(self.runners)

    @property
    def may_be_full(self) -> bool:
        """Whether nothing has shown yet if one more model fits."""
        return self.room is None and len(self.runners) >= max(self.most_held, 1)

    @property
    def needs_probe(self) -> bool:
        """Whether requests wait to learn if a load has evicted their model."""
        return self.loading is not None and any(
            runner.at_risk and not runner.busy and model.waiting for model, runner in self.runners.items()
        )

    def busy_seconds(self, now: float) -> float:
        """The time that its requests have run, summed."""
        return self._busy_seconds + self.running * (now - self._counted_at)

    def count_running(self, step: int, now: float) -> float:
        """Notes that a request begins or ends, and returns `busy_seconds`."""
        self._busy_seconds, self._counted_at = self.busy_seconds(now), now
        self.running += step
        return self._busy_seconds


@dataclass(slots=True, eq=False)
class Model:
    """One weights file. Every name that is built on it shares its runners."""

    weights: str
    speed_profile: SpeedProfile = field(default_factory=SpeedProfile)
    demand: Demand = field(default_factory=Demand)
    regret: Regret = field(default_factory=Regret)
    # Its runners, with and without a free slot.
    open: OrderedDict["Runner", None] = field(default_factory=OrderedDict)
    full: OrderedDict["Runner", None] = field(default_factory=OrderedDict)
    slots: int = 0
    capacity: float = 0.0  # requests a second
    waiting: int = 0
    served: int = 0
    last_person: tuple[str, str] | None = None  # the caller and the person who were served last
    last_streamed: Prompt | None = None  # of the answer that ended last
    draining_until: float = 0.0  # while one of its runners, or one that it is to replace, is left to go idle
    levels: dict[int, PriorityLevel] = field(default_factory=dict)  # by priority
    # Recent prompts by their last checksums: where each ran, when it ended, and its kind and tokens.
    recent: OrderedDict[int, tuple[Host, float, int, float]] = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class ServerModel:
    """One model on one server, loaded or not."""

    host: Host
    model: Model
    speed: SpeedEstimate
    slots: SlotCount = field(default_factory=SlotCount)
    cache: CacheSize = field(default_factory=CacheSize)
    contexts: ContextFacts = field(default_factory=ContextFacts)
    breaker: Breaker = field(default_factory=Breaker)
    learned_at: float = 0.0
    warm: bool = False  # its endpoint declares it warm
    # The options of clients that did not fit into memory here, and until when they go elsewhere.
    too_large: dict[LoadOptions, float] = field(default_factory=dict)

    @property
    def parallel(self) -> int:
        return self.slots.count

    @property
    def shared_limit(self) -> int:
        """The requests that all gateways together may have there. Beyond the slots, it leaves none spare."""
        runner = self.host.runners.get(self.model)
        return min(self.slots.limit, max(self.parallel, len(runner.busy) if runner else 0))

    @property
    def default_context(self) -> int | None:
        """What it runs with when nothing sets `num_ctx`. None until that has been seen on its server."""
        size = self.contexts.default or self.host.default_context
        return size and self.contexts.capped(size)

    def capacity(self) -> float:
        """The usual requests a second that one runner of it can serve."""
        usual, speed, parallel = self.model.demand, self.speed, self.parallel
        alone = usual.prompt * speed.seconds(PROMPT) + usual.output * speed.seconds(OUTPUT) + 1e-3
        return max(parallel / (alone * (1 + speed.slowdown * (parallel - 1))), _LEAST_CAPACITY)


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
    held_up: float = 0.0  # seconds for which its load may have waited for a model to go idle
    expires: float = math.inf
    drains_until: float = 0.0  # requests avoid it until then, as another model needs its place more
    unloads: bool = False  # a client has asked that it go as soon as it is idle
    exposed: bool = False  # a load has begun beside it, and no probe has shown yet that it outlasted that
    at_risk: bool = False  # and there may be no room for both
    unused: bool = False  # we loaded it, and no client has asked for it yet
    idle: list[Slot] = field(default_factory=list)
    # How many idle slots hold a prompt with each first block, so that a new prompt searches none of them.
    idle_heads: dict[int | None, int] = field(default_factory=dict)
    busy: dict[Slot, None] = field(default_factory=dict)
    displaced: DisplacedPrompts = field(default_factory=DisplacedPrompts)
    claim: Claimant | None = None
    parallel: int = 0
    capacity: float = 0.0
    worth: tuple[object, float] = (None, 0.0)  # the cache of `eviction_cost`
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

    @property
    def prompts_kept(self) -> int:
        """How many prompts it is known to keep: one in each slot, and those displaced into its cache."""
        return self.parallel + len(self.displaced.kept(self.server_model.cache))

    def may_try(self, now: float) -> bool:
        """Whether it may get a request beyond its known slots."""
        slots = self.server_model.slots
        return slots.may_try(now) and len(self.busy) <= self.parallel + len(slots.trials)

    @property
    def is_full(self) -> bool:
        return len(self.busy) >= self.parallel + self.server_model.slots.ahead

    @property
    def has_other_users(self) -> bool:
        """Whether more than one request runs on it, or any waits for its model."""
        return len(self.busy) > 1 or self.server_model.model.waiting > 0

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
            if (
                slot.prompt.prefix.head == prefix.head
                and (cached := slot.prompt.cached(prefix, tokens)) > most
            ):
                best, most = slot, cached
                if cached >= tokens:
                    break
        has_empty = len(self.idle) + len(self.busy) < self.parallel
        if best is None and self.idle and (self.server_model.host.config.loads or not has_empty):
            best = self.idle[0]
        return best, most

    def with_displaced(self, held: float, prefix: Prefix, tokens: float) -> float:
        """The tokens that are likely to be cached, if a slot holds `held` and displaced prompts count too."""
        if (prompt := self.displaced.longest_match(prefix)) is None:
            return held
        more = max(prompt.cached(prefix, tokens) - held, 0.0)
        return held + more * self.server_model.cache.chance(self.displaced.depth(prompt))

    def displace(self, prompt: Prompt, held: float) -> None:
        """Notes that a slot's prompt gives way to one that shares `held` tokens with it."""
        lost = prompt.tokens - held
        is_much = prompt.prefix.chain and 16 * lost >= prompt.tokens
        if is_much and lost * self.server_model.speed.seconds(PROMPT) >= _LEAST_DISPLACED:
            self.displaced.add(prompt, self.server_model.cache)

    def restore(self, slot: Slot, prompt: Prompt) -> None:
        """Gives a slot its prompt back, as the request that was to displace it has read nothing."""
        slot.prompt = prompt
        if prompt in self.displaced.prompts:
            self.displaced.remove(prompt)

    def acquire(self, slot: Slot | None) -> Slot:
        """Marks a free slot as busy. For None, it makes an empty one."""
        if slot is None:
            slot = Slot(len(self.idle) + len(self.busy), Prompt())
        else:
            self.idle.remove(slot)
            head = slot.prompt.prefix.head
            if (others := self.idle_heads.pop(head) - 1) > 0:
                self.idle_heads[head] = others
        self.busy[slot] = None
        if len(self.busy) == self.parallel:
            self._update_index()
        return slot

    def release(self, slot: Slot, now: float) -> None:
        del self.busy[slot]
        slot.prompt.ends, slot.first_byte = now, math.inf
        if len(self.idle) + len(self.busy) < self.parallel:
            head = slot.prompt.prefix.head
            self.idle_heads[head] = self.idle_heads.get(head, 0) + 1
            if self.server_model.host.config.loads:
                insort(self.idle, slot, key=_number)
            else:
                self.idle.append(slot)
        elif slot.prompt not in self.displaced.prompts:  # a request that waited there takes its slot
            self.displace(slot.prompt, 0.0)
        if not self.busy:
            self.idle_at = now
        if len(self.busy) == self.parallel - 1:
            self._update_index()

    def forget_caches(self) -> None:
        """Empties the idle slots, after a reload."""
        self.idle.clear()
        self.idle_heads.clear()
        self.displaced = DisplacedPrompts()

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
