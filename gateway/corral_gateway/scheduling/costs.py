"""What it would cost, in seconds, to run one request in one place."""

from itertools import islice
from operator import attrgetter

from msgspec import Struct

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.demand import STREAMS
from corral_gateway.scheduling.eviction import cache_value, caches_value, eviction_cost, likely_victims
from corral_gateway.scheduling.fairness import may_overtake, rank
from corral_gateway.scheduling.fleet import Runner, ServerModel
from corral_gateway.scheduling.prompt_cache import Slot
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Ticket

# Output time counts for this much: people wait for the first token, and read along with the rest.
OUTPUT_WEIGHT = 0.125
# A second waited adds this to the cost of waiting on, so no request holds out for ever.
_WAIT_PENALTY = 0.7
_CROWD = 6  # with more waiting, a cache that one request spares is likely to be overwritten by the next
_SIDE_REQUEST = 5.0  # seconds: how soon it follows a chat's answer, and the most that it gives to spare that
_MOST_REPAID = 0.8  # less than all, so that a cache that is free still wins
_PROBE_WAIT = 0.5
_LONGEST_HOLD = 3.0  # of a runner, if no probe says whether it was evicted
_SHORT = 0.5  # the most seconds of a request that is sent ahead, and of those before it
_SPILL_SLOWDOWN = 4.0  # of a model that is partly off the GPU
_NO_ROOM = 0.8  # the assumed chance that a server has no room for a further model
_cost = attrgetter("cost")

# When each busy slot will be free, counting the requests ahead in the queue that wait for it.
Reservations = dict[Slot, float]


class ScoredCandidate(Struct):
    """One way to run a request on a candidate, and its cost in seconds. The lowest cost wins."""

    candidate: Candidate
    cost: float
    wait: float  # seconds until it has a slot; 0 if it can start now
    runner: Runner | None  # None for a load
    slot: Slot | None
    cached: float  # prompt tokens that the server is expected to hold
    victim: Runner | None = None  # what a load would evict
    eviction_cost: float = 0.0  # what a load would cost the requests for other models
    extra: bool = False  # it tries a slot beyond those that are known
    otherwise: "ScoredCandidate | None" = None  # for a trial that is likely to fail: waiting here


def work(ticket: Ticket, server_model: ServerModel, cached: float, output_weight: float = 1.0) -> float:
    """The seconds that the request would take there, once it has a slot, if it ran alone."""
    speed = server_model.speed
    reading = (ticket.tokens - cached) * speed.seconds(PROMPT)
    return reading + output_weight * ticket.output * speed.seconds(OUTPUT)


def reread_seconds(ticket: Ticket, server_model: ServerModel, cached: float) -> float:
    """The time that it takes there to read again what the conversation's previous turn had read."""
    lost = ticket.seen_before - cached
    return lost * server_model.speed.seconds(PROMPT) if lost > 0 else 0.0


def _running_cost(ticket: Ticket, server_model: ServerModel, cached: float, others: int) -> float:
    """The cost of the request's work beside so many others, which it slows as they slow it."""
    speed = server_model.speed
    reading, writing = (ticket.tokens - cached) * speed.seconds(PROMPT), ticket.output * speed.seconds(OUTPUT)
    cost = reading + OUTPUT_WEIGHT * writing
    harm = OUTPUT_WEIGHT * (reading + writing) / 2  # they are half done, on average
    return cost + speed.slowdown * others * (cost + harm)


def score_loaded(
    ticket: Ticket,
    candidate: Candidate,
    runner: Runner,
    now: float,
    reserved: Reservations,
    backlog: float,
    has_rivals: bool,
) -> ScoredCandidate | None:
    """Scores the best slot of a loaded model. None if a waiting swap goes first.

    Without `has_rivals` there is nothing to compare a free slot with, so its cost is not worked out.
    """
    server_model = candidate.server_model
    delay = 0.0 if runner.loading_since is None else _load_left(runner, now)
    if ticket.affinity_host is not None and ticket.affinity_host is not server_model.host:
        delay += _affinity_penalty(ticket, server_model)
    if runner.claim is not None and runner.claim is not ticket:
        if not may_overtake(ticket, runner.claim, server_model.speed.seconds(LOAD)):
            return None
        delay += work(ticket, server_model, 0)  # the time by which it would hold up the swap
    if now < runner.drains_until:
        delay += server_model.speed.seconds(LOAD) + work(ticket, server_model, 0)
    may_start = not runner.at_risk or not _is_held_for_a_load(runner, now)
    if may_start and len(runner.busy) < runner.parallel:
        slot, held = runner.slot_for(ticket.prefix, ticket.tokens)
        cached = runner.with_displaced(held, ticket.prefix, ticket.tokens)
        cost = _free_slot_cost(ticket, runner, slot, held, cached, delay, now) if has_rivals else 0.0
        return ScoredCandidate(candidate, cost, 0.0, runner, slot, cached)
    if not runner.busy:  # it waits for the probe that shows whether the runner is still there
        cost = delay + _PROBE_WAIT + _NO_ROOM * server_model.speed.seconds(LOAD) + _impatience(ticket, now)
        cost += _running_cost(ticket, server_model, 0.0, server_model.host.running)
        return ScoredCandidate(candidate, cost, _PROBE_WAIT, runner, None, 0.0)
    recalled = runner.with_displaced(0.0, ticket.prefix, ticket.tokens)
    waiting = _score_busy_slots(ticket, candidate, runner, recalled, delay, now, reserved, backlog)
    if not may_start or runner.claim is not None:
        return waiting
    if server_model.slots.ahead:
        return _score_ahead(ticket, waiting, runner, delay, now, reserved)
    may_try = ticket.plan.max_waiting and runner.may_try(now)  # a trial may have to wait
    return _score_trial(ticket, waiting, runner, recalled, delay) if may_try else waiting


def _free_slot_cost(
    ticket: Ticket, runner: Runner, slot: Slot | None, held: float, cached: float, delay: float, now: float
) -> float:
    """The slot holds `held` tokens of the prompt, and with its displaced prompts the runner has `cached`."""
    server_model = runner.server_model
    overwriting = 0.0 if slot is None else _overwriting_cost(ticket, server_model, slot, held, now)
    cost = delay + _running_cost(ticket, server_model, cached, server_model.host.running) + overwriting
    if ticket.tokens_after is not None:  # a part of a batch takes all that its server can do
        cost += len(runner.busy) * work(ticket, server_model, cached)
    if not runner.busy:
        # What was lost while this runner idled has paid for giving up its cache, and for a new one here.
        reread = reread_seconds(ticket, server_model, cached)
        cost -= min(server_model.model.regret.since(runner.idle_at, now), overwriting + _MOST_REPAID * reread)
    return cost


def _score_busy_slots(
    ticket: Ticket,
    candidate: Candidate,
    runner: Runner,
    recalled: float,
    delay: float,
    now: float,
    reserved: Reservations,
    backlog: float,
) -> ScoredCandidate:
    """Scores waiting for the best of a runner's first busy slots. Its displaced prompts hold `recalled`."""
    server_model, surcharge, scores = candidate.server_model, _impatience(ticket, now), []
    if ticket.tokens_after:  # while a part waits, so does the rest of its batch, which may repay a load
        surcharge += ticket.tokens_after * server_model.speed.seconds(PROMPT) / server_model.model.slots
    others = server_model.host.running - 1
    for slot in islice(runner.busy, 8):
        wait = (reserved.get(slot) or slot.remaining(now)) + backlog + 1e-6
        held = 0.0 if slot in reserved else slot.prompt.cached(ticket.prefix, ticket.tokens)
        cached = max(held, recalled)
        cost = max(wait, delay) + surcharge + _running_cost(ticket, server_model, cached, others)
        cost += _overwriting_cost(ticket, server_model, slot, held, now, is_busy=True)
        scores.append(ScoredCandidate(candidate, cost, wait, runner, slot, cached))
    return min(scores, key=_cost)


def _score_trial(
    ticket: Ticket, waiting: ScoredCandidate, runner: Runner, cached: float, delay: float
) -> ScoredCandidate:
    """Sends the request beyond the known slots, if a further slot would beat the wait."""
    server_model, doubt = runner.server_model, runner.server_model.slots.doubt
    cost = delay + _running_cost(ticket, server_model, cached, server_model.host.running)
    if cost >= waiting.cost:
        return waiting
    cost += doubt * (waiting.cost - cost)
    otherwise = waiting if doubt > 0.5 else None
    return ScoredCandidate(
        waiting.candidate, cost, 0.0, runner, None, cached, extra=True, otherwise=otherwise
    )


def _score_ahead(
    ticket: Ticket, waiting: ScoredCandidate, runner: Runner, delay: float, now: float, reserved: Reservations
) -> ScoredCandidate:
    """Lets a short request wait in the server behind short ones, or the slot would idle between any two."""
    seconds = work(ticket, runner.server_model, 0)
    queued = sum(slot.remaining(now) for slot in runner.busy)
    longest = max(seconds, *(max(slot.prompt.ends, now) - slot.began for slot in runner.busy))
    is_awaited = any(slot in reserved for slot in runner.busy)  # by an earlier request, which needs it idle
    # No turn can overtake what is in the server, so a key that names people sends only one ahead.
    is_full = runner.is_full or (ticket.person is not None and len(runner.busy) > runner.parallel)
    if is_full or is_awaited or ticket.tokens_after is not None or longest > _SHORT:
        waiting.cost += max(queued - waiting.wait, 0.0)
        return waiting
    return ScoredCandidate(waiting.candidate, delay + queued + seconds, 0.0, runner, None, 0.0, extra=True)


def least_load_cost(server_model: ServerModel) -> float:
    """What `score_load` gives at the least, which spares the search most of its work."""
    return server_model.speed.seconds(LOAD) if server_model.host.config.loads else 0.0


def score_load(ticket: Ticket, candidate: Candidate, now: float, *, may_wait: bool) -> ScoredCandidate | None:
    """Scores loading the model, in free memory or in place of the one that would be missed least."""
    server_model, host = candidate.server_model, candidate.server_model.host
    cost = _running_cost(ticket, server_model, 0, host.running)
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
        harm = wait = 0.0
        if host.may_be_full:
            victims = likely_victims(host)
            harm = (
                _NO_ROOM * sum(eviction_cost(r, now) + _drain_seconds(r, now) for r in victims) / len(victims)
            )
            # One such load at a time, or no probe would ever see what each evicts.
            if host.loading or (host.seen_at < host.changed_at and now < host.changed_at + _PROBE_WAIT):
                wait = 1e-6
        return ScoredCandidate(candidate, cost + harm, wait, None, None, 0.0, eviction_cost=harm)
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
        harm = caches_value(victim, now) if only_grows else eviction_cost(victim, now)
        total = cost + harm + (wait and wait + _impatience(ticket, now))
        if best is None or total < best.cost:
            best = ScoredCandidate(candidate, total, wait, None, None, 0.0, victim, harm)
    return best


def _overwriting_cost(
    ticket: Ticket, server_model: ServerModel, slot: Slot, held: float, now: float, *, is_busy: bool = False
) -> float:
    """The worth of what the slot loses, unless the server keeps displaced prompts."""
    prompt = slot.prompt
    if prompt.tokens <= held:
        return 0.0
    value = cache_value(server_model, prompt, prompt.tokens - held, now)
    # A busy slot's answer will be the last by the time it is free, and another replica's may have ended.
    is_last = prompt.kind & STREAMS if is_busy else prompt is server_model.model.last_streamed
    follows_answer = is_last and ticket.arrived < prompt.ends + _SIDE_REQUEST
    if follows_answer and not ticket.streams and 2 * held < prompt.tokens:
        # A front end asks for titles, tags and suggestions after its answers, so this loss would recur.
        value += min(4 * value, _SIDE_REQUEST)
    if server_model.model.waiting > _CROWD:
        value /= server_model.model.waiting / _CROWD
    return 0.1 * value if server_model.cache.least > prompt.tokens else value


def _impatience(ticket: Ticket, now: float) -> float:
    return _WAIT_PENALTY * (now - ticket.arrived)


def _affinity_penalty(ticket: Ticket, server_model: ServerModel) -> float:
    """The cost of leaving the affinity host, where other gateways have left this conversation's cache."""
    return 0.1 + ticket.tokens * server_model.speed.seconds(PROMPT)


def _drain_seconds(runner: Runner, now: float) -> float:
    return max((slot.remaining(now) + 1e-6 for slot in runner.busy), default=0.0)


def _load_left(runner: Runner, now: float) -> float:
    return max(runner.ready_at - now, (now - runner.ready_at) / 2)


def _is_held_for_a_load(runner: Runner, now: float) -> bool:
    """Whether a runner that a load may evict must get no requests.

    Ollama evicts it as soon as it is idle, and a request would then undo the load. While it is busy, the load
    cannot begin.
    """
    host = runner.server_model.host
    if host.loading is None:
        return now < host.changed_at + _LONGEST_HOLD
    if runner.busy:
        return host.loading is not runner and now > host.loading.ready_at
    return now < max(runner.idle_at, host.changed_at) + _LONGEST_HOLD
