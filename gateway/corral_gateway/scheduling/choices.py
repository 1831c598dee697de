"""Works out which of a plan's candidates a request may use now, in tiers of preference."""

from bisect import bisect_left
from itertools import groupby

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.ticket import Choices, Ticket, Tier, UsableCandidates

TRIES_PER_BACKEND = 3
TRIES = 6


def choices_for(ticket: Ticket, epoch: int, now: float) -> Choices:
    """The ticket's choices now.

    They are cached on the plan until the epoch moves, which it does when health, breakers or contexts change.
    """
    plan = ticket.plan
    if plan.epoch != epoch or len(plan.usable) > 64:
        plan.usable, plan.epoch = {}, epoch
    history = (ticket.tried, ticket.counted_tries) if ticket.tried else None
    if (usable := plan.usable.get(history)) is None:
        backends = _usable(ticket, now)
        contexts = sorted({candidate.most for candidates in backends for candidate in candidates})
        usable = plan.usable[history] = UsableCandidates(backends, contexts)
    contexts, min_context = usable.contexts, 0
    if contexts and ticket.context > contexts[0]:
        # A prompt that seems too long for all goes to the largest, as only a server can tell.
        min_context = contexts[min(bisect_left(contexts, ticket.context), len(contexts) - 1)]
    if (choices := usable.by_min_context.get(min_context)) is None:
        choices = usable.by_min_context[min_context] = _tiers(ticket, usable.backends, min_context)
    return choices


def most_context(ticket: Ticket, now: float, besides: ServerModel | None = None) -> int:
    """The largest context that the ticket can still get."""
    backends = _usable(ticket, now)
    return max((c.most for usable in backends for c in usable if c.server_model is not besides), default=0)


def preferred(ticket: Ticket, now: float) -> list[Candidate]:
    """The candidates of the best tier that the ticket may use, whatever their contexts."""
    tiers = _tiers(ticket, _usable(ticket, now), 0).tiers
    return tiers[0].candidates if tiers else []


def lacks_servers(ticket: Ticket) -> bool:
    """Whether none of the ticket's candidates is up, if it has any."""
    return not any(_is_up(candidate) for candidates in ticket.plan.backends for candidate in candidates)


def _usable(ticket: Ticket, now: float) -> list[list[Candidate]]:
    """Each backend's candidates that are up, not yet tried, and within the ticket's retries."""
    backends = []
    for candidates in ticket.plan.backends:
        tries = sum(candidate.server_model in ticket.counted_tries for candidate in candidates)
        has_budget = tries < TRIES_PER_BACKEND and len(ticket.counted_tries) < TRIES
        backends.append(
            [
                c
                for c in candidates
                if has_budget and _is_up(c) and c.server_model not in ticket.tried and c.floor_fits
            ]
        )
    healthy = [
        [
            c
            for c in candidates
            if c.server_model.breaker.allows(now)
            and c.server_model.host.breaker.allows(now)
            and c.options_fit(now)
            and not c.server_model.host.config.last_resort
        ]
        for candidates in backends
    ]
    # A server that has been failing, or is not ready, is still better than none.
    return healthy if any(healthy) else backends


def _is_up(candidate: Candidate) -> bool:
    config = candidate.server_model.host.config
    return config.up and not config.drain


def _tiers(ticket: Ticket, usable: list[list[Candidate]], min_context: int) -> Choices:
    """Groups the candidates whose context can be large enough, by backend and then by priority."""
    tiers = []
    first = min(
        (candidate.priority for candidates in ticket.plan.backends[:1] for candidate in candidates), default=0
    )
    for number, candidates in enumerate(usable):
        large_enough = sorted((c for c in candidates if c.most >= min_context), key=lambda c: c.priority)
        for priority, group in groupby(large_enough, key=lambda candidate: candidate.priority):
            by_host = {candidate.server_model.host: candidate for candidate in group}
            models = tuple({candidate.server_model.model: None for candidate in by_host.values()})
            tiers.append(Tier([*by_host.values()], by_host, models, number == 0 and priority == first))
    return Choices(tuple(tiers), frozenset(model for tier in tiers for model in tier.models))
