"""Finding the least costly place for a request. In a large pool it looks at a bounded sample."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Iterable

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.costs import (
    OUTPUT_WEIGHT,
    Reservations,
    ScoredCandidate,
    least_load_cost,
    score_load,
    score_loaded,
    work,
)
from corral_gateway.scheduling.eviction import preload_gain
from corral_gateway.scheduling.fleet import Host, Model, Runner
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Choices, Ticket, Tier

_SAMPLE = 8
_FULL_SAMPLE = 4
_CLOSE = 2.0  # a cost within this factor of another is nearly as good
# A place that is within this share of a load time of the ideal ends the search.
_GOOD_ENOUGH = 0.05


class Search:
    """One pass over the waiting requests, in order. Each that must wait reserves its slot."""

    __slots__ = ("_least_free", "_may_preload", "is_between", "may_load", "now", "preload", "reserved")

    def __init__(self, now: float) -> None:
        self.now = now
        self._may_preload = True
        self._least_free = math.inf  # the lowest cost of a place that is sure to start the request at once
        self.is_between = False  # the request has others waiting before and behind it
        self.reserved: Reservations = {}
        self.may_load = True  # false once a request waits to load: those behind it will share its runner
        # A load that no request should wait for, but that later ones will need.
        self.preload: ScoredCandidate | None = None

    def best(self, ticket: Ticket, choices: Choices, behind: int = 0) -> tuple[ScoredCandidate, Tier] | None:
        """The ticket's cheapest candidate, and its tier.

        `behind` counts the requests after this one that the search will not reach, whose wait it stands for.
        """
        found, until_overflow = None, ticket.plan.overflow_after - (self.now - ticket.arrived)
        for tier in choices.tiers:
            self._least_free = math.inf
            scored = self._best_in(ticket, tier, behind, found is not None or len(tier.candidates) > 1)
            # A trial cannot change its mind, so it is not made while a free place is nearly as good.
            if scored and scored.otherwise and self._least_free < _CLOSE * scored.cost:
                scored = scored.otherwise
            if scored is not None and (found is None or scored.cost < found[0].cost):
                found = scored, tier
            wait = found[0].wait if found else 0.0
            if wait <= until_overflow or (found and not wait):  # else it overflows to the next tier
                break
        return found

    def _cheaper(self, best: ScoredCandidate | None, scored: ScoredCandidate) -> ScoredCandidate:
        if not (scored.wait or scored.extra) and scored.cost < self._least_free:
            self._least_free = scored.cost
        return scored if best is None or scored.cost < best.cost else best

    def _best_in(self, ticket: Ticket, tier: Tier, behind: int, has_rivals: bool) -> ScoredCandidate | None:
        now, best, model = self.now, None, tier.models[0]
        backlog = behind / model.capacity if behind and model.slots else 0.0
        all_loaded = len(tier.candidates) <= _SAMPLE
        for candidate in tier.candidates if all_loaded else _loaded_sample(ticket, tier):
            runner = candidate.server_model.host.runners.get(candidate.server_model.model)
            if runner is None or not candidate.runs_on(runner, ticket.context):
                all_loaded = False
            elif scored := score_loaded(ticket, candidate, runner, now, self.reserved, backlog, has_rivals):
                best = self._cheaper(best, scored)
        if all_loaded or not self.may_load or (self.is_between and best and ticket.claim is None):
            return best
        if best is not None and best.candidate.server_model.host.config.loads:
            usual = model.speed_profile.values
            ideal = (ticket.tokens - best.cached) * usual[PROMPT]
            ideal += OUTPUT_WEIGHT * ticket.output * usual[OUTPUT]
            if best.cost - ideal < _GOOD_ENOUGH * usual[LOAD]:
                return best
        return self._with_loads(ticket, tier, best)

    def _with_loads(self, ticket: Ticket, tier: Tier, best: ScoredCandidate | None) -> ScoredCandidate | None:
        """The cheaper of `best` and any load. For its first request, a search also notes the best preload."""
        now, most_gained = self.now, 0.0
        may_preload, self._may_preload = self._may_preload and best is not None, False
        waiting_cost = best.cost if best and best.wait else 0.0
        for candidate in _load_sample(ticket, tier):
            server_model = candidate.server_model
            runner = server_model.host.runners.get(server_model.model)
            if runner is not None and candidate.runs_on(runner, ticket.context):
                continue
            is_preload = may_preload and runner is None and _takes_preloads(candidate, now)
            if not is_preload and best is not None and best.cost <= least_load_cost(server_model):
                continue
            # A claim that could move from one busy model to another might never come due.
            if (scored := score_load(ticket, candidate, now, may_wait=ticket.claim is None)) is None:
                continue
            best = self._cheaper(best, scored)
            if is_preload and (not scored.wait or _may_drain(scored.victim, server_model.model, now)):
                at_stake = max(waiting_cost - work(ticket, server_model, 0, OUTPUT_WEIGHT), 0.0)
                gained = preload_gain(server_model, scored.victim, scored.eviction_cost, at_stake, now)
                if gained > most_gained:
                    self.preload, most_gained = scored, gained
        return best


def first_free(ticket: Ticket, choices: Choices, now: float) -> tuple[ScoredCandidate, Tier] | None:
    """The first candidate that can start the request at once, whatever that costs, and its tier."""
    for tier in choices.tiers:
        for host, candidate in tier.by_host.items():
            only = Tier([candidate], {host: candidate}, (candidate.server_model.model,), tier.preferred)
            found = Search(now).best(ticket, Choices((only,), choices.models))
            if found and not found[0].wait:
                return found[0], tier
    return None


def rendezvous_host(tier: Tier, affinity: int) -> Host:
    """The host that every gateway picks for a conversation, by rendezvous hashing.

    The hash is of the conversation among the servers with the model loaded, and else of the model.
    """
    loaded = [
        candidate
        for candidate in tier.candidates
        if candidate.server_model.model in candidate.server_model.host.runners
    ]

    def weight(candidate: Candidate) -> bytes:
        server_model = candidate.server_model
        return hashlib.sha256(
            f"{server_model.host.name} {affinity if loaded else server_model.model.weights}".encode()
        ).digest()

    return max(loaded or tier.candidates, key=weight).server_model.host


def _takes_preloads(candidate: Candidate, now: float) -> bool:
    host, model = candidate.server_model.host, candidate.server_model.model
    is_free = host.config.loads and host.config.accepts_control and host.loading is None
    return is_free and model.slots > 0 and candidate.options_fit(now)


def _may_drain(victim: Runner | None, successor: Model, now: float) -> bool:
    """Whether a busy runner may be left to go idle: not a model's last, and one at a time for each model."""
    if victim is None or victim.claim is not None:
        return False
    model = victim.server_model.model
    return model.slots > victim.parallel and now >= max(model.draining_until, successor.draining_until)


def _loaded_sample(ticket: Ticket, tier: Tier) -> list[Candidate]:
    candidates = [
        tier.by_host[host] for host in (ticket.last_host, ticket.affinity_host) if host in tier.by_host
    ]
    for model in tier.models:
        free = _sample_runners(model.open, tier, _SAMPLE, rotate=True)
        # Those that filled first will be free first.
        candidates += free + _sample_runners(
            model.full, tier, max(_FULL_SAMPLE, _SAMPLE - len(free)), rotate=False
        )
    return candidates


def _sample_runners(
    runners: OrderedDict[Runner, None], tier: Tier, most: int, *, rotate: bool
) -> list[Candidate]:
    found = {}
    for runner in runners:
        if (
            candidate := tier.by_host.get(runner.server_model.host)
        ) and candidate.server_model is runner.server_model:
            found[runner] = candidate
            if len(found) == most:
                break
    if rotate and len(found) == most:
        for runner in found:
            runners.move_to_end(runner)
    return [*found.values()]


def _load_sample(ticket: Ticket, tier: Tier) -> Iterable[Candidate]:
    candidates = tier.candidates
    if len(candidates) <= _SAMPLE:
        return candidates
    start, tier.cursor = tier.cursor, (tier.cursor + _SAMPLE) % len(candidates)
    sample = [candidates[(start + step) % len(candidates)] for step in range(_SAMPLE)]
    if ticket.claim is not None and (claimed := tier.by_host.get(ticket.claim.server_model.host)):
        sample.append(claimed)
    return sample
