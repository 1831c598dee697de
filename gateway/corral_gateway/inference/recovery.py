"""What a job does after a failed attempt: grow, cut, translate, go elsewhere, resume, or give up."""

import asyncio
from functools import partial
from time import monotonic

from msgspec.structs import replace

from corral_gateway.errors import CannotResume, GatewayError, Unsupported, UpstreamError, UpstreamTimeout
from corral_gateway.inference import failures, fit, quarantine
from corral_gateway.inference.checks import Checker, Verdict
from corral_gateway.inference.deadline import queue_timeout
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import Job, timeouts_of
from corral_gateway.inference.plans import JobTicket, candidate_of
from corral_gateway.inference.run import Run
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.ticket import UNCONFIRMED, Denial, Ending, Lease
from corral_gateway.wire import operations
from corral_gateway.wire.overflow import Overflow, read_overflow

MOST_RESUMES = 2
_MOST_RETURNS = 8  # a server that is being stopped can pass a few probes yet
_RETURN_PAUSE = 0.25  # longer by this much each time
_MISSING_ROUTE_SECONDS = 600.0  # after which an upgraded server is found to have it
_BUSY_OR_MISSING = (404, 408, 429, 503)  # which say that another server may well serve the same request
_CONFIRMED = {
    Verdict.REQUEST: Ending.DONE,
    Verdict.SCHEMA: Ending.DONE,
    Verdict.OPTIONS: Ending.TOO_LARGE,
    Verdict.SERVER: Ending.FAILED,
}


class Recovery:
    def __init__(
        self,
        inventory: Inventory,
        dispatcher: Dispatcher,
        checker: Checker,
        held: quarantine.Quarantine,
        *,
        truncate: bool,
    ) -> None:
        """`truncate` is for the models that have no route."""
        self._inventory = inventory
        self._dispatcher = dispatcher
        self._checker = checker
        self._quarantine = held
        self._truncate = truncate

    async def after(self, error: GatewayError, run: Run, ticket: JobTicket, lease: Lease) -> bool:
        """Readies the next attempt, or raises the caller's error. Returns whether the job keeps its lease."""
        attempt = run.attempt
        assert attempt is not None
        was_seen = attempt.first_byte is not None and (run.resumption is not None or not run.sink.restart())
        if not was_seen:
            attempt.reply = None  # a try that gave the caller nothing is not charged
            attempt.placement = replace(attempt.placement, truncated=False)
        if not (was_seen or ticket.background) and (overflow := read_overflow(error.message)):
            return await self._after_overflow(overflow, run, ticket, lease)
        if lease.extra and isinstance(error, UpstreamTimeout) and attempt.first_byte is None:
            self._after_wait_in_server(run, ticket, lease)
            return False
        lacks_route = isinstance(error, Unsupported) and error.status == 501 and not attempt.translates
        server = attempt.placement.target.server
        if (
            lacks_route
            and server.endpoint.protocol == "OpenAI"
            and operations.can_translate(run.job.operation)
        ):
            server.missing_routes[run.job.operation.path] = monotonic() + _MISSING_ROUTE_SECONDS
            return True
        run.ending = failures.ending_of(error, lease, background=ticket.background)
        if not isinstance(error, UpstreamError):
            run.failure = error
            raise error
        await self._after_failure(error, run, ticket, lease, was_seen=was_seen)
        return False

    async def after_denial(self, run: Run, ticket: JobTicket) -> None:
        """Has a job wait for a server that has gone down under it, or raises the caller's error."""
        server, run.failed_on = run.failed_on, None
        if server and ticket.tried and ticket.denial is Denial.UNAVAILABLE and run.returns < _MOST_RETURNS:
            patience = timeouts_of(ticket.served_model).unavailable
            await asyncio.sleep(min(run.returns * _RETURN_PAUSE, patience))
            # If it is still there, a client that has had nothing can ask again itself.
            if not await self._inventory.is_still_up(server) or ticket.resumes:
                run.returns += 1
                self._dispatcher.resubmit(ticket)
                return
        raise failures.denial(ticket, run.failure)

    def describe(self, error: UpstreamError, job: Job, target: Target) -> GatewayError:
        """Has the server probed, and returns its error as the caller would be told."""
        if watcher := self._inventory.watcher_of(target.server):
            watcher.probe_now()
        if job.trace is not None:
            job.trace.failed(error.status)
        message = f"server {target.server.title} failed: {error.detached().message}"
        return GatewayError(
            error.status, message, retry_after=error.retry_after, kind=failures.kind_of(error)
        )

    def _after_wait_in_server(self, run: Run, ticket: JobTicket, lease: Lease) -> None:
        """Queues a job again that went beyond the known slots, and may only have waited behind another."""
        if run.job.trace is not None:
            run.job.trace.failed(504)
        ticket.waited += monotonic() - lease.began
        if ticket.waited >= timeouts_of(ticket.served_model).queue:
            raise queue_timeout()
        self._dispatcher.retry(ticket, Ending.NEUTRAL)

    async def _after_overflow(self, overflow: Overflow, run: Run, ticket: JobTicket, lease: Lease) -> bool:
        """Asks for a larger context, here or elsewhere. Failing that, cuts the prompt or refuses it."""
        if run.job.trace is not None:
            run.job.trace.failed(400)
        await self._dispatcher.see_context(ticket)
        refusals = run.refusals = run.refusals or fit.Refusals()
        refusals.note(overflow, ticket, lease)
        candidate = candidate_of(lease)
        grows_here = not candidate.fixed and refusals.may_fit(candidate.most, lease)
        # A known fixed context rules itself out, and leaves its server to the route's other backends.
        is_unfit = candidate.fixed and candidate.most > refusals.limit
        most = self._dispatcher.most_context(ticket, elsewhere=is_unfit)
        if grows_here or refusals.may_fit(most, lease):
            self._dispatcher.retry(ticket, Ending.UNFIT if is_unfit else Ending.NEUTRAL)
            return False
        run.failure, server = refusals.error(ticket, most), candidate.target.server
        is_ollama = server.endpoint.protocol == "Ollama"
        # Our own cut goes by estimates, and may leave too much.
        cuts_here = is_ollama and server.shift_reloads and not run.job.operation.embeds
        has_cuts_left = refusals.cuts < (fit.MOST_CUTS if cuts_here else 1)
        if run.resumption or not (has_cuts_left and fit.may_cut(ticket, without_route=self._truncate)):
            raise run.failure
        refusals.cuts += 1
        if is_ollama and most <= (lease.context or most):
            return True
        # The prompt is cut for the largest context there is, and only Ollama cuts.
        self._dispatcher.retry(ticket, Ending.NEUTRAL if is_ollama else Ending.UNFIT)
        return False

    async def _after_failure(
        self, error: UpstreamError, run: Run, ticket: JobTicket, lease: Lease, *, was_seen: bool
    ) -> None:
        """Finds out whose fault it was, and queues the job for another server if it may have one."""
        target = candidate_of(lease).target
        run.failure = self.describe(error, run.job, target)
        obstacle = await self._pause(run, ticket, target) if was_seen else None
        if run.ending in UNCONFIRMED:
            verdict = await self._verdict(ticket, lease, crashed=run.ending is Ending.CRASHED)
            if verdict is Verdict.SCHEMA:
                run.failure = quarantine.schema_error()
                raise obstacle or run.failure
            if verdict is Verdict.OPTIONS:
                run.ending = Ending.TOO_LARGE
            elif verdict is not Verdict.SERVER and error.status not in _BUSY_OR_MISSING:
                ticket.rejections += 1
        if run.ending is Ending.TOO_LARGE:
            ticket.rejections += not lease.cold  # only after a load of ours is the next sure to be smaller
            run.failure = failures.too_large(run.job, failures.costly_options(lease), error.message)
        if obstacle or not failures.may_retry(ticket):
            raise obstacle or run.failure
        has_died = run.ending is Ending.CUT or target.server.silent
        # A server that is being stopped can cut a continuation too, which is no second loss.
        is_same_loss = run.resumption and run.lost is target.server
        if was_seen or (has_died and not is_same_loss):
            self._count_loss(run, target)
        is_slow = run.ending is Ending.HUNG and not (was_seen or has_died)
        run.failed_on = None if is_slow or run.losses > MOST_RESUMES else target.server
        ending, run.ending = run.ending, Ending.NEUTRAL
        self._dispatcher.retry(ticket, ending)
        if ticket.denial is None:
            run.retried += (target,)

    async def _pause(self, run: Run, ticket: JobTicket, target: Target) -> GatewayError | None:
        """Readies the ticket to go on with a cut answer. Returns why it cannot, if that is known already."""
        self._dispatcher.keep_to(ticket, target)
        try:
            await run.pause(ticket, run.failure)
        except CannotResume as obstacle:
            return obstacle.detached()
        written = run.reply.usage.estimated_completion if run.reply else 0
        ticket.context = max(ticket.context, run.job.request.context_tokens + written + 1)
        return None

    def _count_loss(self, run: Run, target: Target) -> None:
        """Counts the servers that died under a job, which may be what kills them."""
        run.losses, run.lost = run.losses + 1, target.server
        if run.resumption and run.losses > MOST_RESUMES:
            raise CannotResume("limit", f"it had been resumed {MOST_RESUMES} times")

    async def _verdict(self, ticket: JobTicket, lease: Lease, *, crashed: bool) -> Verdict:
        schema = quarantine.schema_of(ticket) if crashed else b""
        # The check takes a reload, and an SDK's retries would crash the other servers meanwhile.
        prompt_key = self._quarantine.note_crash(ticket, schema, monotonic()) if crashed else None
        conclude = partial(self._conclude, lease, quarantine.schema_key(ticket, schema), prompt_key)
        return await self._checker.verdict(ticket.job, lease, schema, conclude)

    def _conclude(self, lease: Lease, schema_key: object, prompt_key: object, verdict: Verdict) -> None:
        if verdict not in (Verdict.REQUEST, Verdict.UNKNOWN):
            self._quarantine.forget(prompt_key)
        if verdict is Verdict.SCHEMA:
            self._quarantine.hold_schema(schema_key, monotonic())
        if verdict in _CONFIRMED:
            self._dispatcher.judge(lease, _CONFIRMED[verdict])
