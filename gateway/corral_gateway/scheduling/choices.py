"""Which of a plan's options a request may use now, in tiers of preference."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby

from corral_gateway.scheduling.fleet import Host, Model
from corral_gateway.scheduling.ticket import Candidate, Ticket

TRIES_PER_BACKEND = 3
TRIES = 6
# Digits, code and most scripts take more tokens than the estimate says, and a cut is silent.
TOKEN_MARGIN = 1.6
_SMALLEST_CONTEXT = 512
_MOST_BLIND_LOOKS = 3


@dataclass(slots=True, eq=False)
class Tier:
    options: list[Candidate]
    by_host: dict[Host, Candidate]
    models: tuple[Model, ...]
    preferred: bool  # the plan has nothing that comes before it
    cursor: int = 0  # where the next sample of its options begins


@dataclass(frozen=True, slots=True, eq=False)
class Choices:
    """Requests with the same choices wait in one line."""

    tiers: tuple[Tier, ...]
    models: frozenset[Model]


def choices_for(ticket: Ticket, epoch: int, now: float) -> Choices:
    """Kept on the plan until the epoch moves, which it does when health, breakers or contexts change."""
    plan = ticket.plan
    if plan.epoch != epoch or len(plan.views) > 64:
        plan.views, plan.epoch = {}, epoch
    history = (ticket.tried, ticket.spent) if ticket.tried else None
    if (view := plan.views.get(history)) is None:
        usable = _usable(ticket, now)
        contexts = sorted({context for options in usable for o in options if (context := o.context)})
        if contexts and any(_can_be_measured(o) for options in usable for o in options):
            contexts.append(contexts[-1] + 1)  # what fits none that we know goes to one that we do not
        by_floor: dict[int, Choices] = {}
        view = plan.views[history] = (usable, contexts, by_floor)
    usable, contexts, by_floor = view
    floor = 0
    if contexts and (needed := ticket.tokens * TOKEN_MARGIN) > contexts[0]:
        floor = contexts[min(bisect_left(contexts, needed), len(contexts) - 1)]
    if floor not in by_floor:
        by_floor[floor] = _tiers(ticket, usable, floor)
    return by_floor[floor]


def may_be_cut_unseen(ticket: Ticket, candidate: Candidate) -> bool:
    """Whether a long prompt is bound for a context that nobody has seen yet, while there are others."""
    if ticket.tokens * TOKEN_MARGIN <= _SMALLEST_CONTEXT:
        return False
    return _can_be_measured(candidate) and sum(map(len, ticket.plan.backends)) > 1


def _can_be_measured(candidate: Candidate) -> bool:
    server_model, config = candidate.server_model, candidate.server_model.host.config
    return (
        candidate.context is None
        and config.loads
        and config.accepts_control
        and server_model.blind_looks < _MOST_BLIND_LOOKS
    )


def _usable(ticket: Ticket, now: float) -> list[list[Candidate]]:
    backends = []
    for options in ticket.plan.backends:
        spent = sum(candidate.server_model in ticket.spent for candidate in options)
        has_budget = spent < TRIES_PER_BACKEND and len(ticket.spent) < TRIES
        backends.append(
            [o for o in options if has_budget and _is_up(o) and o.server_model not in ticket.tried]
        )
    sound = [
        [o for o in options if o.server_model.breaker.allows(now) and o.server_model.host.breaker.allows(now)]
        for options in backends
    ]
    # A server that has been failing is still better than none.
    return sound if any(sound) else backends


def _is_up(candidate: Candidate) -> bool:
    config = candidate.server_model.host.config
    return config.up and not config.drain


def _tiers(ticket: Ticket, usable: list[list[Candidate]], floor: int) -> Choices:
    tiers = []
    first = min(
        (candidate.priority for options in ticket.plan.backends[:1] for candidate in options), default=0
    )
    for number, options in enumerate(usable):
        roomy = sorted((o for o in options if (o.context or floor) >= floor), key=lambda o: o.priority)
        for priority, group in groupby(roomy, key=lambda candidate: candidate.priority):
            by_host = {candidate.server_model.host: candidate for candidate in group}
            models = tuple({candidate.server_model.model: None for candidate in by_host.values()})
            tiers.append(Tier([*by_host.values()], by_host, models, number == 0 and priority == first))
    return Choices(tuple(tiers), frozenset(model for tier in tiers for model in tier.models))
