"""A request's path: read it, find its model, wait for a slot, and try servers until one answers."""

import asyncio
import contextlib
from time import monotonic

from corral_gateway import limits
from corral_gateway.errors import ClientLeft, GatewayError, UpstreamError
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.attempt import Attempts
from corral_gateway.inference.call import Call
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.failures import ending_of, revoked, unavailable
from corral_gateway.inference.metering import count_request, reserve, tokens_used
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.watchdog import Guard, Watchdog
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling import quarantine
from corral_gateway.scheduling.choices import may_be_cut_unseen
from corral_gateway.scheduling.scheduler import MOST_CRASHES
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Lease, Ticket
from corral_gateway.telemetry.recorder import Recorder
from corral_gateway.upstream.client import Upstream
from corral_gateway.wire import ollama
from corral_gateway.wire.dialect import Operation

_BY_THE_CLOCK = Timing()


class Relay:
    def __init__(
        self,
        inventory: Inventory,
        dispatcher: Dispatcher,
        upstream: Upstream,
        recorder: Recorder,
        body_limit: int,
        authenticator: Authenticator,
    ) -> None:
        self._door = authenticator
        self._inventory = inventory
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._body_limit = body_limit
        self._model_control = ModelControl(upstream)
        self._attempts = Attempts(upstream, self._model_control, self._first_byte)
        self._watchdog = Watchdog()
        self._quarantine = quarantine.Quarantine()
        self._is_cut = False

    def expect_cut(self) -> None:
        """From now on it is the shutdown that cancels a request, not its client's leaving."""
        self._is_cut = True

    async def serve(self, exchange: HttpExchange, operation: Operation) -> Call:
        """Raises a Refusal only before the request is matched to a model."""
        body = await exchange.read_body(self._body_limit)
        # A slow upload, or an agent's earlier steps, may have outlasted the key.
        exchange.caller = self._door.keyring.renewed(exchange.caller)
        request = operation.read(body, exchange.headers.get(b"content-type", b""))
        call = Call(
            exchange,
            operation,
            request,
            await self._inventory.find(request.model, exchange.caller),
            len(body),
            monotonic(),
        )
        del body
        if self._recorder.tracer is not None:
            call.trace = self._recorder.tracer.begin(exchange)
        try:
            last = await (self._unload(call) if operation.unloads(request) else self._run(call))
        except GatewayError as refusal:
            call.status, call.refusal = refusal.status, refusal
            self._recorder.ended(call)
            await operation.dialect.refuse(exchange, refusal, call.reply_headers())
            return call
        except asyncio.CancelledError:
            call.status = 503 if self._is_cut else ClientLeft().status
            self._recorder.ended(call)
            raise
        except Exception:
            self._recorder.ended(call)
            raise
        # Counted first, so that a scrape after the reply includes it.
        call.status = 200
        self._recorder.ended(call)
        if exchange.started:
            await exchange.write(last, last=True)
        else:
            await exchange.reply(
                200, call.plain_type or operation.dialect.json_type, last, call.reply_headers()
            )
        return call

    async def load(self, call: Call) -> None:
        """A load for a client's sake. It waits like any call, but is a request only if it fails."""
        try:
            await self._run(call)
        except GatewayError as refusal:
            call.status, call.refusal = refusal.status, refusal
            self._recorder.ended(call)
            raise

    async def _run(self, call: Call) -> bytes:
        """The one place where a ticket begins and ends, so that its slot is freed exactly once."""
        if self._quarantine.holds(call.served_model.name, call.request.prompt, call.began):
            message = f"this prompt has just crashed the model on {MOST_CRASHES} servers"
            raise GatewayError(503, message, retry_after=quarantine.SECONDS, cause="quarantined")
        ticket, caller, sharing = (
            self._dispatcher.ticket_for(call),
            call.exchange.caller,
            self._dispatcher.sharing,
        )
        reserved = await reserve(sharing, call, caller.limits, ticket) if caller.limits else 0
        call.ticket = ticket
        ending, output, timing = Ending.NEUTRAL, 0, None
        try:
            self._dispatcher.submit(ticket)
            last = await self._try_servers(call, ticket)
            ending, timing = Ending.DONE, _BY_THE_CLOCK
            if (usage := call.usage) is not None:
                output = usage.completion or usage.estimated_completion
                timing = Timing(*usage.durations) if usage.durations else timing
            return last
        except GatewayError as refusal:
            ending = ending_of(refusal)
            raise call.failure if isinstance(refusal, UpstreamError) and call.failure else refusal from None
        finally:
            if caller.limits:
                sharing.settle(caller.account, caller.limits, tokens_used(call, ticket) - reserved)
            self._dispatcher.finish(ticket, ending, output, timing)
            call.ticket = None
            if ticket.crashes >= MOST_CRASHES:
                self._quarantine.add(call.served_model.name, call.request.prompt, monotonic())

    async def _try_servers(self, call: Call, ticket: Ticket) -> bytes:
        guard = Guard(self._watchdog, call.exchange.receive)
        while True:
            if call.trace is not None:
                call.trace.waiting()
            if (lease := ticket.lease) is None or self._dispatcher.sharing.confirms_leases:
                with guard.waiting(call.timeouts.queue - call.waited):
                    lease = await self._dispatcher.lease(ticket)
            # A revocation finds only those that are in the queue at that moment.
            if (call.waited or call.attempts) and not self._door.keyring.still_allows(
                call.exchange.caller, call.request.model
            ):
                raise revoked()
            target: Target = lease.candidate.target
            call.target, call.reason, call.sent_at = target, lease.reason, monotonic()
            call.cached_share = 1 - lease.uncached / ticket.tokens if ticket.tokens else 0.0
            timeouts = call.timeouts
            try:
                with guard.calling(
                    target.server, timeouts.first_byte if call.request.stream else timeouts.plain_reply
                ):
                    if lease.unload is not None:
                        await self._model_control.make_room(lease)
                    if may_be_cut_unseen(ticket, lease.candidate):
                        await self._measure_context(ticket, lease)
                        continue
                    call.attempts += 1
                    if call.trace is not None:
                        call.trace.attempting(call, target)
                    last = await self._attempts.run(call, target, guard)
            except UpstreamError as fault:
                self._failed(call, target, fault)
                if call.exchange.started:
                    raise
                call.usage = None
                self._dispatcher.retry(ticket, ending_of(fault))
                if ticket.denial is None:
                    self._recorder.counters.retried(target)
            else:
                if call.served_model.route and call.served_model.route.keep_alive is not None:
                    await self._keep_alive(call, lease, call.served_model.route.keep_alive)
                return last

    def _first_byte(self, call: Call) -> None:
        if call.ticket is not None and call.first_byte is not None:
            self._dispatcher.started(call.ticket, call.first_byte)

    def _failed(self, call: Call, target: Target, fault: UpstreamError) -> None:
        if watcher := self._inventory.watcher_of(target.server):
            watcher.probe_now()
        if call.trace is not None:
            call.trace.failed(fault.status)
        message = f"server {target.server.title} failed: {fault.message}"
        call.failure = GatewayError(fault.status, message, retry_after=fault.retry_after)

    async def _measure_context(self, ticket: Ticket, lease: Lease) -> None:
        """Only a loaded model shows a server's default context. So load it, look, and decide again."""
        await self._model_control.load(lease.candidate)
        now = monotonic()
        self._dispatcher.started(ticket, now)
        if watcher := self._inventory.watcher_of(lease.candidate.target.server):
            await watcher.probe_now(listing=False)
        lease.candidate.server_model.blind_looks += lease.candidate.context is None
        self._dispatcher.retry(ticket, Ending.NEUTRAL, Timing(load=now - lease.began))

    async def _keep_alive(self, call: Call, lease: Lease, seconds: float) -> None:
        """Ollama ignores it on /v1. A runner keeps the value, so once is enough while requests wait."""
        is_needed = call.operation.dialect is not ollama.DIALECT and lease.candidate.target.server.is_ollama
        if (
            is_needed
            and not lease.candidate.server_model.warm
            and (lease.cold or not lease.candidate.server_model.model.waiting)
        ):
            with contextlib.suppress(GatewayError, TimeoutError):
                async with asyncio.timeout(limits.CONNECT_SECONDS):
                    await self._model_control.load(lease.candidate, seconds)

    async def _unload(self, call: Call) -> bytes:
        """Goes to every holder, as /api/ps can list the model under another name with the same weights."""
        last, guard = None, Guard(self._watchdog, call.exchange.receive)
        targets = [
            target for target in call.served_model.targets if call.exchange.caller.admin or not target.is_warm
        ]
        if call.served_model.targets and not targets:
            raise GatewayError(
                403, f"model '{call.request.model}' is kept warm, and only an admin key may unload it"
            )
        await count_request(self._dispatcher.sharing, call.exchange)
        for target in targets:
            if target.server.health == "up":
                call.target = target
                try:
                    with guard.calling(target.server, call.timeouts.first_byte):
                        last = await self._attempts.run(call, target, guard)
                except UpstreamError as fault:
                    self._failed(call, target, fault)
                if watcher := self._inventory.watcher_of(target.server):
                    watcher.probe_now(listing=False)
        if call.failure or last is None:
            raise call.failure or unavailable(call)
        return last
