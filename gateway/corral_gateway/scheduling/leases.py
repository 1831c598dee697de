"""Granting and releasing slots, and updating circuit breakers from the result."""

import math
from collections.abc import Iterable

from corral_gateway.scheduling.breaker import FAILURE_THRESHOLD
from corral_gateway.scheduling.candidate import Candidate, note_no_memory
from corral_gateway.scheduling.costs import OUTPUT_WEIGHT, ScoredCandidate, reread_seconds, work
from corral_gateway.scheduling.demand import CONTINUES, STREAMS
from corral_gateway.scheduling.fairness import Charge, due_at
from corral_gateway.scheduling.fleet import Host, Model, Runner, ServerModel
from corral_gateway.scheduling.placement import rendezvous_host
from corral_gateway.scheduling.prompt_cache import Prompt
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import (
    NO_SERVER_FAULT,
    PEER,
    UNCONFIRMED,
    Choices,
    Ending,
    Lease,
    Recall,
    Ticket,
    peer_ticket,
)

_RECENT_CHECKSUMS = 4096  # for each model
# A client may rewrite the end of a prompt for the next turn, so earlier checksums are kept too.
_KEPT_CHECKSUMS = slice(-1, -6, -4)
_LEAST_PATIENCE = 3.0  # seconds
_FEWEST_RECALLED = 64  # tokens


def note_arrival(ticket: Ticket, choices: Choices, now: float) -> None:
    """Notes a new request, once it has somewhere to go."""
    if choices.tiers:
        _note_turn(ticket, choices.tiers[0].models[0], now)
        if ticket.affinity is not None:
            ticket.affinity_host = rendezvous_host(choices.tiers[0], ticket.affinity)


def _note_turn(ticket: Ticket, model: Model, now: float) -> None:
    """Counts a request for its model, and finds the turn that it continues."""
    ticket.output = min(ticket.max_output, model.demand.output)
    ticket.kind, earlier_kind = STREAMS if ticket.streams else 0, None
    for checksum in reversed(ticket.prefix.chain):
        if checksum in model.recent:
            ticket.last_host, ended, earlier_kind, tokens = model.recent[checksum]
            ticket.pause, ticket.seen_before = max(now - ended, 2.0), min(tokens, ticket.tokens)
            ticket.kind |= CONTINUES
            break
    model.demand.asked(now, ticket.kind, earlier_kind)
    usual = model.speed_profile.values
    reading = (ticket.tokens - ticket.seen_before) * usual[PROMPT]
    ticket.seconds = reading + OUTPUT_WEIGHT * ticket.output * usual[OUTPUT]
    ticket.due = due_at(now, ticket.seconds)


def grant(ticket: Ticket, scored: ScoredCandidate, now: float) -> Lease:
    """Gives the ticket its slot, and first records the load and the eviction that this takes."""
    server_model, runner, victim = scored.candidate.server_model, scored.runner, scored.victim
    host, unload, candidate = server_model.host, None, scored.candidate
    is_first_load = host.loading is None
    if runner is None:
        if victim is not None:
            victim.detach()
            if victim.server_model is not server_model and host.runners and host.config.accepts_control:
                unload = victim.server_model
        replaces = victim if victim and victim.server_model is server_model else None
        if replaces and replaces.needed_at is not None:
            host.fits = None  # which was learned from what that size pushed out
        runner = _load(scored, now)
        num_ctx = runner.num_ctx = candidate.num_ctx_for(ticket.context, replaces)
        if replaces and replaces.needed_at is not None and runner.is_grown:
            runner.note_needed(now)
    else:
        num_ctx = runner.num_ctx = candidate.num_ctx_on(runner)
        if (
            runner.needed_at is not None
            and ticket.caller != PEER
            and candidate.context_for(ticket.context) >= (runner.size or 0)
        ):
            runner.note_needed(now)
    slot = runner.acquire(scored.slot)
    before, others, slowed = slot.prompt, host.running, server_model.speed.slowdown * host.running
    recall = _change_prompt(ticket, runner, before)
    ends = max(now, runner.ready_at) + work(ticket, server_model, scored.cached) * (1 + slowed)
    slot.began = now
    slot.prompt = Prompt(ticket.prefix, ticket.tokens + ticket.output, ticket.pause, ticket.kind, ends)
    busy_seconds = host.count_running(1, now)
    runner.unused = ticket.background
    cold = runner.loading_since is not None
    reason = "cold load" if cold else "cached prefix" if 2 * scored.cached > ticket.tokens else "loaded"
    ticket.lease = lease = Lease(
        candidate,
        runner,
        slot,
        now,
        reason,
        cold,
        ticket.tokens - scored.cached,
        before,
        others,
        busy_seconds,
        victim.server_model if victim else None,
        unload,
        num_ctx,
        recall,
    )
    if cold and scored.runner is None:
        lease.loads, lease.times_load = True, is_first_load
    if scored.extra:
        lease.extra = True
        server_model.slots.trials.add(slot)
        if ticket.streams and not cold and server_model.speed.is_measured(PROMPT):
            # Ollama holds a tool call until it is whole, so the first byte may take as long as the answer.
            lease.patience = _LEAST_PATIENCE + 2 * work(ticket, server_model, 0) * (1 + slowed)
    if not cold and (slowed or ticket.seen_before > scored.cached):
        reread = reread_seconds(ticket, server_model, scored.cached)
        slower = slowed * work(ticket, server_model, scored.cached, OUTPUT_WEIGHT)
        server_model.model.regret.add(reread + slower, now)
    if ticket.person is not None:
        server_model.model.last_person = ticket.caller, ticket.person
    if ticket.flow is not None:
        lease.charge = Charge.make(ticket.flow, ends - now, now)
        if ticket.person is not None:
            ticket.flow.people.served(ticket.turn, ticket.seconds)
    return lease


def _change_prompt(ticket: Ticket, runner: Runner, before: Prompt) -> Recall | None:
    """Displaces a slot's prompt, and takes back the displaced one that holds more of the ticket's, if any."""
    prefix, tokens, displaced, recall = ticket.prefix, ticket.tokens, runner.displaced, None
    held = before.cached(prefix, tokens)
    if (match := displaced.longest_match(prefix)) is not None:
        cached = match.cached(prefix, tokens)
        if cached - held >= max(_FEWEST_RECALLED, tokens / 8):
            is_newest = match is displaced.prompts[-1]
            recall = Recall(tokens - cached, tokens - held, displaced.depth(match), is_newest)
        if cached > max(held, match.tokens / 2):
            displaced.remove(match)
    runner.displace(before, held)
    return recall


def begin_breaker_trials(lease: Lease, now: float) -> bool:
    """Starts the trial of each half-open breaker, and returns whether the lease is such a trial."""
    server_model = lease.candidate.server_model
    for breaker in (server_model.breaker, server_model.host.breaker):
        if breaker.failures and breaker.state(now) == "half-open":
            breaker.trial = lease.tests_breaker = True
    return lease.tests_breaker


def adopt(
    ticket: Ticket, candidate: Candidate, evicts: ServerModel | None, now: float, *, extra: bool
) -> None:
    """Records a request that another gateway has sent. It runs, whatever we believed about the slots."""
    runners = candidate.server_model.host.runners
    runner = runners.get(candidate.server_model.model)
    _note_turn(ticket, candidate.server_model.model, now)
    ticket.output = ticket.max_output
    if runner is not None and not runner.busy and evicts not in (None, candidate.server_model):
        runner.detach()  # the peer loads it again, so it has learned of an eviction before us
        runner = None
    if runner is not None and (runner.busy or candidate.runs_on(runner)):
        slot, held = runner.slot_for(ticket.prefix, ticket.tokens)
        cached = runner.with_displaced(held, ticket.prefix, ticket.tokens)
        scored = ScoredCandidate(candidate, 0.0, 0.0, runner, slot, cached, extra=extra)
    else:
        victim = runner or (runners.get(evicts.model) if evicts else None)
        if victim is not None and victim.busy:
            # Its request began as the peer chose it, or has ended and we have yet to hear.
            victim.at_risk, victim = True, None
        elif victim is None and (room := candidate.server_model.host.room) is not None and room <= 0:
            for other in runners.values():  # the server will pick one itself
                other.at_risk = True
        scored = ScoredCandidate(candidate, 0.0, 0.0, None, None, 0.0, victim)
    runner = grant(ticket, scored, now).runner
    if candidate.num_ctx and runner.num_ctx != candidate.num_ctx:  # it grew one that still looks busy
        runner.num_ctx, runner.context = candidate.num_ctx, None
    # A peer asks for whatever size is loaded, so only its prompt shows whether it needs that.
    if runner.needed_at is not None and 4 * ticket.tokens > (runner.size or 0):
        runner.note_needed(now)


def transfer_to_peer(ticket: Ticket) -> Ticket:
    """Moves the lease to a placeholder, which it returns: the slot turned out to be another gateway's."""
    placeholder = peer_ticket()
    lease = placeholder.lease = ticket.lease
    assert lease is not None
    lease.runner.restore(lease.slot, lease.before)
    lease.runner.server_model.slots.trials.discard(lease.slot)
    if lease.charge is not None:
        lease.charge.undo()
    ticket.lease = lease.charge = None
    return placeholder


def _load(scored: ScoredCandidate, now: float) -> Runner:
    server_model, host = scored.candidate.server_model, scored.candidate.server_model.host
    runner = Runner(server_model, scored.candidate.load_options, None, ready_at=now, idle_at=now)
    if host.config.loads:
        begins = max(now, host.loading.ready_at) if host.loading else now
        runner.ready_at = begins + server_model.speed.seconds(LOAD)
        runner.loading_since = host.changed_at = now
        at_risk = host.may_be_full and scored.victim is None
        for other in host.runners.values():
            other.exposed, other.at_risk = True, other.at_risk or at_risk
        if at_risk and all(other.busy for other in host.runners.values()):
            runner.held_up = math.inf
        host.loading, host.after_load = runner, len(host.runners) + 1
    server_model.model.regret.clear()
    server_model.model.draining_until = 0.0
    runner.attach()
    return runner


def confirm_loaded(lease: Lease, now: float) -> None:
    """Marks the model as loaded with the lease's options, which an answer proves."""
    runner = lease.runner
    if runner.load_options is None:
        runner.load_options, runner.context = lease.candidate.load_options, None
        runner.server_model.host.changed_at = now
    mark_loaded(runner, now)


def mark_loaded(runner: Runner, now: float) -> None:
    if runner.loading_since is not None:
        host = runner.server_model.host
        runner.loading_since, runner.ready_at, host.changed_at = None, now, now
        if host.loading is runner:
            host.loading = next((r for r in host.runners.values() if r.loading_since is not None), None)


def release(ticket: Ticket, lease: Lease, ending: Ending, now: float) -> None:
    """Frees the lease's slot, and drops its runner if that is likely to be gone."""
    runner, server_model = lease.runner, lease.runner.server_model
    host, model, is_done = server_model.host, server_model.model, ending is Ending.DONE
    if not is_done and ending not in NO_SERVER_FAULT:
        lease.slot.prompt.tokens = 0.0
    runner.release(lease.slot, now)
    loading = host.loading
    if runner.at_risk and not runner.busy and loading and loading.loading_since is not None:
        loading.held_up = min(loading.held_up, now - loading.loading_since)
    if lease.charge is not None:
        lease.charge.settle(now - lease.began)
    host.count_running(-1, now)
    server_model.slots.trials.discard(lease.slot)
    runner.unloads |= lease.unloads
    host.used_at = now
    if is_done:
        confirm_loaded(lease, now)
        if ticket.streams and ticket.tokens:
            model.last_streamed = lease.slot.prompt
        recent, turn = model.recent, (host, now, ticket.kind, ticket.tokens)
        for checksum in ticket.prefix.chain[_KEPT_CHECKSUMS]:
            recent[checksum] = turn
            recent.move_to_end(checksum)
            if len(recent) > _RECENT_CHECKSUMS:
                recent.popitem(last=False)
    # Ollama abandons a load when its caller goes. A host that is down adds no capacity.
    if not runner.busy and (
        runner.loading_since is not None
        or runner.unloads
        or ending in (Ending.CRASHED, Ending.TOO_LARGE)
        or not host.config.up
    ):
        runner.detach()
        host.changed_at = now


def note_too_large(lease: Lease, hosts: Iterable[Host], now: float) -> float:
    """Notes that the lease's load needed more memory than there is. Returns when that is forgotten."""
    server_model = lease.candidate.server_model
    if lease.candidate.costly_options or not lease.num_ctx:
        return lease.candidate.note_options_too_large(now)
    everywhere = [found for host in hosts if (found := host.server_models.get(server_model.model))]
    note_no_memory(server_model, server_model.contexts.capped(lease.num_ctx), everywhere, now)
    return server_model.contexts.no_memory_until


def update_breakers(lease: Lease, ending: Ending, now: float) -> bool:
    """Tells the breakers how a request ended. Returns whether that may change where requests can go."""
    server_model, host = lease.runner.server_model, lease.runner.server_model.host
    if ending is Ending.DONE and not (
        server_model.breaker.failures or host.breaker.failures or lease.tests_breaker
    ):
        return False
    before, was_trial = _breakers_allow(server_model, now), lease.tests_breaker
    if was_trial:
        server_model.breaker.trial = host.breaker.trial = lease.tests_breaker = False
    if ending is Ending.DONE:
        server_model.breaker.succeeded()
        host.breaker.succeeded()
    elif ending in (Ending.UNREACHABLE, Ending.CUT):
        host.breaker.failed(now, FAILURE_THRESHOLD if ending is Ending.UNREACHABLE else 1)
    elif ending not in NO_SERVER_FAULT and ending not in UNCONFIRMED:
        hung = ending is Ending.HUNG
        cooldown = min(10 * (now - lease.began), 600.0) if hung else 0.0
        server_model.breaker.failed(now, FAILURE_THRESHOLD if hung else 1, cooldown)
        # The server's breaker opens once two of its models are broken; one says nothing of the others.
        if _open_breakers(host, now) > 1:
            host.breaker.failed(now, FAILURE_THRESHOLD, cooldown)
    return before != _breakers_allow(server_model, now) or was_trial


def _breakers_allow(server_model: ServerModel, now: float) -> tuple[bool, bool]:
    return server_model.breaker.allows(now), server_model.host.breaker.allows(now)


def _open_breakers(host: Host, now: float) -> int:
    return sum(server_model.breaker.state(now) == "open" for server_model in host.server_models.values())
