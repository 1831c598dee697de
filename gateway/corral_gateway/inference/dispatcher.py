"""Runs the scheduler on the event loop: feeds it events, and wakes the jobs that it decides."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from zlib import crc32

from corral_gateway.access.body_budget import BodyBudget, HeldBody
from corral_gateway.inference import fit
from corral_gateway.inference.endpoint_demand import DemandMeter
from corral_gateway.inference.job import Job
from corral_gateway.inference.metering import longest_answer
from corral_gateway.inference.outage import Wait, wait_of
from corral_gateway.inference.plans import JobTicket, Plans, TargetCandidate, candidate_of
from corral_gateway.inference.routing import answer_source, needs_draw, opening
from corral_gateway.inventory.catalog import UNLISTED, ServedModel, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import NOT_READY, LiveServer
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.choices import most_context, preferred
from corral_gateway.scheduling.fleet import Host
from corral_gateway.scheduling.matching import TICK
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Denial, Ending, Lease, Plan, Ticket
from corral_gateway.sharing.local import LocalCoordinator

_NO_PLAN = Plan("", ())
_PROBE_WAIT = 0.5  # a newer Ollama's /api/ps can block while another model loads


class Dispatcher:
    def __init__(
        self, inventory: Inventory, scheduler: Scheduler, coordinator: LocalCoordinator, budget: BodyBudget
    ) -> None:
        self.scheduler = scheduler
        self.demand = DemandMeter(inventory)
        # Told of each load that we caused, and whether it grew the context.
        self.on_load: Callable[[Target, bool], None] = lambda target, grown: None
        # The warmer's: a load that the scheduler has placed, a host gone, and a probe of a warm model's host.
        self.on_placed_load: Callable[[Ticket], None] = lambda ticket: self.finish(ticket, Ending.NEUTRAL)
        self.on_host_down: Callable[[Host], None] = lambda host: None
        self.on_warm_seen: Callable[[TargetCandidate, float], None] = lambda candidate, now: None
        self._coordinator = coordinator
        self._inventory = inventory
        self._budget = budget
        self._plans = Plans(inventory, scheduler, coordinator)
        self._outdated = True
        # The tickets whose lease the other replicas are confirming, which may yet go back. True once revoked.
        self._confirming: dict[JobTicket, bool] = {}
        self._timer: asyncio.TimerHandle | None = None
        inventory.on_change = self._changed
        coordinator.on_split, coordinator.on_decided = self._replan, self._wake
        coordinator.on_peer_loads = lambda hosts: self._probe(lambda host: host in hosts)

    def ticket_for(self, job: Job) -> JobTicket:
        prompt, embeds, caller = job.request.prompt, job.operation.embeds, job.caller
        load_options, max_output = job.operation.requirements(job.request)
        tokens, max_output = job.request.tokens, max_output if prompt and not embeds else 0
        ticket = JobTicket(
            _NO_PLAN,
            Prefix(b"" if embeds else prompt),
            tokens,
            max_output,
            caller.account,
            caller.priority,
            crc32(opening(job.request)) if self._coordinator.split > 1 and not embeds else None,
            person=caller.user,
            streams=job.request.stream,
            may_park=job.placed is None,
            job=job,
            served_model=job.served_model,
            load_options=load_options,
        )
        ticket.context = fit.with_answer(job.request.context_tokens, longest_answer(ticket))
        if job.part is not None:
            ticket.source, ticket.tokens_after = job.part.source, job.part.tokens_after
        return ticket

    def preferred(self, ticket: JobTicket) -> list[Candidate]:
        """Gives a ticket that is not queued its current plan, and returns the best tier that it may use."""
        self._update_plan(ticket)
        return preferred(ticket, monotonic())

    def submit(self, ticket: JobTicket) -> None:
        """Asks for a slot. The ticket must be given to `finish`, whatever happens."""
        if (placed := ticket.job.placed) is not None:
            ticket.background, ticket.lease, placed.lease = True, placed.lease, None
            return
        if self._outdated:
            self._replan()
        # A batch's part, or a job that waited for its key's turn, may begin long after its model was found.
        is_late = ticket.source or ticket.waited
        ticket.plan = self._current_plan(ticket) if is_late else self._plans.plan_for(ticket)
        self.demand.add(ticket)
        self._wake(self.scheduler.submit(ticket, monotonic()))

    async def lease(self, ticket: JobTicket) -> Lease | None:
        """Waits for a slot that the other replicas agree to. None if the ticket is denied."""
        while True:
            await self._decision(ticket)
            if (lease := ticket.lease) is None:
                return None
            was_parked, ticket.awaited = bool(ticket.awaited), ""
            if was_parked and candidate_of(lease).target.model.lacks_details:
                # A server lists a model before it has described it, and the request is written by that.
                self._update_plan(ticket)
                await self._inventory.details([ticket.served_model])
                self.retry(ticket, Ending.NEUTRAL)
                continue
            self._confirming[ticket] = False
            try:
                if await self._coordinator.confirm(ticket):
                    return lease
            finally:
                was_revoked = self._confirming.pop(ticket)
            if was_revoked:
                self._deny([ticket], Denial.REVOKED)

    def started(self, ticket: Ticket, now: float) -> None:
        """Notes that the server's first byte has come."""
        self.scheduler.started(ticket, now)
        self._probe_after_load(ticket)

    def loaded(self, ticket: Ticket) -> None:
        """Notes that the ticket's model is loaded, which a reply proves even if it is of no use."""
        self.scheduler.started(ticket, monotonic(), answers=False)
        self._probe_after_load(ticket)

    def unloaded(self, target: Target) -> None:
        """Notes that the server is being told to unload the model."""
        if server_model := self.scheduler.find_server_model(target.server.host_name, target.model.weights):
            self.scheduler.unloaded(server_model, monotonic())

    async def see_context(self, ticket: JobTicket) -> int | None:
        """Notes that the ticket's model is loaded, and returns its context. Only a probe shows a default."""
        lease = ticket.lease
        assert lease is not None
        is_unseen = fit.is_default_unseen(ticket, lease) or (
            lease.context is None and lease.candidate.can_be_measured
        )
        self.loaded(ticket)
        if is_unseen:
            if watcher := self._inventory.watcher_of(candidate_of(lease).target.server):
                await asyncio.wait([watcher.probe_now(listing=False)], timeout=_PROBE_WAIT)
            lease.candidate.server_model.contexts.failed_probes += lease.runner.context is None
        return lease.context

    def judge(self, lease: Lease, ending: Ending) -> None:
        """Passes on what a check has shown about the lease's server."""
        self._wake(self.scheduler.judge(lease, ending, monotonic()))

    def retry(self, ticket: JobTicket, ending: Ending, timing: Timing | None = None) -> None:
        """Gives the ticket's slot back, and asks for another."""
        self._update_plan(ticket)
        self._coordinator.release(ticket, ending, 0, timing)
        self._wake(self.scheduler.retry(ticket, ending, monotonic(), timing))

    def keep_to(self, ticket: JobTicket, target: Target) -> None:
        """Leaves the ticket only the servers that could go on with an answer that began on this target."""
        ticket.source = ticket.source or answer_source(target)
        self._update_plan(ticket)

    def resubmit(self, ticket: JobTicket) -> None:
        """Asks once more for a slot, on any of its servers, for a ticket that was denied one."""
        self._update_plan(ticket)
        self._wake(self.scheduler.resubmit(ticket, monotonic()))

    def finish(self, ticket: Ticket, ending: Ending, output: int = 0, timing: Timing | None = None) -> None:
        """Ends a ticket in any state."""
        if (lease := ticket.lease) is not None and lease.cold and lease.first_byte is None:
            self._probe_after_load(ticket)
        if isinstance(ticket, JobTicket):
            self.demand.remove(ticket)
        self._coordinator.release(ticket, ending, output, timing)
        self._wake(self.scheduler.finish(ticket, ending, monotonic(), output, timing))

    def revoke(self, is_revoked: Callable[[Job], bool]) -> None:
        """Denies the waiting jobs that `is_revoked` picks."""
        for ticket in self._confirming:
            self._confirming[ticket] |= is_revoked(ticket.job)
        self._deny([ticket for ticket in self.waiting() if is_revoked(ticket.job)], Denial.REVOKED)

    def waiting(self) -> Iterator[JobTicket]:
        return (ticket for ticket in self.scheduler.queues if isinstance(ticket, JobTicket))

    def context_of(self, served_model: ServedModel, *, fallbacks: bool = True) -> int | None:
        """The most context that a client of this name can have, if that is known."""
        if self._outdated:
            self._replan()
        plans, backends = self._plans, served_model.choices
        if not backends:  # a placeholder must not become one of the scheduler's hosts
            plans = Plans(self._inventory, Scheduler(), self._coordinator)
            backends = (served_model.described_by,)
        up = [found for targets in backends if (found := [t for t in targets if t.server.health == "up"])]
        stated = served_model.route.context_length if served_model.route else None
        sizes = (
            plans.plain_candidate(target).context_to_report(stated)
            for targets in (up or backends)[: None if fallbacks else 1]
            for target in targets
        )
        return max(filter(None, sizes), default=None)

    def most_context(self, ticket: JobTicket, *, elsewhere: bool) -> int:
        """The largest context that the ticket can still get, perhaps only on servers besides its own."""
        besides = ticket.lease.candidate.server_model if elsewhere and ticket.lease else None
        return most_context(ticket, monotonic(), besides)

    def degraded(self, server: LiveServer) -> str:
        """Why a server that passes its probes is avoided; empty if it is not."""
        host, now = self.scheduler.hosts.get(server.host_name), monotonic()
        if host is None or server.health != "up":
            return ""
        if server.is_last_resort:
            return NOT_READY
        if host.breaker.state(now) != "closed":
            return "its requests fail"
        failing = {
            m.weights for m, on_host in host.server_models.items() if on_host.breaker.state(now) != "closed"
        }
        names = sorted(model.listed for model in server.models.values() if model.weights in failing)
        return f"its requests for {', '.join(names[:5] or [UNLISTED])} fail" if failing else ""

    async def _decision(self, ticket: JobTicket) -> None:
        """Waits until the ticket has a lease or a denial. Its body counts against the budget meanwhile."""
        if ticket in self.scheduler.queues.parked:
            self._review([ticket])
        if ticket.lease is not None or ticket.denial is not None:
            return
        began, ticket.decided = monotonic(), asyncio.get_running_loop().create_future()
        body = HeldBody(ticket.caller, ticket.arrived, lambda: self._deny([ticket], Denial.QUEUE_FULL))
        self._keep_ticking()
        try:
            with self._budget.waiting(body, ticket.job.size, began):
                await ticket.decided
        finally:
            ticket.waited += monotonic() - began

    def _review(self, parked: Iterable[Ticket]) -> None:
        """Denies the parked tickets that have nothing to wait for, or have waited long enough."""
        now, overdue = monotonic(), []
        waits: dict[Plan, Wait | None] = {}
        for ticket in parked:
            assert isinstance(ticket, JobTicket)
            if ticket.plan not in waits:
                waits[ticket.plan] = wait_of(ticket, self._inventory)
            if (wait := waits[ticket.plan]) is not None and wait.seconds:
                ticket.awaited = wait.what
                ticket.down_since = None if wait.seconds == math.inf else ticket.down_since or now
            if wait is None or now - (ticket.down_since or now) >= wait.seconds:
                overdue.append(ticket)
        for server in {server for wait in waits.values() if wait for server in wait.servers}:
            if watcher := self._inventory.watcher_of(server):
                watcher.probe_now()
        self._deny(overdue, Denial.UNAVAILABLE)

    def _deny(self, tickets: Iterable[Ticket], denial: Denial) -> None:
        self._wake(self.scheduler.deny(tickets, denial, monotonic()))

    def _changed(self, server: LiveServer | None, models_changed: bool) -> None:
        # Rebuilding waits for a request or a tick, as a starting pool changes with every model that is shown.
        self._outdated |= models_changed
        if server is None:
            self._replan()
        elif (watcher := self._inventory.watcher_of(server)) and watcher.server is server:
            if self._outdated and self.scheduler.queues.parked and server.health == "up":
                self._replan()  # or they would go by what a server had before it went down
            now, host = monotonic(), self._plans.host(server)
            if not host.config.up:
                self.on_host_down(host)
            # Each endpoint that has the server probes it, and the latest answer counts.
            seen = max(self._inventory.listings_of(server), key=lambda each: each.loaded_at)
            self._wake(
                self.scheduler.observe(host, self._plans.loaded_models(seen, now), seen.loaded_at, now)
            )
            if not models_changed and any(runner.is_unneeded for runner in host.runners.values()):
                for candidate in self._plans.oversized(server):
                    self._wake(self.scheduler.warm(candidate, now))
            if not models_changed and any(model.warm for model in server.endpoint.models):
                self._keep_warm(server, now)

    def _keep_warm(self, server: LiveServer, now: float) -> None:
        if self._outdated:
            self._replan()
        for candidate in self._plans.warm.get(server.title, ()):
            self.on_warm_seen(candidate, now)
            self._wake(self.scheduler.warm(candidate, now))

    def _replan(self) -> None:
        self._outdated = False
        self._plans.rebuild()
        for ticket in self._confirming:
            ticket.plan = self._current_plan(ticket)
        self._wake(self.scheduler.replan(partial(self._next_plan, {}), monotonic()))

    def _next_plan(self, known: dict[tuple[Plan, str], tuple[ServedModel, Plan]], ticket: Ticket) -> Plan:
        """Like `_current_plan`, but once for all who had one plan and ask for one name."""
        if not isinstance(ticket, JobTicket):
            return ticket.plan
        key, before = (ticket.plan, ticket.job.request.model), ticket.served_model
        if key in known:
            ticket.served_model, plan = known[key]
            return plan
        plan = self._current_plan(ticket)
        if ticket.served_model is before or not needs_draw(ticket.served_model):
            known[key] = ticket.served_model, plan
        return plan

    def _update_plan(self, ticket: JobTicket) -> None:
        if self._outdated:
            self._replan()
        ticket.plan = self._current_plan(ticket)

    def _current_plan(self, ticket: Ticket) -> Plan:
        if ticket.background or not isinstance(ticket, JobTicket):
            return ticket.plan
        if ticket.served_model.name != UNLISTED:
            served_model = self._inventory.lookup(ticket.job.request.model)
            ticket.served_model = served_model or ServedModel(ticket.served_model.name, None, ())
        return self._plans.plan_for(ticket)

    def _wake(self, decided: Iterable[Ticket]) -> None:
        for ticket in decided:
            if not isinstance(ticket, JobTicket):
                self.on_placed_load(ticket)
            elif ticket.decided is not None and not ticket.decided.done():
                ticket.decided.set_result(None)

    def _keep_ticking(self) -> None:
        if self._timer is None and self.scheduler.queues.lengths:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._keep_ticking()
        if self._outdated:
            self._replan()
        self._wake(self.scheduler.tick(monotonic()))
        self._review(self.scheduler.queues.parked)
        self._probe(lambda host: host.needs_probe)

    def _probe(self, is_due: Callable[[Host], bool]) -> None:
        """Asks the servers that `is_due` picks what they have loaded."""
        for server in self._inventory.servers:
            host = self.scheduler.hosts.get(server.host_name)
            if host and is_due(host) and (watcher := self._inventory.watcher_of(server)):
                watcher.probe_now(listing=False)

    def _probe_after_load(self, ticket: Ticket) -> None:
        """Asks a server what the ticket's load evicted, and which context the model runs with."""
        if (lease := ticket.lease) is None or not lease.cold:
            return
        target = candidate_of(lease).target
        if lease.loads:
            lease.loads = False
            self.on_load(target, lease.candidate.is_grown(lease.num_ctx))
        if watcher := self._inventory.watcher_of(target.server):
            watcher.probe_now(listing=False)
