"""Finding the least costly place for a request. In a large pool it looks at a bounded sample."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from corral_gateway.scheduling.costs import OUTPUT_WEIGHT, Bid, Bookings, bid_load, bid_loaded, gain
from corral_gateway.scheduling.fleet import Host, Runner
from corral_gateway.scheduling.speed import LOAD, OUTPUT, PROMPT
from corral_gateway.scheduling.ticket import Candidate, Choices, Ticket, Tier

_SAMPLE = 8
_FULL_SAMPLE = 4
# A place that is within this share of a load time of the ideal ends the search.
_GOOD_ENOUGH = 0.05
# A load ahead of need must save this many times its own length in waiting.
_SPARE_MARGIN = 4.0


class Search:
    """One look at the waiting requests, in turn. Each that waits books the slot that it waits for."""

    __slots__ = ("booked", "loads", "now", "spare")

    def __init__(self, now: float) -> None:
        self.now = now
        self.booked: Bookings = {}
        self.loads = True  # false once a request waits to load: those behind it will share its runner
        self.spare: Bid | None = None  # a load that no request should wait for, but that later ones will need

    def best(self, ticket: Ticket, choices: Choices, behind: int = 0) -> tuple[Bid, Tier] | None:
        """`behind` are the requests that this one stands for, because the search will not reach them."""
        found, patience = None, ticket.plan.overflow_after - (self.now - ticket.arrived)
        for tier in choices.tiers:
            bid = self._best_in(ticket, tier, behind)
            if bid is not None and (found is None or bid.cost < found[0].cost):
                found = bid, tier
            wait = found[0].wait if found else 0.0
            if wait <= patience or (found and not wait):  # else it overflows to the next tier
                break
        return found

    def _best_in(self, ticket: Ticket, tier: Tier, behind: int) -> Bid | None:
        now, best, model = self.now, None, tier.models[0]
        backlog = behind / model.capacity if behind and model.slots else 0.0
        all_loaded = len(tier.candidates) <= _SAMPLE
        for candidate in tier.candidates if all_loaded else _loaded_sample(ticket, tier):
            runner = candidate.server_model.host.runners.get(candidate.server_model.model)
            if runner is None or not candidate.runs_on(runner):
                all_loaded = False
            elif (bid := bid_loaded(ticket, candidate, runner, now, self.booked, backlog)) and (
                best is None or bid.cost < best.cost
            ):
                best = bid
        if all_loaded or not self.loads:
            return best
        if best is not None and best.candidate.server_model.host.config.loads:
            usual = model.traits.values
            ideal = (ticket.tokens - best.cached) * usual[PROMPT] + OUTPUT_WEIGHT * ticket.output * usual[
                OUTPUT
            ]
            if best.cost - ideal < _GOOD_ENOUGH * usual[LOAD]:
                return best
        return self._with_loads(ticket, tier, best)

    def _with_loads(self, ticket: Ticket, tier: Tier, best: Bid | None) -> Bid | None:
        now, has_runner, most_gained = self.now, best is not None, 0.0
        for candidate in _load_sample(ticket, tier):
            server_model = candidate.server_model
            runner = server_model.host.runners.get(server_model.model)
            if runner is not None and candidate.runs_on(runner):
                continue
            # A claim that could move from one busy model to another might never come due.
            if (bid := bid_load(ticket, candidate, now, may_wait=ticket.claim is None)) is None:
                continue
            if best is None or bid.cost < best.cost:
                best = bid
            if bid.victim is not None and bid.victim.server_model.warm:
                continue
            if (
                has_runner
                and runner is None
                and not bid.wait
                and server_model.model.slots
                and _takes_spare(candidate)
            ):
                gained = (
                    gain(server_model, bid.victim, now)
                    - bid.harm
                    - _SPARE_MARGIN * server_model.speed.seconds(LOAD)
                )
                if gained > most_gained:
                    self.spare, most_gained = bid, gained
        return best


def agreed_host(tier: Tier, affinity: int) -> Host:
    """The same on every gateway: by conversation among the servers with the model loaded, else by model."""
    loaded = [
        candidate
        for candidate in tier.candidates
        if candidate.server_model.model in candidate.server_model.host.runners
    ]

    def draw(candidate: Candidate) -> bytes:
        server_model = candidate.server_model
        return hashlib.sha256(
            f"{server_model.host.name} {affinity if loaded else server_model.model.weights}".encode()
        ).digest()

    return max(loaded or tier.candidates, key=draw).server_model.host


def _takes_spare(candidate: Candidate) -> bool:
    """Whether a spare load may go there: only if we know what it would evict, and it may fit."""
    if candidate.load_options == candidate.server_model.too_large:
        return False
    host = candidate.server_model.host
    is_known = host.room is not None or not host.runners
    return host.config.loads and host.config.accepts_control and host.loading is None and is_known


def _loaded_sample(ticket: Ticket, tier: Tier) -> list[Candidate]:
    candidates = [tier.by_host[host] for host in (ticket.last_host, ticket.home) if host in tier.by_host]
    for model in tier.models:
        free = _some(model.open, tier, _SAMPLE, rotate=True)
        # Those that filled first will be free first.
        candidates += free + _some(model.full, tier, max(_FULL_SAMPLE, _SAMPLE - len(free)), rotate=False)
    return candidates


def _some(runners: OrderedDict[Runner, None], tier: Tier, most: int, *, rotate: bool) -> list[Candidate]:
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
