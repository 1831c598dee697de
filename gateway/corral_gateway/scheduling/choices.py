"""Which of a plan's options a request may use now, in tiers of preference."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import groupby

from corral_gateway.scheduling.fleet import Host, Model
from corral_gateway.scheduling.ticket import Option, Ticket

TRIES_PER_BACKEND = 3
TRIES = 6
# Digits, code and most scripts take more tokens than the estimate says, and a cut is silent.
TOKEN_MARGIN = 1.6
_SMALLEST_CONTEXT = 512
_MOST_BLIND_LOOKS = 3


@dataclass(slots=True, eq=False)
class Tier:
    options: list[Option]
    by_host: dict[Host, Option]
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


def may_be_cut_unseen(ticket: Ticket, option: Option) -> bool:
    """Whether a long prompt is bound for a context that nobody has seen yet, while there are others."""
    if ticket.tokens * TOKEN_MARGIN <= _SMALLEST_CONTEXT:
        return False
    return _can_be_measured(option) and sum(map(len, ticket.plan.backends)) > 1


def _can_be_measured(option: Option) -> bool:
    lane, config = option.lane, option.lane.host.config
    return option.context is None and config.loads and config.errands and lane.blind_looks < _MOST_BLIND_LOOKS


def _usable(ticket: Ticket, now: float) -> list[list[Option]]:
    backends = []
    for options in ticket.plan.backends:
        spent = sum(option.lane in ticket.spent for option in options)
        has_budget = spent < TRIES_PER_BACKEND and len(ticket.spent) < TRIES
        backends.append([o for o in options if has_budget and _is_up(o) and o.lane not in ticket.tried])
    sound = [
        [o for o in options if o.lane.breaker.allows(now) and o.lane.host.breaker.allows(now)]
        for options in backends
    ]
    # A server that has been failing is still better than none.
    return sound if any(sound) else backends


def _is_up(option: Option) -> bool:
    config = option.lane.host.config
    return config.up and not config.drain


def _tiers(ticket: Ticket, usable: list[list[Option]], floor: int) -> Choices:
    tiers = []
    first = min((option.priority for options in ticket.plan.backends[:1] for option in options), default=0)
    for number, options in enumerate(usable):
        roomy = sorted((o for o in options if (o.context or floor) >= floor), key=lambda o: o.priority)
        for priority, group in groupby(roomy, key=lambda option: option.priority):
            by_host = {option.lane.host: option for option in group}
            models = tuple({option.lane.model: None for option in by_host.values()})
            tiers.append(Tier([*by_host.values()], by_host, models, number == 0 and priority == first))
    return Choices(tuple(tiers), frozenset(model for tier in tiers for model in tier.models))
