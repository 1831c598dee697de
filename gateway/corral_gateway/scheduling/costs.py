"""What it would cost, in seconds, to run one request in one place."""

import math
from dataclasses import dataclass
from itertools import islice

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.demand import queue_length
from corral_gateway.scheduling.fairness import may_overtake, rank
from corral_gateway.scheduling.fleet import Model, Runner, ServerModel, Slot
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Ticket

# Output time counts for this much: people wait for the first token, and read along with the rest.
OUTPUT_WEIGHT = 0.25
# How far ahead the effects of a load or an eviction are counted.
HORIZON = 45.0
# A second waited adds this to the cost of waiting on, so no request holds out for ever.
_WAIT_PENALTY = 0.25
_PROBE_WAIT = 0.5
_SPILL_SLOWDOWN = 4.0  # of a model that is partly off the GPU

# When each busy slot will be free, counting the requests ahead in the queue that wait for it.
Reservations = dict[Slot, float]


@dataclass(slots=True)
class ScoredCandidate:
    """One way to run a request on a candidate, and its cost in seconds. The lowest cost wins."""

    candidate: Candidate
    cost: float
    wait: float  # seconds until it has a slot; 0 if it can start now
    runner: Runner | None  # None for a load
    slot: Slot | None
    cached: float  # prompt tokens that the slot holds
    victim: Runner | None = None  # what a load would evict
    eviction_cost: float = 0.0  # what a load would cost the requests for other models


def work(ticket: Ticket, server_model: ServerModel, cached: float, output_weight: float = 1.0) -> float:
    """The seconds that the request would take there, once it has a slot."""
    speed = server_model.speed
    return (ticket.tokens - cached) * speed.seconds(PROMPT) + output_weight * ticket.output * speed.seconds(
        OUTPUT
    )


def score_loaded(
    ticket: Ticket, candidate: Candidate, runner: Runner, now: float, reserved: Reservations, backlog: float
) -> ScoredCandidate | None:
    """Scores the best slot of a loaded model. None if a waiting swap goes first."""
    server_model = candidate.server_model
    extra = 0.0 if runner.loading_since is None else _load_left(runner, now)
    if ticket.affinity_host is not None and ticket.affinity_host is not server_model.host:
        extra += _affinity_penalty(ticket, server_model)
    if runner.claim is not None and runner.claim is not ticket:
        if not may_overtake(ticket, runner.claim, server_model.speed.seconds(LOAD)):
            return None
        extra += work(ticket, server_model, 0)  # the time by which it would hold up the swap
    if len(runner.busy) < runner.parallel and not _blocks_a_load(runner, now):
        slot, cached = runner.slot_for(ticket.prefix, ticket.tokens)
        cost = extra + work(ticket, server_model, cached, OUTPUT_WEIGHT)
        if ticket.tokens_after is not None:  # a part of a batch takes all that its server can do
            cost += len(runner.busy) * work(ticket, server_model, cached)
        if slot is not None:
            cost += _cache_value(server_model, slot, cached, now)
        return ScoredCandidate(candidate, cost, 0.0, runner, slot, cached)
    best, held_up = None, 0.0
    if ticket.tokens_after:  # while a part waits, so does the rest of its batch, which may repay a load
        held_up = ticket.tokens_after * server_model.speed.seconds(PROMPT) / server_model.model.slots
    for slot in islice(runner.busy, 8):
        wait = (reserved.get(slot) or slot.remaining(now)) + backlog + 1e-6
        cached = 0.0 if slot in reserved else slot.cached(ticket.prefix, ticket.tokens)
        cost = max(wait, extra) + held_up + _WAIT_PENALTY * (now - ticket.arrived)
        cost += work(ticket, server_model, cached, OUTPUT_WEIGHT) + _cache_value(
            server_model, slot, cached, now
        )
        if best is None or cost < best.cost:
            best = ScoredCandidate(candidate, cost, wait, runner, slot, cached)
    return best


def score_load(ticket: Ticket, candidate: Candidate, now: float, *, may_wait: bool) -> ScoredCandidate | None:
    """Scores loading the model, in free memory or in place of the one that would be missed least."""
    server_model, host = candidate.server_model, candidate.server_model.host
    cost = work(ticket, server_model, 0, OUTPUT_WEIGHT)
    if not host.config.loads:
        return ScoredCandidate(candidate, cost, 0.0, None, None, 0.0)
    if server_model.contexts.spills_at and server_model.contexts.spills(
        candidate.context_for(ticket.context)
    ):
        cost *= _SPILL_SLOWDOWN
    cost += server_model.speed.seconds(LOAD) + (_load_left(host.loading, now) if host.loading else 0.0)
    if ticket.affinity_host is not None and ticket.affinity_host is not host:
        cost += _affinity_penalty(ticket, server_model)
    other_options, room = host.runners.get(server_model.model), host.room
    if other_options is None and (room is None or room > 0):
        eviction_cost = wait = 0.0
        if room is None and len(host.runners) >= max(host.most_held, 1):  # it may not fit
            eviction_cost = min(
                _eviction_cost(runner, now) + _drain_seconds(runner, now) for runner in host.runners.values()
            )
            # One such load at a time, or no probe would ever see what each evicts.
            if host.loading or (host.seen_at < host.changed_at and now < host.changed_at + _PROBE_WAIT):
                wait = 1e-6
        return ScoredCandidate(
            candidate, cost + eviction_cost, wait, None, None, 0.0, eviction_cost=eviction_cost
        )
    best = None
    for victim in [other_options] if other_options else host.runners.values():
        claim = victim.claim
        if claim is not None and claim is not ticket and rank(claim) <= rank(ticket):
            continue
        if victim.busy and not (may_wait or claim is ticket):
            continue
        # A runner that only grows goes on serving its requests.
        only_grows = (
            victim is other_options and not candidate.fixed and victim.load_options == candidate.load_options
        )
        wait = _drain_seconds(victim, now)
        eviction_cost = _caches_value(victim, now) if only_grows else _eviction_cost(victim, now)
        total = cost + eviction_cost + (wait and wait + _WAIT_PENALTY * (now - ticket.arrived))
        if best is None or total < best.cost:
            best = ScoredCandidate(candidate, total, wait, None, None, 0.0, victim, eviction_cost)
    return best


def gain(server_model: ServerModel, victim: Runner | None, now: float) -> float:
    """The seconds of waiting that one more runner would save."""
    model = server_model.model
    rate = _rate(model, now)
    after = queue_length(rate, model.capacity + server_model.capacity(), model.slots + server_model.parallel)
    saved = HORIZON * (queue_length(rate, model.capacity, model.slots) - after)
    if victim is not None and victim.server_model.model.slots == victim.parallel:
        # In place of a model's only runner, it lasts just until that model is asked for.
        return saved * math.exp(-_rate(victim.server_model.model, now) * HORIZON)
    return saved


def _eviction_cost(runner: Runner, now: float) -> float:
    """The seconds that other requests would lose if this runner were evicted."""
    server_model, model = runner.server_model, runner.server_model.model
    caches = _caches_value(runner, now)
    if server_model.warm:  # it would be loaded again
        caches += 2 * server_model.speed.seconds(LOAD)
    rate = _rate(model, now)
    if model.slots > runner.parallel:
        left = queue_length(rate, max(model.capacity - runner.capacity, 1e-6), model.slots - runner.parallel)
        return caches + HORIZON * (left - queue_length(rate, model.capacity, model.slots))
    # Its next request would load it again, hold up those behind, and evict something in turn.
    load = server_model.speed.seconds(LOAD)
    wanted = 1 - math.exp(-rate * HORIZON)
    return caches + wanted * (load * (2 + rate * load) + HORIZON * wanted * min(rate / runner.capacity, 1.0))


def _rate(model: Model, now: float) -> float:
    return model.demand.rate(now) + model.waiting / HORIZON


def _caches_value(runner: Runner, now: float) -> float:
    return sum(_cache_value(runner.server_model, slot, 0.0, now) for slot in (*runner.idle, *runner.busy))


def _cache_value(server_model: ServerModel, slot: Slot, kept: float, now: float) -> float:
    """The worth of a slot's cache: the time to read it again, times the chance that it is needed."""
    if slot.tokens <= kept:
        return 0.0
    chance = server_model.model.demand.returns * math.exp(min(0.0, slot.ends - now) / (3 * slot.pause))
    return chance * (slot.tokens - kept) * server_model.speed.seconds(PROMPT)


def _affinity_penalty(ticket: Ticket, server_model: ServerModel) -> float:
    """The cost of leaving the affinity host, where other gateways have left this conversation's cache."""
    return 0.1 + ticket.tokens * server_model.speed.seconds(PROMPT)


def _drain_seconds(runner: Runner, now: float) -> float:
    return max((slot.remaining(now) + 1e-6 for slot in runner.busy), default=0.0)


def _load_left(runner: Runner, now: float) -> float:
    return max(runner.ready_at - now, (now - runner.ready_at) / 2)


def _blocks_a_load(runner: Runner, now: float) -> bool:
    """Whether this busy runner holds up a load. Ollama delays one that may not fit until a model is idle."""
    host = runner.server_model.host
    loading = host.loading
    if loading is None or loading is runner or loading.loading_since is None or not runner.busy:
        return False
    room = host.room
    return (room is None or room < 0) and now > loading.ready_at and runner.idle_at < loading.loading_since
