"""Decides when and where each request runs.

Every method is an event with its time, and returns the tickets that it decided: each has a lease or a denial.
A ticket with a lease must be given to `finish` or `retry`. So must those that the scheduler makes itself,
which are marked `background` and ask for a load call.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from corral_gateway.scheduling import learning, leases
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.choices import choices_for
from corral_gateway.scheduling.fairness import rank
from corral_gateway.scheduling.fleet import Host, ServerModel, drop_claim, set_claim
from corral_gateway.scheduling.loaded_models import LoadedModel, reconcile
from corral_gateway.scheduling.matching import TICK, Matcher
from corral_gateway.scheduling.placement import first_free
from corral_gateway.scheduling.prefix import NO_PREFIX
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Denial, Ending, Lease, Plan, Ticket, peer_ticket
from corral_gateway.scheduling.warming import score_warm

_MOST_REGRETTED = 4  # of a long queue, about as many as one more runner would take
_FORGET_CALLERS_AFTER = 60.0


class Scheduler(Matcher):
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
