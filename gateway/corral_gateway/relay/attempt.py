"""One try at one server: send the request, and pass the reply on."""

from collections.abc import Callable
from time import monotonic

from corral_gateway import limits
from corral_gateway.errors import Cut, Refusal, ServerFault
from corral_gateway.inventory.catalog import Target
from corral_gateway.relay.background import WARM_SECONDS
from corral_gateway.relay.call import Call
from corral_gateway.relay.errands import Errands
from corral_gateway.relay.upstream import Answer, Upstream
from corral_gateway.relay.watchdog import Guard
from corral_gateway.wire import operations
from corral_gateway.wire.dialect import Destination, Reply
from corral_pool.snapshot import DEFAULT_THINK_LEVEL


class Attempts:
    def __init__(self, upstream: Upstream, errands: Errands, on_first_byte: Callable[[Call], None]) -> None:
        self._upstream = upstream
        self._errands = errands
        self._on_first_byte = on_first_byte

    async def run(self, call: Call, target: Target, guard: Guard) -> bytes:
        """Returns the part of the reply that is still to be sent."""
        operation, ask, server, route = call.operation, call.ask, target.server, call.offer.route
        needs = operation.needs
        if needs and server.is_ollama and needs not in (target.model.capabilities or [needs]):
            raise Refusal(400, f'"{ask.model}" does not support {needs}')
        options, protocol, model = target.backend.options, server.endpoint.protocol, target.model.name
        if options and protocol == "Ollama" and (uncarried := operation.uncarried(options)):
            model = await self._errands.derive(target, uncarried, call.client.passed_on)
        keep_alive, think_level = (
            (route.keep_alive, route.think_level) if route else (None, DEFAULT_THINK_LEVEL)
        )
        if server.endpoint.models and not call.client.caller.admin and target.is_warm:
            # In place of the client's own, which could unload it.
            keep_alive = keep_alive if keep_alive and not 0 < keep_alive < WARM_SECONDS else WARM_SECONDS
        outbound = operations.outbound(
            operation, ask, Destination(model, protocol, options, keep_alive, think_level)
        )
        if isinstance(outbound, bytes):
            return outbound
        reply = outbound.reply
        call.usage, call.plain_type = reply.usage, reply.plain_type
        answer = await self._upstream.post(
            server, outbound.path, outbound.body, call.client.passed_on, outbound.content_type
        )
        try:
            if answer.status != 200:
                call.usage = None
                raise await answer.refusal(model, ask.model)
            # Ollama answers a load call with one plain object, even when asked to stream.
            if ask.stream and answer.streams:
                return await self._pump(call, answer, reply, guard)
            return reply.plain(await answer.read_all(limits.UPSTREAM_REPLY_BYTES))
        finally:
            answer.close()

    async def _pump(self, call: Call, answer: Answer, reply: Reply, guard: Guard) -> bytes:
        client, out = call.client, b""

        def take(data: bytes) -> bool:
            """Most chunks need no more than this. It leaves the others in `out`."""
            nonlocal out
            guard.heard = True
            out = reply.feed(data)
            return not reply.finished and reply.failure is None and (not out or client.write_now(out))

        while True:
            if has_ended := not await answer.pipe(take):
                out = reply.feed(reply.frame_end)
            if out and not client.started:
                call.first_byte = monotonic()
                self._on_first_byte(call)
                guard.expect_chunks(call.timeouts.idle)
                await client.start(200, call.operation.dialect.stream_type, call.reply_headers())
            if reply.finished:
                await answer.finish()
                return out
            if out:
                guard.writing = True
                await client.write(out)
                guard.writing = False
            if reply.failure is not None:
                raise ServerFault(502, reply.failure)
            if has_ended and reply.usage.repeating:
                raise Refusal(502, "the model kept repeating itself, and the server gave up")
            if has_ended:
                raise Cut(502, "its answer ended early")
