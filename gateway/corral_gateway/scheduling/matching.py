"""Matches waiting requests to free slots. The events in `scheduler.py` say when."""

import heapq
from collections.abc import Callable
from operator import attrgetter

from corral_gateway.scheduling import learning, leases
from corral_gateway.scheduling.choices import choices_for, lacks_servers
from corral_gateway.scheduling.costs import ScoredCandidate, work
from corral_gateway.scheduling.fleet import Runner, drop_claim, set_claim
from corral_gateway.scheduling.placement import Search
from corral_gateway.scheduling.prefix import NO_PREFIX
from corral_gateway.scheduling.queues import Queues, WaitQueue, in_fair_order
from corral_gateway.scheduling.registry import Registry
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Choices, Denial, Ending, Lease, Plan, Ticket, Tier

TICK = 0.25  # how often `Scheduler.tick` is due while requests wait
_LOOKAHEAD = 6
_arrival = attrgetter("arrived")


class Matcher(Registry):
    """The queues, and the steps that start, move and deny their tickets."""

    def __init__(self) -> None:
        super().__init__()
        self.queues = Queues()
        self._epoch = 0
        self._reopen_at: list[float] = []  # a heap of the times at which breakers turn half open
        self._unschedulable: dict[WaitQueue, None] = {}  # queues with not even a slot to wait for
        self._decided: list[Ticket] = []

    def _schedule(self, ticket: Ticket, choices: Choices, now: float) -> None:
        """Starts the request at once if it can, and else queues it."""
        if not choices.tiers:
            self._park_or_deny(ticket)
            return
        if not self.queues.all:  # the usual case, which needs no queue
            search = Search(now)
            found = search.best(ticket, choices)
            if found and not found[0].wait:
                self._grant(ticket, *found, choices, now)
                self._preload(search, ticket, choices, now)
                return
        queue = self.queues.add(ticket, choices)
        if queue.length <= _LOOKAHEAD or ticket.tried or ticket.resumes or queue.is_first(ticket):
            self._serve(self._competing(queue), now)

    def _competing(self, queue: WaitQueue) -> list[WaitQueue]:
        """The queues that want the same slots as this one, itself included."""
        return [*self.queues.by_model[queue.model]]

    def _serve(self, queues: list[WaitQueue], now: float, freed: Runner | None = None) -> None:
        """Starts what it can from the front of each queue. With `freed`, stops once that is full again."""
        search, granted = Search(now), []
        unvisited = {queue: queue.length for queue in queues}  # requests in each queue
        waiting = dict.fromkeys(queues, 0)
        skipped: set[WaitQueue] = set()
        for ticket in in_fair_order(queues, skipped):
            queue = self.queues.by_ticket[ticket]
            unvisited[queue] -= 1
            behind = unvisited[queue] if waiting[queue] == _LOOKAHEAD - 1 else 0
            # If a load pays for any in between, it does for the first or the last too.
            search.is_between = 0 < waiting[queue] < _LOOKAHEAD - 1 and unvisited[queue] > 0
            found = search.best(ticket, queue.choices, behind)
            if found and not found[0].wait:
                self._grant(ticket, *found, queue.choices, now)
                granted.append(ticket)
            else:
                waiting[queue] += 1
                if waiting[queue] == _LOOKAHEAD:
                    skipped.add(queue)
                self._wait(ticket, queue, found and found[0], search)
            self._preload(search, ticket, queue.choices, now)
            if self._stale or (freed is not None and freed.is_full):
                break
        for ticket in granted:
            self._dequeue(ticket)

    def _wait(self, ticket: Ticket, queue: WaitQueue, scored: ScoredCandidate | None, search: Search) -> None:
        """Records what a request that cannot start waits for: a slot, or a runner to evict."""
        victim = scored.victim if scored else None
        if victim is not ticket.claim:
            drop_claim(ticket)
        if scored is None:
            if search.may_load:
                self._unschedulable[queue] = None
        elif victim is not None:
            set_claim(ticket, victim)
            search.may_load = False
        elif scored.slot is None:
            search.may_load = False
        else:
            seconds = work(ticket, scored.candidate.server_model, scored.cached)
            search.reserved[scored.slot] = scored.wait + seconds

    def _grant(
        self, ticket: Ticket, scored: ScoredCandidate, tier: Tier, choices: Choices, now: float
    ) -> None:
        drop_claim(ticket)
        lease, first = leases.grant(ticket, scored, now), choices.tiers[0]
        if ticket.tried or not first.preferred:
            lease.reason = "failover"
        elif tier is not first:
            lease.reason = "overflow"
        self._stale |= leases.begin_breaker_trials(lease, now)
        self._decided.append(ticket)

    def _preload(self, search: Search, ticket: Ticket, choices: Choices, now: float) -> None:
        """Starts the load that the search found worthwhile for later requests, if any."""
        preload, search.preload = search.preload, None
        if preload is None or ticket.claim or (ticket.lease and ticket.lease.cold):
            return
        first = choices.tiers[0]
        is_first_choice = first.by_host.get(preload.candidate.server_model.host) is preload.candidate
        if is_first_choice and (victim := preload.victim) and victim.busy:
            victim.drains_until = victim.server_model.model.draining_until = now + preload.wait + 2 * TICK
            preload.candidate.server_model.model.draining_until = victim.drains_until
        elif is_first_choice:
            load = Ticket(ticket.plan, NO_PREFIX, 0, 0, background=True, context=ticket.context, arrived=now)
            self._grant(load, preload, first, choices, now)

    def _release(
        self, ticket: Ticket, ending: Ending, now: float, output: int, timing: Timing | None
    ) -> Runner | None:
        lease, ticket.lease = ticket.lease, None
        if lease is None:
            return None
        learning.learn_slots(lease, timing, now)
        if timing is not None:
            learning.learn(ticket, lease, output, timing, now)
        leases.release(ticket, lease, ending, now)
        self._learn_from(lease, ending, now)
        return lease.runner

    def _learn_from(self, lease: Lease, ending: Ending, now: float) -> None:
        if ending is Ending.TOO_LARGE:
            self._stale = True
            heapq.heappush(self._reopen_at, leases.note_too_large(lease, self.hosts.values(), now))
        if leases.update_breakers(lease, ending, now):
            self._stale = True
            for breaker in (lease.runner.server_model.breaker, lease.runner.server_model.host.breaker):
                heapq.heappush(self._reopen_at, breaker.until)

    def _refill(self, runner: Runner, now: float) -> None:
        """Hands on a freed slot: first to requests for the loaded model, and else to a swap."""
        if not self.queues.all or self._requeue_if_stale(now):
            return
        if queues := self.queues.by_model.get(runner.server_model.model):
            self._serve([*queues], now, runner)
        if runner.busy:
            return
        self._unschedulable = {queue: None for queue in self._unschedulable if queue.length}
        needing_load = {*self._unschedulable}
        if runner.claim and (claiming := self.queues.by_ticket.get(runner.claim)):
            needing_load.add(claiming)
        for queue in heapq.nsmallest(2, needing_load, key=attrgetter("rank")):
            if queue.length and not runner.busy and not self._stale:
                self._unschedulable.pop(queue, None)
                self._serve([queue], now)

    def _serve_all(self, now: float) -> None:
        self._unschedulable.clear()
        done: set[WaitQueue] = set()
        for queue in sorted(self.queues.all.values(), key=attrgetter("rank")):
            if queue.length and queue not in done and not self._stale:
                competing = [other for other in self._competing(queue) if other not in done]
                done.update(competing)
                self._serve(competing, now)

    def _requeue_if_stale(self, now: float) -> bool:
        """Requeues all waiting requests if where they may go has changed, and says whether it had."""
        while self._reopen_at and self._reopen_at[0] <= now:
            heapq.heappop(self._reopen_at)
            self._stale = True
        was_stale = self._stale
        while self._stale:
            self._requeue_all(now, attrgetter("plan"))
        return was_stale

    def _requeue_all(self, now: float, plan_for: Callable[[Ticket], Plan]) -> None:
        self._stale = False
        self._epoch += 1
        tickets, parked = sorted(self.queues, key=_arrival), {*self.queues.parked}
        self.queues.clear()
        for ticket in tickets:
            drop_claim(ticket)
            ticket.plan = plan_for(ticket)
            choices = choices_for(ticket, self._epoch, now)
            if ticket in parked and not ticket.due:
                leases.note_arrival(ticket, choices, now)
            if choices.tiers:
                ticket.down_since = None
                self.queues.add(ticket, choices, in_order=False)
            else:
                self._park_or_deny(ticket)
        self.queues.sort()
        self._serve_all(now)

    def _park_or_deny(self, ticket: Ticket) -> None:
        if ticket.may_park and not ticket.tried and lacks_servers(ticket):
            self.queues.park(ticket)
        else:
            self._deny(ticket, Denial.UNAVAILABLE)

    def _deny(self, ticket: Ticket, denial: Denial) -> None:
        self._dequeue(ticket)
        ticket.denial = denial
        self._decided.append(ticket)

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket.claim is not None:
            drop_claim(ticket)
        if ticket in self.queues:
            self.queues.remove(ticket)

    def _results(self, now: float) -> list[Ticket]:
        if self._stale:
            self._requeue_if_stale(now)
        decided, self._decided = self._decided, []
        return decided
