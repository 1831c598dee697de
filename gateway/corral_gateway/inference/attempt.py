"""One try at one server: send the request, and pass the reply on."""

from collections.abc import Callable
from time import monotonic

from corral_gateway import limits
from corral_gateway.errors import ConnectionLost, GatewayError, UpstreamError
from corral_gateway.inference.background import WARM_SECONDS
from corral_gateway.inference.call import Call
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.watchdog import Guard
from corral_gateway.inventory.catalog import Target
from corral_gateway.upstream.client import Upstream, UpstreamResponse
from corral_gateway.wire import operations
from corral_gateway.wire.dialect import Destination, Reply
from corral_pool.snapshot import DEFAULT_THINK_LEVEL


class Attempts:
    def __init__(
        self, upstream: Upstream, model_control: ModelControl, on_first_byte: Callable[[Call], None]
    ) -> None:
        self._upstream = upstream
        self._model_control = model_control
        self._on_first_byte = on_first_byte

    async def run(self, call: Call, target: Target, guard: Guard) -> bytes:
        """Returns the part of the reply that is still to be sent."""
        operation, request, server, route = (
            call.operation,
            call.request,
            target.server,
            call.served_model.route,
        )
        needs = operation.needs
        if needs and server.is_ollama and needs not in (target.model.capabilities or [needs]):
            raise GatewayError(400, f'"{request.model}" does not support {needs}')
        options, protocol, model = target.backend.options, server.endpoint.protocol, target.model.name
        if options and protocol == "Ollama" and (uncarried := operation.uncarried(options)):
            model = await self._model_control.derive(target, uncarried, call.exchange.upstream_headers)
        keep_alive, think_level = (
            (route.keep_alive, route.think_level) if route else (None, DEFAULT_THINK_LEVEL)
        )
        if server.endpoint.models and not call.exchange.caller.admin and target.is_warm:
            # In place of the client's own, which could unload it.
            keep_alive = keep_alive if keep_alive and not 0 < keep_alive < WARM_SECONDS else WARM_SECONDS
        outbound = operations.outbound(
            operation, request, Destination(model, protocol, options, keep_alive, think_level)
        )
        if isinstance(outbound, bytes):
            return outbound
        reply = outbound.reply
        call.usage, call.plain_type = reply.usage, reply.plain_type
        response = await self._upstream.post(
            server, outbound.path, outbound.body, call.exchange.upstream_headers, outbound.content_type
        )
        try:
            if response.status != 200:
                call.usage = None
                raise await response.refusal(model, request.model)
            # Ollama answers a load call with one plain object, even when asked to stream.
            if request.stream and response.streams:
                return await self._pump(call, response, reply, guard)
            return reply.plain(await response.read_all(limits.UPSTREAM_REPLY_BYTES))
        finally:
            response.close()

    async def _pump(self, call: Call, response: UpstreamResponse, reply: Reply, guard: Guard) -> bytes:
        exchange, out = call.exchange, b""

        def take(data: bytes) -> bool:
            """Most chunks need no more than this. It leaves the others in `out`."""
            nonlocal out
            guard.heard = True
            out = reply.feed(data)
            return not reply.finished and reply.failure is None and (not out or exchange.write_now(out))

        while True:
            if has_ended := not await response.pipe(take):
                out = reply.feed(reply.frame_end)
            if out and not exchange.started:
                call.first_byte = monotonic()
                self._on_first_byte(call)
                guard.expect_chunks(call.timeouts.idle)
                await exchange.start(200, call.operation.dialect.stream_type, call.reply_headers())
            if reply.finished:
                await response.finish()
                return out
            if out:
                guard.writing = True
                await exchange.write(out)
                guard.writing = False
            if reply.failure is not None:
                raise UpstreamError(502, reply.failure)
            if has_ended and reply.usage.repeating:
                raise GatewayError(502, "the model kept repeating itself, and the server gave up")
            if has_ended:
                raise ConnectionLost(502, "its answer ended early")
