"""Counts the jobs that want each endpoint that scales, for the operator's report."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

from corral_gateway.inference.plans import JobTicket, TargetCandidate, candidate_of, may_use
from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.slot_count import SlotCount
from corral_gateway.scheduling.ticket import Plan
from corral_pool.report import Demand
from corral_pool.snapshot import Backend

_PAUSE = 0.2  # between two counts, each of which looks at every open job


class DemandMeter:
    """Follows the tickets of clients' jobs, from their submission to their end."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._tickets: dict[JobTicket, None] = {}
        self._used_at: dict[str, float] = {}  # by endpoint
        self._reported: dict[str, Demand] = {}
        self._arrived = asyncio.Event()
        self._counted_at = -math.inf

    def add(self, ticket: JobTicket) -> None:
        self._tickets[ticket] = None
        if ticket.served_model.scalable:
            self._arrived.set()

    def remove(self, ticket: JobTicket) -> None:
        """Call it while the ticket still has its lease. Doing so again changes nothing."""
        if ticket.served_model.scalable and ticket in self._tickets:
            now = monotonic()
            for target in self._wanted(ticket, now):
                self._used_at[target.server.endpoint.name] = now
        self._tickets.pop(ticket, None)

    def report(self) -> dict[str, Demand]:
        """The demand now, against which `rise` compares."""
        self._reported = self._count(monotonic())
        return self._reported

    def idle_seconds(self) -> dict[str, float]:
        """For each endpoint that scales: how long no request has wanted it. This is no report."""
        return {name: _idle(demand) for name, demand in self._count(monotonic()).items()}

    async def rise(self, seconds: float) -> None:
        """Waits until there is more demand than was last reported, or for this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await asyncio.sleep(self._counted_at + _PAUSE - monotonic())
                    self._arrived.clear()
                    self._counted_at = monotonic()
                    if self._has_risen(self._count(self._counted_at)):
                        return
                    await self._arrived.wait()

    def _has_risen(self, demands: dict[str, Demand]) -> bool:
        for endpoint in self._inventory.snapshot.endpoints if self._inventory.snapshot else ():
            if endpoint.scale:
                before, after = self._reported.get(endpoint.name, Demand()), demands[endpoint.name]
                is_woken = _idle(after) < endpoint.scale.down_after <= _idle(before)
                if is_woken or after.waiting > before.waiting:
                    return True
        return False

    def _count(self, now: float) -> dict[str, Demand]:
        endpoints = self._inventory.snapshot.endpoints if self._inventory.snapshot else ()
        demands = {endpoint.name: Demand() for endpoint in endpoints if endpoint.scale}
        self._used_at = {name: at for name, at in self._used_at.items() if name in demands}
        # Tickets that are alike want the same, so a long queue costs one look for each kind.
        kinds: defaultdict[object, list[JobTicket]] = defaultdict(list)
        for ticket in self._tickets if demands else ():
            place = ticket.lease.candidate if ticket.lease else _overflows(ticket, now)
            kinds[ticket.plan, place].append(ticket)
        shares: defaultdict[tuple[str, str], float] = defaultdict(float)  # servers, by endpoint and model
        for tickets in kinds.values():
            first = tickets[0]
            for target in self._wanted(first, now):
                name = target.server.endpoint.name
                if name not in demands:
                    continue
                self._used_at[name] = now
                if first.lease is None:
                    demands[name].waiting += len(tickets)
                elif target is candidate_of(first.lease).target:
                    demands[name].running += len(tickets)
                else:
                    continue
                if slots := _slots(first.plan, name):
                    most = max(s.declared or s.seen for s in slots)
                    shares[name, target.model.weights] += len(tickets) / most
                    demands[name].may_have_more_slots |= all(s.is_learned and not s.is_limit for s in slots)
        for name, demand in demands.items():
            demand.idle_seconds = now - self._used_at[name] if name in self._used_at else None
        # Each model has slots of its own, so the busiest says how many servers they all need.
        for (name, _), share in sorted(shares.items(), key=lambda item: item[1]):
            demand = demands[name]
            demand.slots = math.ceil(round((demand.running + demand.waiting) / share, 6))
        return demands

    def _wanted(self, ticket: JobTicket, now: float) -> Iterator[Target]:
        """Where a job runs, and the places that it could not have. Or the one place that it waits for."""
        options = [target for target in ticket.served_model.scalable if may_use(ticket, target)]
        if ticket.lease is not None:
            own = candidate_of(ticket.lease).target
            yield own
            yield from [target for target in options if target.rank < own.rank][:1]
            yield from [t for t in options if _misses_share(ticket.served_model, t.backend, own.backend)][:1]
            return
        ranks = [
            t.rank for t in ticket.served_model.targets if t.server.takes_requests and may_use(ticket, t)
        ]
        if ranks and not _overflows(ticket, now):  # then it would not go to a less preferred server yet
            options = [target for target in options if target.rank <= min(ranks)]
        yield from ([*filter(self._can_grow, options)] or options)[:1]

    def _can_grow(self, target: Target) -> bool:
        endpoint = target.server.endpoint
        serving = sum(server.takes_requests for server in self._inventory.servers_of(endpoint))
        return endpoint.scale is not None and serving < endpoint.scale.max


def _overflows(ticket: JobTicket, now: float) -> bool:
    return now - ticket.arrived >= ticket.plan.overflow_after


def _idle(demand: Demand) -> float:
    return math.inf if demand.idle_seconds is None else demand.idle_seconds


def _slots(plan: Plan, endpoint: str) -> list[SlotCount]:
    """The slots that each of the endpoint's servers has for the plan's jobs."""
    return [
        candidate.server_model.slots
        for candidates in plan.backends
        for candidate in candidates
        if isinstance(candidate, TargetCandidate) and candidate.target.server.endpoint.name == endpoint
    ]


def _misses_share(served_model: ServedModel, backend: Backend, used: Backend) -> bool:
    """Whether a backend would share the requests with the one that was used, if it had a server."""
    if backend.priority != used.priority or backend == used:
        return False
    return not any(t.backend == backend and t.server.takes_requests for t in served_model.targets)
