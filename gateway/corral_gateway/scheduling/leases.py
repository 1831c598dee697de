"""Granting and releasing slots, and updating speed estimates and circuit breakers from the result."""

from collections.abc import Iterable

from corral_gateway.scheduling.breaker import FAILURE_THRESHOLD
from corral_gateway.scheduling.candidate import Candidate, note_no_memory
from corral_gateway.scheduling.costs import ScoredCandidate, work
from corral_gateway.scheduling.fairness import Charge
from corral_gateway.scheduling.fleet import Host, Model, Runner, ServerModel
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT, Timing
from corral_gateway.scheduling.ticket import (
    NO_SERVER_FAULT,
    PEER,
    UNCONFIRMED,
    Ending,
    Lease,
    Ticket,
    peer_ticket,
)

_RECENT_PROMPTS = 1024  # for each model
_FEWEST_TOKENS = 32  # below this, a prompt's time is all overhead


def note_arrival(ticket: Ticket, model: Model, now: float) -> None:
    """Notes a new request, and finds the turn that it continues."""
    ticket.output = min(ticket.max_output, model.demand.output)
    for checksum in reversed(ticket.prefix.chain):
        if earlier := model.recent.get(checksum):
            ticket.last_host, ticket.pause = earlier[0], max(now - earlier[1], 2.0)
            break
    model.demand.asked(now, continues=ticket.last_host is not None)


def grant(ticket: Ticket, scored: ScoredCandidate, now: float) -> Lease:
    """Gives the ticket its slot, and first records the load and the eviction that this takes."""
    server_model, runner, victim = scored.candidate.server_model, scored.runner, scored.victim
    host, unload, candidate = server_model.host, None, scored.candidate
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
    before = slot.prefix, slot.tokens, slot.pause
    slot.prefix, slot.tokens, slot.pause = ticket.prefix, ticket.tokens + ticket.output, ticket.pause
    slot.began, slot.ends = now, max(now, runner.ready_at) + work(ticket, server_model, scored.cached)
    host.running += 1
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
        victim.server_model if victim else None,
        unload,
        num_ctx,
    )
    lease.loads = cold and scored.runner is None
    if ticket.flow is not None:
        lease.charge = Charge.make(ticket.flow, slot.ends - now, now)
    return lease


def begin_trials(lease: Lease, now: float) -> bool:
    """Starts the trial of each half-open breaker, and returns whether the lease is such a trial."""
    server_model = lease.candidate.server_model
    for breaker in (server_model.breaker, server_model.host.breaker):
        if breaker.failures and breaker.state(now) == "half-open":
            breaker.trial = lease.trial = True
    return lease.trial


def adopt(ticket: Ticket, candidate: Candidate, evicts: ServerModel | None, now: float) -> None:
    """Records a request that another gateway has sent. It runs, whatever we believed about the slots."""
    runners = candidate.server_model.host.runners
    runner = runners.get(candidate.server_model.model)
    note_arrival(ticket, candidate.server_model.model, now)
    ticket.output = ticket.max_output
    if runner is not None and (runner.busy or candidate.runs_on(runner)):
        scored = ScoredCandidate(candidate, 0.0, 0.0, runner, *runner.slot_for(ticket.prefix, ticket.tokens))
    else:
        victim = runner or (runners.get(evicts.model) if evicts else None)
        scored = ScoredCandidate(
            candidate, 0.0, 0.0, None, None, 0.0, None if victim is None or victim.busy else victim
        )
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
    lease.slot.prefix, lease.slot.tokens, lease.slot.pause = lease.before
    if lease.charge is not None:
        lease.charge.undo()
    ticket.lease = lease.charge = None
    return placeholder


def _load(scored: ScoredCandidate, now: float) -> Runner:
    server_model, host = scored.candidate.server_model, scored.candidate.server_model.host
    runner = Runner(server_model, scored.candidate.load_options, None, ready_at=now, idle_at=now)
    if host.config.loads:
        runner.ready_at = max(
            now, host.loading.ready_at if host.loading else now
        ) + server_model.speed.seconds(LOAD)
        runner.loading_since = host.changed_at = now
        host.loading = runner
    runner.attach()
    return runner


def confirm_loaded(lease: Lease, now: float) -> None:
    """Marks the model as loaded with the lease's options, which an answer proves."""
    runner = lease.runner
    if runner.load_options is None:
        runner.load_options, runner.context, runner.server_model.host.changed_at = (
            lease.candidate.load_options,
            None,
            now,
        )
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
    host, model = server_model.host, server_model.model
    runner.release(lease.slot, now)
    if lease.charge is not None:
        lease.charge.settle(now - lease.began)
    host.running -= 1
    host.used_at = now
    if ending is Ending.DONE:
        confirm_loaded(lease, now)
        if chain := ticket.prefix.chain:
            model.recent[chain[-1]] = host, now
            model.recent.move_to_end(chain[-1])
            if len(model.recent) > _RECENT_PROMPTS:
                model.recent.popitem(last=False)
    elif ending not in NO_SERVER_FAULT:
        lease.slot.tokens = 0.0
    # Ollama abandons a load when its caller goes. A host that is down adds no capacity.
    if not runner.busy and (
        runner.loading_since is not None or ending in (Ending.CRASHED, Ending.TOO_LARGE) or not host.config.up
    ):
        runner.detach()
        host.changed_at = now


def learn(ticket: Ticket, lease: Lease, output: int, timing: Timing, now: float) -> None:
    """Updates the speed and demand estimates, from the server's own timings or else from the clock."""
    model, speed = lease.runner.server_model.model, lease.runner.server_model.speed
    load, prompt, writing = timing.load, timing.prompt, timing.output
    if prompt is None and load is None:
        reading = lease.uncached * speed.seconds(PROMPT)
        if lease.first_byte is not None:
            waited, writing = lease.first_byte - lease.began, now - lease.first_byte
            load, prompt = (max(waited - reading, waited / 4), None) if lease.cold else (None, waited)
        elif not output:
            load, prompt = (now - lease.began, None) if lease.cold else (None, now - lease.began)
        elif not lease.cold:
            writing = max(now - lease.began - reading, (now - lease.began) / 4)
    if load is not None and lease.cold:
        speed.learn(LOAD, load, 1)
    if prompt is not None and lease.uncached >= _FEWEST_TOKENS:
        speed.learn(PROMPT, prompt, lease.uncached)
    if writing is not None and output > 1:
        speed.learn(OUTPUT, writing, output)
    lease.slot.tokens = ticket.tokens + output
    if not ticket.tokens or (timing.load is not None and timing.prompt is None):  # only a load
        lease.slot.prefix, lease.slot.tokens, lease.slot.pause = lease.before
    else:
        model.served += 1
        model.demand.served(lease.uncached, output, max(1 / model.served, 0.05))
    if model.served < 64 or model.served % 8 == 0:
        lease.runner.measure()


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
    breakers = server_model.breaker, host.breaker
    if ending is Ending.DONE and not (server_model.breaker.failures or host.breaker.failures or lease.trial):
        return False
    before, was_trial = [breaker.allows(now) for breaker in breakers], lease.trial
    if was_trial:
        server_model.breaker.trial = host.breaker.trial = lease.trial = False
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
        if sum(other.breaker.state(now) == "open" for other in host.server_models.values()) > 1:
            host.breaker.failed(now, FAILURE_THRESHOLD, cooldown)
    return before != [breaker.allows(now) for breaker in breakers] or was_trial
