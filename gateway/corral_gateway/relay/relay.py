"""A request's path: read it, find its model, place it, and pass the reply on."""

import asyncio
import contextlib
import time

from corral_gateway import limits
from corral_gateway.client import Client
from corral_gateway.errors import Refusal, ServerFault
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.relay.call import Call
from corral_gateway.relay.errands import Errands
from corral_gateway.relay.upstream import Answer, Upstream
from corral_gateway.relay.watchdog import Guard, Watchdog
from corral_gateway.scheduling.placement import choose
from corral_gateway.scheduling.routing import Tiers, embedding_tiers, generation_tiers
from corral_gateway.telemetry.metrics import Metrics
from corral_gateway.wire import ollama, operations
from corral_gateway.wire.dialect import Destination, Operation, Reply
from corral_pool.snapshot import DEFAULT_THINK_LEVEL


class Relay:
    def __init__(self, inventory: Inventory, upstream: Upstream, metrics: Metrics, body_limit: int) -> None:
        self._inventory = inventory
        self._upstream = upstream
        self._metrics = metrics
        self._body_limit = body_limit
        self._errands = Errands(upstream)
        self._watchdog = Watchdog()

    async def serve(self, client: Client, operation: Operation) -> None:
        """Raises a Refusal only before the request is matched to a model."""
        ask = operation.read(
            await client.read_body(self._body_limit), client.headers.get(b"content-type", b"")
        )
        offer = await self._inventory.find(ask.model, client.caller)
        call = Call(client, operation, ask, offer, time.monotonic())
        try:
            if operation.unloads(ask):
                last = await self._unload(call)
            else:
                last = await self._place(
                    call, embedding_tiers(offer) if operation.embeds else generation_tiers(offer, ask)
                )
        except Refusal as refusal:
            call.status = refusal.status
            self._metrics.record(call, time.monotonic())
            await operation.dialect.refuse(client, refusal, _served_by(call))
        else:
            # Counted first, so that a scrape after the reply includes it.
            call.status = 200
            self._metrics.record(call, time.monotonic())
            if client.started:
                await client.write(last, last=True)
            else:
                await client.reply(
                    200, call.plain_type or operation.dialect.json_type, last, _served_by(call)
                )
            await self._keep_alive(call)

    async def _keep_alive(self, call: Call) -> None:
        route, target = call.offer.route, call.target
        if not route or route.keep_alive is None or call.operation.dialect is ollama.DIALECT:
            return
        if target and target.server.endpoint.protocol == "Ollama" and not target.server.inflight:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(limits.CONNECT_SECONDS):
                    await self._errands.keep_alive(target, call.sent_model, route.keep_alive)

    async def _unload(self, call: Call) -> bytes:
        """Goes to every holder, as /api/ps can list the model under another name with the same weights."""
        holders = [target for target in call.offer.targets if target.server.health == "up"]
        if not holders:
            raise _unavailable(call, call.offer.choices)
        return [await self._place(call, ((target,),)) for target in holders][-1]

    async def _place(self, call: Call, tiers: Tiers) -> bytes:
        """Tries servers until one answers. Returns the part of the reply that is still to be sent."""
        tried: set[Target] = set()
        failure = None
        guard = Guard(self._watchdog, call.client.receive)
        while target := choose(tiers, tried):
            call.target = target
            guard.server = target.server
            target.server.inflight += 1
            try:
                with guard:
                    return await self._attempt(call, target, guard)
            except ServerFault as fault:
                if watcher := self._inventory.watcher_of(target.server):
                    watcher.probe_now()
                message = f"server {target.server.title} failed: {fault.message}"
                failure = Refusal(fault.status, message, retry_after=fault.retry_after)
                if call.client.started:
                    break
                call.usage = None
                tried.add(target)
            finally:
                target.server.inflight -= 1
        raise failure or _unavailable(call, tiers)

    async def _attempt(self, call: Call, target: Target, guard: Guard) -> bytes:
        needs, known = call.operation.needs, target.model.capabilities
        if needs and known and needs not in known and target.server.is_ollama:
            raise Refusal(400, f'"{call.ask.model}" does not support {needs}')
        outbound = operations.outbound(call.operation, call.ask, await self._destination(call, target))
        if isinstance(outbound, bytes):
            return outbound
        call.usage, call.plain_type = outbound.reply.usage, outbound.reply.plain_type
        answer = await self._upstream.post(
            target.server, outbound.path, outbound.body, call.client.passed_on, outbound.content_type
        )
        try:
            if answer.status != 200:
                call.usage = None
                raise await answer.refusal(call.sent_model, call.ask.model)
            # Ollama answers a load call with one plain object, even when asked to stream.
            if call.ask.stream and answer.streams:
                return await self._pump(call, answer, outbound.reply, guard)
            return outbound.reply.plain(await answer.read_all(limits.UPSTREAM_REPLY_BYTES))
        finally:
            answer.close()

    async def _destination(self, call: Call, target: Target) -> Destination:
        route, options, protocol = call.offer.route, target.backend.options, target.server.endpoint.protocol
        call.sent_model = target.model.name
        if route is None:
            return Destination(call.sent_model, protocol, options, None, DEFAULT_THINK_LEVEL)
        if protocol == "Ollama" and (uncarried := call.operation.uncarried(options)):
            call.sent_model = await self._errands.derive(target, uncarried, call.client.passed_on)
        return Destination(call.sent_model, protocol, options, route.keep_alive, route.think_level)

    async def _pump(self, call: Call, answer: Answer, reply: Reply, guard: Guard) -> bytes:
        client = call.client
        while True:
            data = await answer.read()
            guard.heard = True
            out = reply.feed(data or reply.frame_end)
            if out and not client.started:
                call.first_byte = time.monotonic()
                await client.start(200, call.operation.dialect.stream_type, _served_by(call))
            if reply.finished:
                await answer.finish()
                return out
            if out:
                await client.write(out)
            if reply.failure is not None:
                raise ServerFault(502, reply.failure)
            if not data and reply.usage.repeating:
                raise Refusal(502, "the model kept repeating itself, and the server gave up")
            if not data:
                raise ServerFault(502, "its answer ended early")


def _served_by(call: Call) -> list[tuple[bytes, bytes]]:
    return [(b"x-corral-endpoint", call.target.server.title.encode())] if call.target else []


def _unavailable(call: Call, tiers: Tiers) -> Refusal:
    down = {f"{target.server.title} ({target.server.problem})": None for tier in tiers for target in tier}
    why = f"every server that has it is down: {', '.join(list(down)[:5])}" if down else "no server has it"
    return Refusal(503, f"model '{call.ask.model}' is unavailable: {why}", retry_after=2)
