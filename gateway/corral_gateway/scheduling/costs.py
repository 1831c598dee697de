"""What it would cost, in seconds, to run one request in one place."""

import math
from dataclasses import dataclass
from itertools import islice

from corral_gateway.scheduling.demand import queue_length
from corral_gateway.scheduling.fairness import may_overtake, rank
from corral_gateway.scheduling.fleet import Model, Runner, ServerModel, Slot
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Candidate, Ticket

# People wait for the first token, and read along with the rest.
OUTPUT_WEIGHT = 0.25
# How far ahead the effects of a load or an eviction are counted.
HORIZON = 45.0
# A second waited adds this to the cost of waiting on, so no request holds out for ever.
_IMPATIENCE = 0.25
_PROBE_WAIT = 0.5

# When each busy slot will be free, counting the requests ahead in the line that wait for it.
Bookings = dict[Slot, float]


@dataclass(slots=True)
class Bid:
    candidate: Candidate
    cost: float
    wait: float  # for a slot; 0 if it can start now
    runner: Runner | None  # None for a load
    slot: Slot | None
    cached: float
    victim: Runner | None = None
    harm: float = 0.0  # of a load


def work(ticket: Ticket, server_model: ServerModel, cached: float, output_weight: float = 1.0) -> float:
    speed = server_model.speed
    return (ticket.tokens - cached) * speed.seconds(PROMPT) + output_weight * ticket.output * speed.seconds(
        OUTPUT
    )


def bid_loaded(
    ticket: Ticket, candidate: Candidate, runner: Runner, now: float, booked: Bookings, backlog: float
) -> Bid | None:
    server_model = candidate.server_model
    extra = 0.0 if runner.loading_since is None else _load_left(runner, now)
    if ticket.home is not None and ticket.home is not server_model.host:
        extra += _away(ticket, server_model)
    if runner.claim is not None and runner.claim is not ticket:
        if not may_overtake(ticket, runner.claim, server_model.speed.seconds(LOAD)):
            return None
        extra += work(ticket, server_model, 0)  # by which it would hold up the swap
    if len(runner.busy) < runner.parallel and not _blocks_a_load(runner, now):
        slot, cached = runner.slot_for(ticket.prefix, ticket.tokens)
        cost = extra + work(ticket, server_model, cached, OUTPUT_WEIGHT)
        if slot is not None:
            cost += _cache_value(server_model, slot, cached, now)
        return Bid(candidate, cost, 0.0, runner, slot, cached)
    best = None
    for slot in islice(runner.busy, 8):
        wait = (booked.get(slot) or slot.remaining(now)) + backlog + 1e-6
        cached = 0.0 if slot in booked else slot.cached(ticket.prefix, ticket.tokens)
        cost = max(wait, extra) + _IMPATIENCE * (now - ticket.arrived)
        cost += work(ticket, server_model, cached, OUTPUT_WEIGHT) + _cache_value(
            server_model, slot, cached, now
        )
        if best is None or cost < best.cost:
            best = Bid(candidate, cost, wait, runner, slot, cached)
    return best


def bid_load(ticket: Ticket, candidate: Candidate, now: float, *, may_wait: bool) -> Bid | None:
    """Loading the model, in free memory or in place of the one that would be missed least."""
    server_model, host = candidate.server_model, candidate.server_model.host
    cost = work(ticket, server_model, 0, OUTPUT_WEIGHT)
    if not host.config.loads:
        return Bid(candidate, cost, 0.0, None, None, 0.0)
    cost += server_model.speed.seconds(LOAD) + (_load_left(host.loading, now) if host.loading else 0.0)
    if ticket.home is not None and ticket.home is not host:
        cost += _away(ticket, server_model)
    other_options, room = host.runners.get(server_model.model), host.room
    if other_options is None and (room is None or room > 0):
        harm = wait = 0.0
        if room is None and len(host.runners) >= max(host.most_held, 1):  # it may not fit
            harm = min(_loss(runner, now) + _drain(runner, now) for runner in host.runners.values())
            # One such load at a time, or no probe would ever see what each evicts.
            if host.loading or (host.seen_at < host.changed_at and now < host.changed_at + _PROBE_WAIT):
                wait = 1e-6
        return Bid(candidate, cost + harm, wait, None, None, 0.0, harm=harm)
    best = None
    for victim in [other_options] if other_options else host.runners.values():
        claim = victim.claim
        if claim is not None and claim is not ticket and rank(claim) <= rank(ticket):
            continue
        if victim.busy and not (may_wait or claim is ticket):
            continue
        wait, harm = _drain(victim, now), _loss(victim, now)
        total = cost + harm + (wait and wait + _IMPATIENCE * (now - ticket.arrived))
        if best is None or total < best.cost:
            best = Bid(candidate, total, wait, None, None, 0.0, victim, harm)
    return best


def gain(server_model: ServerModel, victim: Runner | None, now: float) -> float:
    """The waiting that one more runner would save."""
    model = server_model.model
    rate = _rate(model, now)
    after = queue_length(rate, model.capacity + server_model.capacity(), model.slots + server_model.parallel)
    saved = HORIZON * (queue_length(rate, model.capacity, model.slots) - after)
    if victim is not None and victim.server_model.model.slots == victim.parallel:
        # In place of a model's only runner, it lasts just until that model is asked for.
        return saved * math.exp(-_rate(victim.server_model.model, now) * HORIZON)
    return saved


def _loss(runner: Runner, now: float) -> float:
    """What others would pay if this runner went."""
    server_model, model = runner.server_model, runner.server_model.model
    caches = sum(_cache_value(server_model, slot, 0.0, now) for slot in (*runner.idle, *runner.busy))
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


def _cache_value(server_model: ServerModel, slot: Slot, kept: float, now: float) -> float:
    """The time to read a conversation again, times the chance that it goes on."""
    if slot.tokens <= kept:
        return 0.0
    chance = server_model.model.demand.returns * math.exp(min(0.0, slot.ends - now) / (3 * slot.pause))
    return chance * (slot.tokens - kept) * server_model.speed.seconds(PROMPT)


def _away(ticket: Ticket, server_model: ServerModel) -> float:
    """The conversation's other turns, which other gateways placed, have left its cache at its home."""
    return 0.1 + ticket.tokens * server_model.speed.seconds(PROMPT)


def _drain(runner: Runner, now: float) -> float:
    return max((slot.remaining(now) + 1e-6 for slot in runner.busy), default=0.0)


def _load_left(runner: Runner, now: float) -> float:
    return max(runner.ready_at - now, (now - runner.ready_at) / 2)


def _blocks_a_load(runner: Runner, now: float) -> bool:
    """Where a load may not fit, Ollama holds it until another model is idle, however long that takes."""
    host = runner.server_model.host
    loading = host.loading
    if loading is None or loading is runner or loading.loading_since is None or not runner.busy:
        return False
    room = host.room
    return (room is None or room < 0) and now > loading.ready_at and runner.idle_at < loading.loading_since
