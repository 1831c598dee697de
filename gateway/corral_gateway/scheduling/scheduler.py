"""Decides when and where each request runs.

Every method is an event with its time, and returns the tickets that it decided: each has a lease or a denial.
A ticket with a lease must be given to `finish` or `retry`. So must those that the scheduler makes itself,
which are marked `background` and ask for a load call.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from corral_gateway.scheduling import learning, leases
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.choices import choices_for, lacks_servers
from corral_gateway.scheduling.costs import ScoredCandidate, work
from corral_gateway.scheduling.fairness import rank
from corral_gateway.scheduling.fleet import Host, Runner, ServerModel, drop_claim, set_claim
from corral_gateway.scheduling.loaded_models import LoadedModel, reconcile
from corral_gateway.scheduling.placement import Search, first_free
from corral_gateway.scheduling.prefix import NO_PREFIX
from corral_gateway.scheduling.queues import Queues, WaitQueue, in_fair_order
from corral_gateway.scheduling.registry import Registry
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Choices, Denial, Ending, Lease, Plan, Ticket, Tier, peer_ticket
from corral_gateway.scheduling.warming import score_warm

TICK = 0.25  # how often `tick` is due while requests wait
_LOOKAHEAD = 6
_MOST_REGRETTED = 4  # of a long queue, about as many as one more runner would take
_FORGET_CALLERS_AFTER = 60.0
_arrival = attrgetter("arrived")


class Scheduler(Registry):
    def __init__(self) -> None:
        super().__init__()
        self.queues = Queues()
        self._epoch = 0
        self._reopen_at: list[float] = []  # a heap of the times at which breakers turn half open
        self._unschedulable: dict[WaitQueue, None] = {}  # queues with not even a slot to wait for
        self._decided: list[Ticket] = []

    # The pool

    def replan(self, plan_for: Callable[[Ticket], Plan], now: float) -> list[Ticket]:
        """Gives every waiting request its new plan, after a change of config."""
        for model in self._models.values():
            for level in model.levels.values():
                level.forget_idle(now - _FORGET_CALLERS_AFTER)
        self._requeue_all(now, plan_for)
        return self._results(now)

    def observe(
        self, host: Host, seen: Mapping[ServerModel, LoadedModel], asked_at: float, now: float
    ) -> list[Ticket]:
        """Takes a probe's list of the models that a server has loaded."""
        follows_load = host.seen_at < host.changed_at <= asked_at
        self._stale |= reconcile(host, seen, asked_at, now)
        if follows_load and not host.config.max_loaded and host.config.loads:
            self._serve_all(now)  # another load may have waited for this probe
        return self._results(now)

    def unloaded(self, server_model: ServerModel, now: float) -> None:
        """Notes that a client has unloaded the model."""
        if runner := server_model.host.runners.get(server_model.model):
            runner.unloads = True
            if not runner.busy:
                runner.detach()
                server_model.host.changed_at = now

    def warm(self, candidate: Candidate, now: float) -> list[Ticket]:
        """Loads the model there, if that is in nobody's way."""
        if scored := score_warm(candidate, now):
            ticket = Ticket(Plan("", ((candidate,),)), NO_PREFIX, 0, 0, background=True, arrived=now)
            choices = choices_for(ticket, self._epoch, now)
            self._grant(ticket, scored, choices.tiers[0], choices, now)
        return self._results(now)

    # Requests

    def submit(self, ticket: Ticket, now: float) -> list[Ticket]:
        """Takes a new request, which starts, waits or is denied."""
        self._requeue_if_stale(now)
        ticket.arrived = now
        choices = choices_for(ticket, self._epoch, now)
        leases.note_arrival(ticket, choices, now)
        self._schedule(ticket, choices, now)
        while ticket in self.queues and (excess := self.queues.excess(ticket)):
            is_alone = self.queues.lengths[ticket.plan.queue_name] == 1
            if is_alone and (found := first_free(ticket, choices, now)):  # it may not wait for a better slot
                self._dequeue(ticket)
                self._grant(ticket, *found, choices, now)
            else:
                self._deny(excess, Denial.QUEUE_FULL)
        return self._results(now)

    def started(self, ticket: Ticket, now: float, *, answers: bool = True) -> None:
        """Notes that the ticket's model is loaded, and with `answers` that its first byte has come."""
        if lease := ticket.lease:
            lease.first_byte = now if answers else None
            lease.slot.first_byte = now if answers else math.inf
            leases.confirm_loaded(lease, now)

    def finish(
        self, ticket: Ticket, ending: Ending, now: float, output: int = 0, timing: Timing | None = None
    ) -> list[Ticket]:
        """Ends a ticket in any state. Doing so again changes nothing."""
        self._dequeue(ticket)
        if runner := self._release(ticket, ending, now, output, timing):
            self._refill(runner, now)
        return self._results(now)

    def retry(self, ticket: Ticket, ending: Ending, now: float, timing: Timing | None = None) -> list[Ticket]:
        """Queues a failed request again, in its old place, for another server. NEUTRAL rules out none."""
        # A server whose memory is too small for a grown context may still serve a smaller one.
        may_return = ending is Ending.TOO_LARGE and ticket.lease and not ticket.lease.candidate.costly_options
        if (lease := ticket.lease) and lease.extra and lease.charge:  # it may never have had a slot
            lease.charge.settle(0.0)
            lease.charge = None
        runner = self._release(ticket, ending, now, 0, timing)
        assert runner is not None
        if ending is not Ending.NEUTRAL and not may_return:
            ticket.tried += (runner.server_model,)
            if ending not in (Ending.UNREACHABLE, Ending.UNFIT):
                ticket.counted_tries += (runner.server_model,)
        self._requeue_if_stale(now)
        self._schedule(ticket, choices_for(ticket, self._epoch, now), now)
        self._refill(runner, now)
        return self._results(now)

    def resubmit(self, ticket: Ticket, now: float) -> list[Ticket]:
        """Queues a denied request again, in its old place, also for the servers that have failed it."""
        ticket.denial, ticket.tried, ticket.counted_tries = None, (), ()
        self._requeue_if_stale(now)
        self._schedule(ticket, choices_for(ticket, self._epoch, now), now)
        return self._results(now)

    def judge(self, lease: Lease, ending: Ending, now: float) -> list[Ticket]:
        """Takes what a check has shown about the server of a lease whose ending was unconfirmed."""
        self._learn_from(lease, ending, now)
        return self._results(now)

    def deny(self, tickets: Iterable[Ticket], denial: Denial, now: float) -> list[Ticket]:
        """Denies those of the tickets that still wait."""
        for ticket in tickets:
            if ticket in self.queues:
                self._deny(ticket, denial)
        return self._results(now)

    def tick(self, now: float) -> list[Ticket]:
        """Looks at all waiting requests again, as their costs change with time."""
        self._requeue_if_stale(now)
        runners = [runner for host in self.hosts.values() for runner in host.runners.values()]
        for runner in runners:
            if runner.server_model.slots.trials:
                learning.count_streams(runner, now)
        for model in self.queues.by_model:
            if any(runner.loading_since is None for runner in model.full):
                model.regret.add(TICK * min(model.waiting, _MOST_REGRETTED), now - TICK)
        self._serve_all(now)
        # A request that is past the lookahead never takes the idle runner it claimed, and blocks all others.
        for runner in runners:
            if runner.claim is not None and not runner.busy and runner.claim in self.queues.by_ticket:
                drop_claim(runner.claim)
        return self._results(now)

    # Other gateways. Each of their tickets must be given to `finish` too.

    def adopt(
        self,
        ticket: Ticket,
        candidate: Candidate,
        evicts: ServerModel | None,
        now: float,
        slots: int = 1,
        *,
        extra: bool = False,
    ) -> None:
        """Records a request that another gateway is running. `slots` is how many that one has seen there."""
        learning.take_peers_slots(candidate.server_model, slots)
        leases.adopt(ticket, candidate, evicts, now, extra=extra)

    def yield_to_peer(self, ticket: Ticket, now: float) -> tuple[Ticket, list[Ticket]]:
        """Queues a request again, as another gateway has taken its slot.

        Returns a placeholder ticket that occupies the slot, and the decided tickets.
        """
        placeholder = leases.transfer_to_peer(ticket)
        self._requeue_if_stale(now)
        if ticket.background:
            ticket.denial = Denial.UNAVAILABLE
        else:
            self._schedule(ticket, choices_for(ticket, self._epoch, now), now)
        return placeholder, self._results(now)

    def claim_for_peer(self, server_model: ServerModel, since: float) -> Ticket:
        """Claims a runner for another gateway's swap, unless an older claim holds it."""
        ticket, runner = peer_ticket(), server_model.host.runners.get(server_model.model)
        ticket.arrived = since
        if runner is not None and (runner.claim is None or since < rank(runner.claim)):
            set_claim(ticket, runner)
        return ticket

    # Decisions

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
        for ticket in tickets:
            self._dequeue(ticket)
        for ticket in tickets:
            ticket.plan = plan_for(ticket)
            choices = choices_for(ticket, self._epoch, now)
            if ticket in parked and not ticket.due:
                leases.note_arrival(ticket, choices, now)
            if choices.tiers:
                ticket.down_since = None
                self.queues.add(ticket, choices)
            else:
                self._park_or_deny(ticket)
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
