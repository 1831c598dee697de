"""A job's path: admit it, wait for a slot, and try servers until one answers.

`Inference._try_servers` decides each retry, by the rules in `failures.py`.
`Inference._generate` charges the tokens, as `metering.py` counts them.
"""

from collections.abc import Callable, Mapping
from time import monotonic

from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.errors import Aborted, GatewayError, UpstreamError
from corral_gateway.inference import failures, metering
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.deadline import Deadline, Watchdog
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import Job, Outcome, Placement, Sink, Tokens, Trace, timeouts_of
from corral_gateway.inference.keep_alive import KeepAlive
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.plans import JobTicket, candidate_of
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.choices import needs_context_probe
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Lease
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.upstream.client import Upstream
from corral_gateway.wire import ollama
from corral_gateway.wire.dialect import Operation

_BY_THE_CLOCK = Timing()


class _Run:
    """What changes while a job runs."""

    __slots__ = (
        "attempt",
        "attempts",
        "deadline",
        "ending",
        "failure",
        "job",
        "retried",
        "sink",
        "tokens",
        "waited",
    )

    def __init__(self, job: Job, sink: Sink, deadline: Deadline) -> None:
        self.job, self.sink, self.deadline = job, sink, deadline
        self.attempt: Attempt | None = None  # the latest
        self.attempts = 0
        self.retried: tuple[Target, ...] = ()
        self.failure: GatewayError | None = None  # the latest attempt's, as the caller would be told
        self.ending = Ending.NEUTRAL  # what the end says about the server that holds the job
        self.tokens: Tokens | None = None
        self.waited = 0.0

    def finish(self, error: GatewayError | None, tail: bytes = b"") -> Outcome:
        attempt = self.attempt
        reply = attempt.reply if attempt else None
        outcome = Outcome(
            error,
            tail,
            reply.plain_type if reply else None,
            self.job.served_model,
            attempt.placement if attempt else None,
            self.attempts,
            self.retried,
            self.tokens,
            self.waited,
            attempt.first_byte if attempt else None,
            monotonic(),
            reply.usage.durations if reply else None,
        )
        if self.job.trace is not None:
            self.job.trace.finished(outcome)
        self.sink.finish(outcome)
        return outcome


class Inference:
    """The one way to a model's work, for HTTP routes, chats, the agent and warming alike."""

    def __init__(
        self,
        inventory: Inventory,
        dispatcher: Dispatcher,
        coordinator: LocalCoordinator,
        upstream: Upstream,
        keep_alive: KeepAlive,
        keyring: Callable[[], Keyring],
    ) -> None:
        self._inventory = inventory
        self._dispatcher = dispatcher
        self._coordinator = coordinator
        self._upstream = upstream
        self._model_control = ModelControl(upstream)
        self._keep_alive = keep_alive
        self._keyring = keyring
        self._watchdog = Watchdog()
        self._quarantine = failures.Quarantine()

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
        request = operation.read(body, content_type)
        served_model = await self._inventory.find(request.model, caller)
        return Job(operation, request, served_model, caller, len(body), upstream_headers, trace)

    async def run(self, job: Job, sink: Sink) -> Outcome:
        """Runs the job to its end. A GatewayError is part of the outcome. Cancel this to stop the model."""
        run = _Run(job, sink, Deadline(self._watchdog))
        try:
            tail = await (self._unload(run) if job.operation.unloads(job.request) else self._generate(run))
        except GatewayError as error:
            return run.finish(error.detached())
        except BaseException:
            run.finish(Aborted(499, "the job was abandoned"))
            raise
        return run.finish(None, tail)

    async def _generate(self, run: _Run) -> bytes:
        """The one place where a job takes quota and a slot, so that each is given back exactly once."""
        job, limits = run.job, run.job.caller.limits
        ticket = self._dispatcher.ticket_for(job)
        self._quarantine.check(ticket, monotonic())
        reserved = await metering.reserve(self._coordinator, ticket, limits, run.sink) if limits else 0
        try:
            self._dispatcher.submit(ticket)
            return await self._try_servers(run, ticket)
        finally:
            now, reply, lease = monotonic(), run.attempt.reply if run.attempt else None, ticket.lease
            run.waited = ticket.waited
            run.tokens = tokens = metering.tokens_used(reply, ticket, now)
            if limits:
                metering.settle(self._coordinator, job.caller.account, limits, reserved, tokens)
            if run.ending is Ending.DONE and lease is not None:
                timing = Timing(*reply.usage.durations) if reply and reply.usage.durations else _BY_THE_CLOCK
                self._dispatcher.finish(ticket, Ending.DONE, tokens.completion if tokens else 0, timing)
                self._apply_keep_alive(ticket, lease)
            else:
                self._dispatcher.finish(ticket, run.ending)
                self._quarantine.note(ticket, run.failure, now)

    async def _try_servers(self, run: _Run, ticket: JobTicket) -> bytes:
        """Makes one attempt after another, for as long as `failures.may_retry` and the scheduler allow."""
        job = run.job
        while True:
            if job.trace is not None:
                job.trace.waiting()
            if (lease := ticket.lease) is None or self._coordinator.confirms_leases:
                with run.deadline.waiting(timeouts_of(ticket.served_model).queue - ticket.waited):
                    if (lease := await self._dispatcher.lease(ticket)) is None:
                        raise failures.denial(ticket, run.failure)
            # A revocation finds only those that are in the queue at that moment.
            may_be_revoked = (ticket.waited or run.attempts) and not ticket.background
            if may_be_revoked and not self._keyring().still_allows(job.caller, job.request.model):
                raise failures.revoked()
            candidate, timeouts = candidate_of(lease), timeouts_of(ticket.served_model)
            cached_share = 1 - lease.uncached / ticket.tokens if ticket.tokens else 0.0
            placement = Placement(candidate.target, lease.reason, monotonic(), cached_share)
            run.attempt = attempt = Attempt(job, ticket.served_model, placement, run.sink, run.deadline)
            try:
                seconds = timeouts.first_byte if job.request.stream else timeouts.plain_reply
                with run.deadline.calling(candidate.target.server, seconds):
                    if lease.unload is not None:
                        await self._model_control.make_room(lease)
                    if needs_context_probe(ticket, candidate):
                        await self._measure_context(ticket, lease)
                        continue
                    run.attempts += 1
                    tail = await attempt.run(
                        self._upstream, lambda now: self._dispatcher.started(ticket, now)
                    )
            except UpstreamError as error:
                ending = failures.ending_of(error, lease, background=ticket.background)
                run.failure = self._failed(run, error, candidate.target)
                if ending is Ending.TOO_LARGE:
                    run.failure = failures.too_large(job, candidate, error)
                was_seen = attempt.first_byte is not None and not run.sink.restart()
                if not failures.may_retry(ticket, was_seen=was_seen):
                    run.ending = ending
                    raise run.failure from None
                attempt.reply = None  # a try that gave the caller nothing is not charged
                self._dispatcher.retry(ticket, ending)
                if ticket.denial is None:
                    run.retried += (candidate.target,)
            except GatewayError as error:
                run.ending = failures.ending_of(error, lease, background=ticket.background)
                raise
            else:
                run.ending = Ending.DONE
                return tail

    def _failed(self, run: _Run, error: UpstreamError, target: Target) -> GatewayError:
        """Has the server probed, and returns its error as the caller would be told."""
        if watcher := self._inventory.watcher_of(target.server):
            watcher.probe_now()
        if run.job.trace is not None:
            run.job.trace.failed(error.status)
        message = f"server {target.server.title} failed: {error.detached().message}"
        return GatewayError(error.status, message, retry_after=error.retry_after)

    async def _measure_context(self, ticket: JobTicket, lease: Lease) -> None:
        """Loads the model and places the job again, as only a loaded model shows its default context."""
        candidate = candidate_of(lease)
        await self._model_control.load(candidate)
        now = monotonic()
        self._dispatcher.started(ticket, now)
        if watcher := self._inventory.watcher_of(candidate.target.server):
            await watcher.probe_now(listing=False)
        candidate.server_model.failed_context_probes += candidate.context is None
        self._dispatcher.retry(ticket, Ending.NEUTRAL, Timing(load=now - lease.began))

    def _apply_keep_alive(self, ticket: JobTicket, lease: Lease) -> None:
        """Sends a route's `keepAlive` in a call of its own, as Ollama ignores it in a request to /v1."""
        route = ticket.served_model.route
        if route and route.keep_alive is not None and ticket.job.operation.dialect is not ollama.DIALECT:
            self._keep_alive.after_request(lease, route.keep_alive)

    async def _unload(self, run: _Run) -> bytes:
        """Unloads the model on every server, as /api/ps may list its weights under another name."""
        job, served_model, tail = run.job, run.job.served_model, None
        targets = [target for target in served_model.targets if job.caller.admin or not target.is_warm]
        if served_model.targets and not targets:
            raise GatewayError(
                403, f"model '{job.request.model}' is kept warm, and only an admin key may unload it"
            )
        await metering.count_request(self._coordinator, job.caller, run.sink)
        for target in targets:
            if target.server.health == "up":
                placement = Placement(target, "", monotonic())
                run.attempt = Attempt(job, served_model, placement, run.sink, run.deadline)
                try:
                    with run.deadline.calling(target.server, timeouts_of(served_model).first_byte):
                        tail = await run.attempt.run(self._upstream, lambda now: None)
                except UpstreamError as error:
                    run.failure = self._failed(run, error, target)
                if watcher := self._inventory.watcher_of(target.server):
                    watcher.probe_now(listing=False)
        if run.failure or tail is None:
            raise run.failure or failures.unavailable(job.request.model, served_model)
        return tail
