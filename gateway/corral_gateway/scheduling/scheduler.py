"""Decides when and where each request runs.

Every method is an event with its time, and returns the tickets that it decided: each has a lease or a denial.
A ticket with a lease must be given to `finish` or `retry`. So must those that the scheduler makes itself,
which are marked `background` and ask for a load call.
"""

import heapq
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from corral_gateway.scheduling import leases
from corral_gateway.scheduling.choices import choices_for
from corral_gateway.scheduling.costs import Bid, work
from corral_gateway.scheduling.fairness import rank
from corral_gateway.scheduling.fleet import Claimant, Host, HostConfig, Model, Runner, ServerModel
from corral_gateway.scheduling.loaded_models import LoadedModel, reconcile
from corral_gateway.scheduling.placement import Search, agreed_host
from corral_gateway.scheduling.prefix import NO_PREFIX
from corral_gateway.scheduling.queues import Queues, WaitQueue, in_turn
from corral_gateway.scheduling.speed import SpeedEstimate, Timing
from corral_gateway.scheduling.ticket import (
    Candidate,
    Choices,
    Denial,
    Ending,
    Plan,
    Ticket,
    Tier,
    foreign_ticket,
)
from corral_gateway.scheduling.warming import bid_warm

TICK = 0.25  # how often `tick` is due while requests wait
MOST_CRASHES = 2
_LOOKAHEAD = 6
_FORGET_CALLERS_AFTER = 60.0
_arrival = attrgetter("arrived")


class Scheduler:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.queues = Queues()
        self._models: dict[str, Model] = {}
        self._epoch = 0
        self._reopen_at: list[float] = []  # a heap of the times at which breakers turn half open
        self._stranded: dict[WaitQueue, None] = {}  # those that found not even a slot to wait for
        self._decided: list[Ticket] = []
        self._stale = False

    # The pool

    def set_host(self, name: str, config: HostConfig) -> Host:
        """Takes effect at the next event; `replan` is one."""
        if (host := self.hosts.get(name)) is None:
            host = self.hosts[name] = Host(name, config)
        if config != host.config:
            if config.up and not host.config.up:
                host.breaker.succeeded()  # the probes saw it go and come back
            host.config, self._stale = config, True
            for runner in [*host.runners.values()]:
                if not (config.up or runner.busy):
                    runner.detach()
        return host

    def server_model(self, host: Host, weights: str, parallel: int) -> ServerModel:
        model = self._models.get(weights) or self._models.setdefault(weights, Model(weights))
        if (server_model := host.server_models.get(model)) is None:
            server_model = host.server_models[model] = ServerModel(
                host, model, SpeedEstimate(model.traits, host.traits)
            )
        server_model.parallel = parallel
        if runner := host.runners.get(model):
            runner.measure()
        return server_model

    def find_server_model(self, host_name: str, weights: str) -> ServerModel | None:
        host, model = self.hosts.get(host_name), self._models.get(weights)
        return host.server_models.get(model) if host and model else None

    def keep_only(self, names: Iterable[str], server_models: Iterable[ServerModel]) -> None:
        """Forgets the rest, but for what is still running."""
        kept_names, kept = set(names), set(server_models)
        for name, host in [*self.hosts.items()]:
            if name not in kept_names:
                self.set_host(name, HostConfig(up=False))
                if not host.running:
                    del self.hosts[name]
            host.server_models = {
                model: server_model
                for model, server_model in host.server_models.items()
                if server_model in kept or model in host.runners
            }
        self._models = {model.weights: model for host in self.hosts.values() for model in host.server_models}

    def replan(self, plan_for: Callable[[Ticket], Plan], now: float) -> list[Ticket]:
        """After a change of config: gives every waiting request its new plan."""
        for model in self._models.values():
            for share in model.shares.values():
                share.forget_idle(now - _FORGET_CALLERS_AFTER)
        self._reline(now, plan_for)
        return self._results(now)

    def observe(
        self, host: Host, seen: Mapping[ServerModel, LoadedModel], asked_at: float, now: float
    ) -> list[Ticket]:
        is_news = host.seen_at < host.changed_at <= asked_at
        self._stale |= reconcile(host, seen, asked_at, now)
        if is_news and not host.config.max_loaded and host.config.loads:  # a load may have waited for this
            self._review(now)
        return self._results(now)

    def warm(self, candidate: Candidate, now: float) -> list[Ticket]:
        """Loads the model there, if that is in nobody's way."""
        if bid := bid_warm(candidate, now):
            ticket = Ticket(Plan("", ((candidate,),)), NO_PREFIX, 0, 0, background=True, arrived=now)
            choices = choices_for(ticket, self._epoch, now)
            self._grant(ticket, bid, choices.tiers[0], choices, now)
        return self._results(now)

    # Requests

    def submit(self, ticket: Ticket, now: float) -> list[Ticket]:
        self._catch_up(now)
        ticket.arrived = now
        choices = choices_for(ticket, self._epoch, now)
        if choices.tiers:
            leases.recognise(ticket, choices.tiers[0].models[0], now)
            if ticket.affinity is not None:
                ticket.home = agreed_host(choices.tiers[0], ticket.affinity)
        self._enter(ticket, choices, now)
        while ticket in self.queues.by_ticket and (excess := self.queues.excess(ticket)):
            is_alone = self.queues.lengths[ticket.plan.queue_name] == 1
            if not (is_alone and self._start_anywhere(ticket, choices, now)):
                self._deny(excess, Denial.QUEUE_FULL)
        return self._results(now)

    def started(self, ticket: Ticket, now: float) -> None:
        """The first byte came."""
        if lease := ticket.lease:
            lease.first_byte = now
            leases.answered(lease, now)

    def finish(
        self, ticket: Ticket, ending: Ending, now: float, output: int = 0, timing: Timing | None = None
    ) -> list[Ticket]:
        """Ends a ticket in any state. Doing so again changes nothing."""
        self._leave(ticket)
        if runner := self._release(ticket, ending, now, output, timing):
            self._refill(runner, now)
        return self._results(now)

    def retry(self, ticket: Ticket, ending: Ending, now: float, timing: Timing | None = None) -> list[Ticket]:
        """Its server failed, so it takes its old place in the line for another. NEUTRAL rules out none."""
        runner = self._release(ticket, ending, now, 0, timing)
        assert runner is not None
        if ending is not Ending.NEUTRAL:
            ticket.tried += (runner.server_model,)
            ticket.spent += () if ending in (Ending.UNREACHABLE, Ending.UNFIT) else (runner.server_model,)
        ticket.crashes += ending is Ending.CRASHED
        self._catch_up(now)
        if ticket.crashes >= MOST_CRASHES:
            self._deny(ticket, Denial.UNAVAILABLE)
        else:
            self._enter(ticket, choices_for(ticket, self._epoch, now), now)
        self._refill(runner, now)
        return self._results(now)

    def deny(self, tickets: Iterable[Ticket], denial: Denial, now: float) -> list[Ticket]:
        """Denies those of the tickets that still wait."""
        for ticket in tickets:
            if ticket in self.queues.by_ticket:
                self._deny(ticket, denial)
        return self._results(now)

    def tick(self, now: float) -> list[Ticket]:
        self._catch_up(now)
        self._review(now)
        return self._results(now)

    # Other gateways. Each of their tickets must be given to `finish` too.

    def adopt(self, ticket: Ticket, candidate: Candidate, evicts: ServerModel | None, now: float) -> None:
        leases.adopt(ticket, candidate, evicts, now)

    def refuse(self, ticket: Ticket, now: float) -> tuple[Ticket, list[Ticket]]:
        """Its slot is taken, so it waits again. Also returns the ticket that stands in that slot."""
        stand_in = leases.hand_over(ticket)
        self._catch_up(now)
        if ticket.background:
            ticket.denial = Denial.UNAVAILABLE
        else:
            self._enter(ticket, choices_for(ticket, self._epoch, now), now)
        return stand_in, self._results(now)

    def claim_for_peer(self, server_model: ServerModel, since: float) -> Ticket:
        ticket, runner = foreign_ticket(), server_model.host.runners.get(server_model.model)
        ticket.arrived = since
        if runner is not None and (runner.claim is None or since < rank(runner.claim)):
            _claim(ticket, runner)
        return ticket

    # Decisions

    def _enter(self, ticket: Ticket, choices: Choices, now: float) -> None:
        if not choices.tiers:
            self._deny(ticket, Denial.UNAVAILABLE)
            return
        if not self.queues.all:  # the usual case, which needs no line
            search = Search(now)
            found = search.best(ticket, choices)
            if found and not found[0].wait:
                self._grant(ticket, *found, choices, now)
                self._load_spare(search, ticket, choices, now)
                return
        queue = self.queues.add(ticket, choices)
        if queue.length <= _LOOKAHEAD or ticket.tried:
            self._serve(self._rivals(queue), now)

    def _start_anywhere(self, ticket: Ticket, choices: Choices, now: float) -> bool:
        """For a request that may not wait for its best place: any free slot is better than a refusal."""
        for tier in choices.tiers:
            for host, candidate in tier.by_host.items():
                only = Tier([candidate], {host: candidate}, (candidate.server_model.model,), tier.preferred)
                found = Search(now).best(ticket, Choices((only,), choices.models))
                if found and not found[0].wait:
                    self._leave(ticket)
                    self._grant(ticket, found[0], tier, choices, now)
                    return True
        return False

    def _rivals(self, queue: WaitQueue) -> list[WaitQueue]:
        """The lines that want the same slots."""
        return [*self.queues.by_model[queue.model]]

    def _serve(self, queues: list[WaitQueue], now: float, freed: Runner | None = None) -> None:
        """Looks at the front of each line. With `freed`, stops once that runner is full again."""
        search, granted = Search(now), []
        fronts = {queue: queue.length for queue in queues}  # how many each has that were not looked at
        waiting = dict.fromkeys(queues, 0)
        enough: set[WaitQueue] = set()
        for ticket in in_turn(queues, enough):
            queue = self.queues.by_ticket[ticket]
            fronts[queue] -= 1
            found = search.best(
                ticket, queue.choices, fronts[queue] if waiting[queue] == _LOOKAHEAD - 1 else 0
            )
            if found and not found[0].wait:
                self._grant(ticket, *found, queue.choices, now)
                granted.append(ticket)
            else:
                waiting[queue] += 1
                if waiting[queue] == _LOOKAHEAD:
                    enough.add(queue)
                self._wait(ticket, queue, found and found[0], search)
            self._load_spare(search, ticket, queue.choices, now)
            if self._stale or (freed is not None and len(freed.busy) >= freed.parallel):
                break
        for ticket in granted:
            self._leave(ticket)

    def _wait(self, ticket: Ticket, queue: WaitQueue, bid: Bid | None, search: Search) -> None:
        victim = bid.victim if bid else None
        if victim is not ticket.claim:
            _drop_claim(ticket)
        if bid is None:
            if search.loads:
                self._stranded[queue] = None
        elif victim is not None:
            _claim(ticket, victim)
            search.loads = False
        elif bid.slot is None:
            search.loads = False
        else:
            search.booked[bid.slot] = bid.wait + work(ticket, bid.candidate.server_model, bid.cached)

    def _grant(self, ticket: Ticket, bid: Bid, tier: Tier, choices: Choices, now: float) -> None:
        _drop_claim(ticket)
        lease, first = leases.grant(ticket, bid, now), choices.tiers[0]
        if ticket.tried or not first.preferred:
            lease.reason = "failover"
        elif tier is not first:
            lease.reason = "overflow"
        self._stale |= leases.begin_trials(lease, now)
        self._decided.append(ticket)

    def _load_spare(self, search: Search, ticket: Ticket, choices: Choices, now: float) -> None:
        spare, search.spare = search.spare, None
        if spare is None or ticket.claim or (ticket.lease and ticket.lease.cold):
            return
        is_first_choice = choices.tiers[0].by_host.get(spare.candidate.server_model.host) is spare.candidate
        if is_first_choice and not (spare.victim and spare.victim.busy):
            self._grant(
                Ticket(ticket.plan, NO_PREFIX, 0, 0, background=True, arrived=now),
                spare,
                choices.tiers[0],
                choices,
                now,
            )

    def _release(
        self, ticket: Ticket, ending: Ending, now: float, output: int, timing: Timing | None
    ) -> Runner | None:
        lease, ticket.lease = ticket.lease, None
        if lease is None:
            return None
        if timing is not None:
            leases.learn(ticket, lease, output, timing, now)
        leases.release(ticket, lease, ending, now)
        if leases.blame(lease, ending, now):
            self._stale = True
            for breaker in (lease.runner.server_model.breaker, lease.runner.server_model.host.breaker):
                heapq.heappush(self._reopen_at, breaker.until)
        return lease.runner

    def _refill(self, runner: Runner, now: float) -> None:
        """Requests for the model that is loaded go first. A swap gets its turn when none of them may."""
        if not self.queues.all or self._catch_up(now):
            return
        if queues := self.queues.by_model.get(runner.server_model.model):
            self._serve([*queues], now, runner)
        if runner.busy:
            return
        self._stranded = {queue: None for queue in self._stranded if queue.length}
        needing_load = {*self._stranded}
        if runner.claim and (claiming := self.queues.by_ticket.get(runner.claim)):
            needing_load.add(claiming)
        for queue in heapq.nsmallest(2, needing_load, key=attrgetter("rank")):
            if queue.length and not runner.busy and not self._stale:
                self._stranded.pop(queue, None)
                self._serve([queue], now)

    def _review(self, now: float) -> None:
        self._stranded.clear()
        done: set[WaitQueue] = set()
        for queue in sorted(self.queues.all.values(), key=attrgetter("rank")):
            if queue.length and queue not in done and not self._stale:
                rivals = [rival for rival in self._rivals(queue) if rival not in done]
                done.update(rivals)
                self._serve(rivals, now)

    def _catch_up(self, now: float) -> bool:
        """Puts every waiting request in its right line, if where requests may go has changed."""
        while self._reopen_at and self._reopen_at[0] <= now:
            heapq.heappop(self._reopen_at)
            self._stale = True
        was_stale = self._stale
        while self._stale:
            self._reline(now, attrgetter("plan"))
        return was_stale

    def _reline(self, now: float, plan_for: Callable[[Ticket], Plan]) -> None:
        self._stale = False
        self._epoch += 1
        tickets = sorted(self.queues, key=_arrival)
        for ticket in tickets:
            self._leave(ticket)
        for ticket in tickets:
            ticket.plan = plan_for(ticket)
            choices = choices_for(ticket, self._epoch, now)
            if choices.tiers:
                self.queues.add(ticket, choices)
            else:
                self._deny(ticket, Denial.UNAVAILABLE)
        self._review(now)

    def _deny(self, ticket: Ticket, denial: Denial) -> None:
        self._leave(ticket)
        ticket.denial = denial
        self._decided.append(ticket)

    def _leave(self, ticket: Ticket) -> None:
        if ticket.claim is not None:
            _drop_claim(ticket)
        if ticket in self.queues.by_ticket:
            self.queues.remove(ticket)

    def _results(self, now: float) -> list[Ticket]:
        if self._stale:
            self._catch_up(now)
        decided, self._decided = self._decided, []
        return decided


def _claim(ticket: Ticket, runner: Runner) -> None:
    if runner.claim is not None:
        _drop_claim(runner.claim)
    runner.claim, ticket.claim = ticket, runner


def _drop_claim(ticket: Claimant) -> None:
    if ticket.claim is not None:
        ticket.claim.claim = None
        ticket.claim = None
