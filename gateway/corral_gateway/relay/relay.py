"""A request's path: read it, find its model, place it, and pass the reply on."""

import time
from collections.abc import Sequence

from corral_gateway import limits
from corral_gateway.access.keys import Caller
from corral_gateway.client import Client
from corral_gateway.errors import Refusal, ServerFault
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.relay.call import Call
from corral_gateway.relay.upstream import Answer, Upstream
from corral_gateway.relay.watchdog import Guard, Watchdog
from corral_gateway.scheduling.placement import choose
from corral_gateway.telemetry.metrics import Metrics
from corral_gateway.wire.dialect import Operation, Reply


class Relay:
    def __init__(self, inventory: Inventory, upstream: Upstream, metrics: Metrics) -> None:
        self._inventory = inventory
        self._upstream = upstream
        self._metrics = metrics
        self._watchdog = Watchdog()

    async def serve(self, client: Client, caller: Caller, operation: Operation) -> None:
        """Raises a Refusal only before the request is matched to a model."""
        ask = operation.read(await client.read_body(limits.BODY_BYTES))
        call = Call(client, caller, operation, ask, await self._inventory.find(ask.model), time.monotonic())
        try:
            last = await (
                self._unload(call) if operation.unloads(ask) else self._place(call, call.offer.targets)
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
                await client.reply(200, operation.dialect.json_type, last, _served_by(call))

    async def _unload(self, call: Call) -> bytes:
        """Goes to every holder, as /api/ps can list the model under another name with the same weights."""
        holders = [target for target in call.offer.targets if target.server.health == "up"]
        if not holders:
            raise _unavailable(call)
        return [await self._place(call, [target]) for target in holders][-1]

    async def _place(self, call: Call, targets: Sequence[Target]) -> bytes:
        """Tries servers until one answers. Returns the part of the reply that is still to be sent."""
        tried: set[Target] = set()
        failure = None
        guard = Guard(self._watchdog, call.client.receive)
        while target := choose(targets, tried):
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
        raise failure or _unavailable(call)

    async def _attempt(self, call: Call, target: Target, guard: Guard) -> bytes:
        outbound = call.operation.outbound(call.ask, target.model.name)
        call.usage = outbound.reply.usage
        answer = await self._upstream.post(target.server, outbound.path, outbound.body)
        try:
            if answer.status != 200:
                call.usage = None
                raise await answer.refusal()
            # Ollama answers a load call with one plain object, even when asked to stream.
            if call.ask.stream and answer.streams:
                return await self._pump(call, answer, outbound.reply, guard)
            return outbound.reply.plain(await answer.read_all(limits.UPSTREAM_REPLY_BYTES))
        finally:
            answer.close()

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


def _unavailable(call: Call) -> Refusal:
    down = {f"{target.server.title} ({target.server.problem})": None for target in call.offer.targets}
    why = f"every server that has it is down: {', '.join(list(down)[:5])}" if down else "no server has it"
    return Refusal(503, f"model '{call.ask.model}' is unavailable: {why}", retry_after=2)
