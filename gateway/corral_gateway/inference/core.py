"""A job's path: admit it, wait for a slot, and try servers until one answers.

`Inference._try_servers` leaves each retry to `recovery.py`, and its rules in `failures.py` and `fit.py`.
`Inference._generate` charges the tokens, as `metering.py` counts them, through `admission.py` and the meter.
"""

from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic, time

from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.errors import Aborted, GatewayError, UpstreamError
from corral_gateway.inference import batch, failures, fit, growth, metering
from corral_gateway.inference.admission import Admission, Reservation
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.checks import Checker
from corral_gateway.inference.deadline import Deadline, Watchdog
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import Job, Outcome, Placement, Sink, Tokens, Trace, timeouts_of
from corral_gateway.inference.keep_alive import LINGER_SECONDS, KeepAlive
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.offload import offload
from corral_gateway.inference.plans import JobTicket, candidate_of
from corral_gateway.inference.quarantine import Quarantine
from corral_gateway.inference.recovery import Recovery
from corral_gateway.inference.routing import needs_draw, opening
from corral_gateway.inference.run import Run
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Lease
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.upstream.client import Upstream
from corral_gateway.usage.meter import Meter
from corral_gateway.wire.dialect import Operation
from corral_gateway.wire.relayed import COMPACTION


class Inference:
    """The one way to a model's work, for HTTP routes, chats, the agent and warming alike."""

    def __init__(
        self,
        inventory: Inventory,
        admission: Admission,
        meter: Meter,
        dispatcher: Dispatcher,
        coordinator: LocalCoordinator,
        upstream: Upstream,
        keep_alive: KeepAlive,
        keyring: Callable[[], Keyring],
        *,
        truncate: bool,
    ) -> None:
        self._inventory = inventory
        self._admission = admission
        self._meter = meter
        self._dispatcher = dispatcher
        self._coordinator = coordinator
        self._upstream = upstream
        self._model_control = ModelControl(upstream)
        self._keep_alive = keep_alive
        self._keyring = keyring
        self._watchdog = Watchdog()
        self._quarantine = Quarantine()
        self._checker = Checker(self._model_control)
        self._recovery = Recovery(inventory, dispatcher, self._checker, self._quarantine, truncate=truncate)

    async def aclose(self) -> None:
        await self._checker.aclose()

    async def prepare(
        self,
        operation: Operation,
        body: bytes,
        content_type: bytes,
        caller: Caller,
        upstream_headers: Mapping[str, str],
        trace: Trace | None = None,
    ) -> Job:
        """Parses a request and finds its model. Raises a GatewayError if the caller cannot have that."""
        # A slow upload, or an agent's earlier steps, may have outlasted the key.
        caller = self._keyring().renewed(caller)
        request = await offload(len(body), operation.read, body, content_type)
        served_model = await self._inventory.find(request.model, caller)
        if (self._coordinator.split > 1 or needs_draw(served_model)) and not operation.embeds:
            await offload(len(body), opening, request)  # cached, as routing reads it on the loop
        if caller.user:
            caller = self._meter.spending.of(caller, time()).caller
        return Job(operation, request, served_model, caller, len(body), upstream_headers, trace)

    async def run(self, job: Job, sink: Sink) -> Outcome:
        """Runs the job to its end. A GatewayError is part of the outcome. Cancel this to stop the model."""
        run = Run(job, sink, Deadline(self._watchdog))
        sink.waiting(job.served_model)
        try:
            tail = await (self._unload(run) if job.operation.unloads(job.request) else self._generate(run))
            if job.caller.budgets and not job.part and self._meter.needs_sync(job.caller, 0):
                # The client's next request could otherwise find a replica that lacks this one's tokens.
                await self._meter.sync()
        except GatewayError as error:
            return run.finish(error.detached())
        except BaseException:
            run.finish(Aborted(499, "the job was abandoned"))
            raise
        return run.finish(None, tail)

    async def _generate(self, run: Run) -> bytes:
        """The one place where a job takes quota and a slot, so that each is given back exactly once."""
        job = run.job
        ticket = self._dispatcher.ticket_for(job)
        self._quarantine.check(ticket, monotonic())
        reserved = None if job.part else await self._admission.admit(run, ticket)
        try:
            if (
                job.operation.embeds
                and not job.part
                and (parts := await batch.split(ticket, self._dispatcher))
            ):
                if reserved:
                    await self._admission.start(reserved, ticket)
                return await parts.run(run, self.run, self._inventory)
            self._dispatcher.submit(ticket)
            return await self._try_servers(run, ticket, reserved)
        except GatewayError as error:
            if run.short_reply is not None:
                run.attempt, body = run.short_reply
                return body
            if run.resumption is None:
                raise
            return run.resumption.give_up(run.attempt, error, *failures.why_not_resumed(error, ticket))
        finally:
            now, reply, lease = monotonic(), run.reply, ticket.lease
            run.waited = ticket.waited
            run.tokens = tokens = (
                metering.total(run.parts) if run.parts else metering.tokens_used(reply, ticket, now)
            )
            if tokens and not ticket.background:
                self._record(run, tokens)
            if reserved:
                self._admission.settle(reserved, tokens)
            if run.ending is Ending.DONE and lease is not None:
                timing = None if run.resumption else metering.timing(reply)  # of several servers
                self._dispatcher.finish(ticket, Ending.DONE, tokens.completion if tokens else 0, timing)
                self._apply_keep_alive(ticket, lease)
            else:
                self._dispatcher.finish(ticket, run.ending)
                self._quarantine.note_end(ticket, run.failure, now)

    def _record(self, run: Run, tokens: Tokens) -> None:
        """Adds a job to the ledger. A batch counts as one request, and its parts have added their tokens."""
        job, placement = run.job, run.last_placement()
        if run.parts:
            placement = next(part.placement for part in reversed(run.parts) if part.tokens)
            tokens = Tokens(0, 0, False, False)
        assert placement is not None
        model, endpoint = placement.target.label, placement.target.server.endpoint.name
        self._meter.record(job.caller, model, endpoint, job.part is None, tokens.prompt, tokens.completion)

    async def _try_servers(self, run: Run, ticket: JobTicket, reserved: Reservation | None) -> bytes:
        """Makes one attempt after another, for as long as `Recovery.after` finds a way on."""
        job, keeps_lease = run.job, False
        while True:
            if job.trace is not None and not keeps_lease:
                job.trace.waiting()
            if (lease := ticket.lease) is None or (self._coordinator.confirms_leases and not keeps_lease):
                lease = await self._lease(run, ticket)
                if lease is None:
                    await self._recovery.after_denial(run, ticket)
                    continue
            if reserved and not reserved.started:
                await self._admission.start(reserved, ticket)
            if (ticket.waited or run.attempts) and not ticket.background:
                # A revocation finds only those that are in the queue at that moment.
                if not self._keyring().still_allows(job.caller, job.request.model):
                    raise failures.revoked()
                self._quarantine.check(ticket, monotonic())
            try:
                tail = await self._attempt(run, ticket, lease)
            except GatewayError as error:
                keeps_lease = await self._recovery.after(error.detached(), run, ticket, lease)
                continue
            if tail is not None and (context := growth.filled_context(run)):
                tail = await growth.with_room(run, ticket, tail, context, self._dispatcher)
            if tail is not None:
                run.ending = Ending.DONE
                return tail
            keeps_lease = False

    async def _lease(self, run: Run, ticket: JobTicket) -> Lease | None:
        """Waits for a slot within the route's queue timeout. None if the job is denied one."""
        run.sink.waiting(ticket.served_model)
        try:
            with run.deadline.waiting(timeouts_of(ticket.served_model).queue - ticket.waited):
                return await self._dispatcher.lease(ticket)
        except GatewayError:
            if ticket in self._dispatcher.scheduler.queues.parked and ticket.awaited:
                raise failures.waited_in_vain(ticket) from None
            raise

    async def _attempt(self, run: Run, ticket: JobTicket, lease: Lease) -> bytes | None:
        """The end of the reply. None if the model was only loaded, and the job has been placed again."""
        job, candidate, timeouts = run.job, candidate_of(lease), timeouts_of(ticket.served_model)
        server, context, now = candidate.target.server, lease.context, monotonic()
        cut = (
            run.refusals.cut(ticket, lease)
            if run.refusals and run.refusals.cuts and server.endpoint.protocol == "Ollama"
            else None
        )
        cached_share = 1 - lease.uncached / ticket.tokens if ticket.tokens else 0.0
        placement = Placement(candidate.target, lease.reason, now, cached_share, context, cut is not None)
        start = (run.resumption.streamed, run.resumption.reply) if run.resumption else None
        run.attempt = attempt = Attempt(job, ticket.served_model, placement, run.sink, run.deadline, start)
        if run.resumption is not None:
            run.resumption.check_place(placement)
        run.sink.placed(placement)
        limit = min(timeouts.first_byte, lease.patience) if job.request.stream else timeouts.plain_reply
        with run.deadline.calling(server, limit):
            if lease.unload is not None:
                await self._model_control.make_room(lease)
            if lease.cold and fit.needs_measuring(ticket, lease):
                await self._model_control.load(candidate, None, asked_model=job.request.model)
                await self._dispatcher.see_context(ticket)
                self._dispatcher.retry(ticket, Ending.NEUTRAL, Timing(load=monotonic() - lease.began))
                return None
            run.attempts += 1
            if attempt.unloads:
                self._prepare_unload(attempt, lease)
            is_unseen = (lease.loads or context is None) and fit.is_default_unseen(ticket, lease)
            tail = await attempt.run(
                self._upstream,
                partial(self._dispatcher.started, ticket),
                lease.num_ctx,
                cut,
                partial(self._dispatcher.see_context, ticket) if is_unseen else None,
            )
        if job.operation is COMPACTION and server.is_ollama and cut is None and attempt.reply:
            fit.check_read_whole(ticket, await self._dispatcher.see_context(ticket), attempt.reply.usage)
        return tail

    def _prepare_unload(self, attempt: Attempt, lease: Lease) -> None:
        """Handles a `keep_alive` of 0, which must not take the model from its other users."""
        if lease.runner.has_other_users:
            attempt.keep_alive = LINGER_SECONDS
        else:
            lease.unloads = True
            # A probe can find it gone before the reply ends.
            self._dispatcher.unloaded(attempt.placement.target)

    def _apply_keep_alive(self, ticket: JobTicket, lease: Lease) -> None:
        """Sends a route's `keepAlive` in a call of its own, for a request that could not carry it."""
        route = ticket.served_model.route
        if route and route.keep_alive is not None and not ticket.job.operation.reaches_api:
            self._keep_alive.after_request(lease, route.keep_alive)

    async def _unload(self, run: Run) -> bytes:
        """Unloads the model on every server, as /api/ps may list its weights under another name."""
        job, served_model, tail = run.job, run.job.served_model, None
        targets = [target for target in served_model.targets if job.caller.admin or not target.is_warm]
        if served_model.targets and not targets:
            raise GatewayError(
                403, f"model '{job.request.model}' is kept warm, and only an admin key may unload it"
            )
        ticket = self._dispatcher.ticket_for(job)
        ticket.tokens = ticket.max_output = 0  # an unload counts as a request, and takes no tokens
        if reserved := await self._admission.admit(run, ticket):
            self._admission.settle(reserved, None)
        for target in targets:
            if target.server.health == "up":
                self._dispatcher.unloaded(target)
                placement = Placement(target, "", monotonic())
                run.attempt = Attempt(job, served_model, placement, run.sink, run.deadline)
                try:
                    with run.deadline.calling(target.server, timeouts_of(served_model).first_byte):
                        tail = await run.attempt.run(self._upstream, lambda now: None)
                except UpstreamError as error:
                    run.failure = self._recovery.describe(error, run.job, target)
                if watcher := self._inventory.watcher_of(target.server):
                    watcher.probe_now(listing=False)
        if run.failure or tail is None:
            raise run.failure or failures.unavailable(job.request.model, served_model)
        return tail
