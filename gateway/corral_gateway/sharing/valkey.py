"""The coordinator that makes slots and quotas hold across replicas.

All that happens in one turn of the event loop goes to Valkey in one call, and one call is out at a time.
"""

import asyncio
import contextlib
import logging
import math
from time import monotonic

from corral_gateway.access.quota import Balance
from corral_gateway.scheduling.fairness import rank
from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Ticket
from corral_gateway.sharing.client import (
    CALL_TIMEOUT,
    HEARTBEAT_TTL,
    SlotRow,
    ValkeyClient,
    ValkeyUnavailable,
)
from corral_gateway.sharing.local import Answers, LocalCoordinator
from corral_gateway.sharing.mirror import PeerMirror
from corral_gateway.sharing.peer_messages import Heartbeat, PeerMessage, SwapClaim
from corral_gateway.sharing.questions import Questions
from corral_gateway.sharing.quotas import Quotas
from corral_gateway.sharing.slots import Slots
from corral_pool.snapshot import Limits

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
_RETRY_DENIED_SECONDS = 0.05
_RECONNECT_SECONDS = 1.0
# Gateways lose Valkey and find it again one by one, so for this long a missing one still counts.
_MISSING_REPLICA_SECONDS = 10.0


class ValkeyCoordinator(LocalCoordinator):
    """Has Valkey confirm each lease and admission. Without Valkey it keeps to its part of each limit."""

    confirms_leases = True

    def __init__(self, url: str, scheduler: Scheduler, replicas: int) -> None:
        """`replicas` is the number of gateways to assume until Valkey has counted them."""
        super().__init__()
        self.split = self.replicas = replicas
        self._client = ValkeyClient(url)
        self._client.on_question = self._answer
        self._questions = Questions(url, self._client.name)
        self._scheduler = scheduler
        self._mirror = PeerMirror(scheduler)
        self._slots = Slots()
        self._quotas = Quotas(self._accounts)
        self._placeholders: dict[ServerModel, list[Ticket]] = {}  # tickets that occupy denied slots
        self._has_unsent = asyncio.Event()
        self._heartbeat_is_due = False
        self._sent_at = math.inf
        self._counted_at = -math.inf
        self._problem: str | None = None

    async def run(self) -> None:
        sweeping = asyncio.create_task(super().run())
        try:
            await self._stay_connected()
        finally:
            sweeping.cancel()

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self._client.connected():
                    await self._run_connection()
            except (ValkeyUnavailable, TimeoutError) as error:
                self._log_fallback(str(error) or "it did not answer in time")
            except Exception as error:  # requests can do without sharing, but not without the gateway
                self._log_fallback(f"sharing failed with {type(error).__name__}", error)
            finally:
                self._set_connected(False)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def aclose(self) -> None:
        """Sends the charges that are still owed, and deregisters this gateway."""
        await self._questions.aclose()
        if self._problem is None and self._counted_at > -math.inf:
            with contextlib.suppress(ValkeyUnavailable, TimeoutError):
                async with asyncio.timeout(4 * CALL_TIMEOUT), self._client.connected():
                    rows = self._quotas.rows(self._quotas.unsent, monotonic())
                    await self._client.exchange([], rows, PeerMessage([], [], Heartbeat([], [])), ttl=0)

    async def ask_peers(self, question: bytes) -> Answers | None:
        if not self.connected:
            return None
        return await self._questions.ask(question) if self.replicas > 1 else Answers(0, [])

    def _answer(self, message: bytes) -> None:
        if self.answer_peer is not None:
            self._questions.answer(message, self.answer_peer)

    async def confirm(self, ticket: Ticket) -> bool:
        assert ticket.lease is not None
        request = self._slots.request(ticket, ticket.lease)
        if self.connected:
            self._has_unsent.set()
        else:
            self._grant_locally()
        if await request.granted:
            return True
        del self._slots.requests[ticket]
        placeholder, decided = self._scheduler.yield_to_peer(ticket, monotonic())
        if request.server_model not in self._placeholders:
            asyncio.get_running_loop().call_later(
                _RETRY_DENIED_SECONDS, self._retry_denied, {request.server_model}
            )
        self._placeholders.setdefault(request.server_model, []).append(placeholder)
        self.on_decided(decided)
        return False

    def release(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> None:
        if self._slots.release(ticket, ending, output, timing):
            self._has_unsent.set()

    async def admit(self, caller: str, limits: Limits, tokens: int, since: float | None = None) -> Balance:
        self._quotas.limits[caller] = limits
        if since is not None:
            self._quotas.waiting[caller] = since, limits
        if not self.connected:
            return await super().admit(caller, limits, tokens)
        result: asyncio.Future[Balance] = asyncio.get_running_loop().create_future()
        self._quotas.update_for(caller, limits).admissions.append((tokens, result))
        self._has_unsent.set()
        try:
            return await result
        except asyncio.CancelledError:
            if result.done() and not result.cancelled() and result.result().admitted:
                self.settle(caller, limits, -tokens)
            raise

    def stop_waiting(self, caller: str) -> None:
        if waiting := self._quotas.waiting.pop(caller, None):
            self._quotas.update_for(caller, waiting[1])
            self._has_unsent.set()

    def settle(self, caller: str, limits: Limits, more_tokens: int) -> None:
        if not self.connected:
            super().settle(caller, limits, more_tokens)
            return
        account = self._accounts[caller]
        account.refill(limits, monotonic(), self.replicas)
        account.settle(more_tokens)
        self._quotas.update_for(caller, limits).owed += more_tokens
        self._has_unsent.set()

    def _drop_idle_accounts(self, now: float) -> None:
        super()._drop_idle_accounts(now)
        if not self.connected:
            self._quotas.forget_callers_without_account()

    async def _run_connection(self) -> None:
        """Runs the calls, the subscription and the heartbeats of one connection, until one of them fails."""
        self._heartbeat_is_due, self._counted_at = True, monotonic()
        async with asyncio.timeout(CALL_TIMEOUT):
            await self._exchange()
        self._set_connected(True)
        self._problem = None
        log.info("Sharing slots and quotas through Valkey")
        # Not a TaskGroup, which loses our cancellation if a task fails at the same moment.
        tasks = [asyncio.create_task(work()) for work in (self._send, self._listen, self._send_heartbeats)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _log_fallback(self, problem: str, fault: Exception | None = None) -> None:
        if problem != self._problem:
            self._problem = problem
            text = "Going on without Valkey, with 1/%d of each limit: %s"
            log.warning(text, self.replicas, problem, exc_info=fault)

    def _set_connected(self, connected: bool) -> None:
        self.connected = connected
        if not connected:
            self._grant_locally()
            self._quotas.admit_locally(monotonic(), self.replicas)
            self._mirror.expire(math.inf, monotonic())
            self._apply_peer_changes()
        if self.split != (split := 1 if connected else self.replicas):
            self.split = split
            self.on_split()
        self.on_room()

    def _grant_locally(self) -> None:
        """Grants every unsent slot request, as the scheduler keeps to our part of the slots by itself."""
        slots = self._slots
        for request in [request for requests in slots.unsent.values() for request in requests]:
            slots.resolve(request, granted=True)
        slots.unsent, slots.released, slots.queued = {}, [], set()

    async def _send(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            await self._exchange()

    async def _send_heartbeats(self) -> None:
        """Schedules heartbeats, and times out the call in flight, which is cheaper than a timer for each."""
        while True:
            overdue = monotonic() - self._sent_at > CALL_TIMEOUT
            self._heartbeat_is_due, sent_at = True, self._sent_at
            self._has_unsent.set()
            self._mirror.expire(monotonic() - HEARTBEAT_TTL, monotonic())
            self._mirror.changed |= self._slots.queued
            self._apply_peer_changes()
            self.on_room()
            # After a stall of our own, the answer may be there and not yet read.
            await asyncio.sleep(0.01 if overdue else _HEARTBEAT_SECONDS)
            if overdue and sent_at == self._sent_at:
                raise TimeoutError

    async def _listen(self) -> None:
        async for peer, acquired, released, heartbeat in self._client.listen():
            self._mirror.apply(peer, acquired, released, heartbeat, monotonic())
            self._apply_peer_changes()
            if released:
                self.on_room()

    def _apply_peer_changes(self) -> None:
        mirror = self._mirror
        decided, changed, mirror.decided, mirror.changed = mirror.decided, mirror.changed, [], set()
        if mirror.loaded:
            self.on_peer_loads(mirror.loaded)
            mirror.loaded = set()
        self.on_decided(decided)
        self._retry_denied(changed)

    def _retry_denied(self, server_models: set[ServerModel]) -> None:
        """Lets our scheduler try these models' denied slots again, and updates our place in their queues."""
        for server_model in server_models:
            for placeholder in self._placeholders.pop(server_model, ()):
                self.on_decided(self._scheduler.finish(placeholder, Ending.NEUTRAL, monotonic()))
            # A slot that our scheduler leaves free must not be kept for us.
            runner = server_model.host.runners.get(server_model.model)
            is_full = runner is not None and len(runner.busy) >= runner.parallel
            # A lease that is about to be asked for keeps our place too.
            waits = is_full and (
                server_model in self._slots.queued or server_model.model in self._scheduler.queues.by_model
            )
            if self.connected and self._slots.set_queued(server_model, waits):
                self._has_unsent.set()

    async def _exchange(self) -> None:
        slots, heartbeat = self._slots, self._heartbeat() if self._heartbeat_is_due else None
        requested, released, quotas = slots.unsent, slots.released, self._quotas.unsent
        slots.unsent, slots.released, self._quotas.unsent = {}, [], {}
        waiting = self._scheduler.queues.by_model
        slots.queued -= {server_model for server_model in requested if server_model.model not in waiting}
        counters: list[SlotRow] = [
            (
                f"{server_model.host.name} {server_model.model.weights}",
                server_model.shared_limit,
                slots.held[server_model],
                len(requests),
                server_model in slots.queued,
                any(request.cold for request in requests) and server_model.host.name,
            )
            for server_model, requests in requested.items()
        ]
        message = PeerMessage(
            [[request.message for request in requests] for requests in requested.values()],
            released,
            heartbeat,
        )
        self._sent_at = monotonic()
        try:
            replicas, granted, balances = await self._client.exchange(
                counters, self._quotas.rows(quotas, self._sent_at), message
            )
        except BaseException:
            for server_model, requests in requested.items():
                slots.unsent.setdefault(server_model, []).extend(requests)
            self._quotas.requeue(quotas)
            raise
        finally:
            self._sent_at = math.inf
        now = monotonic()
        if replicas >= self.replicas or now > self._counted_at + _MISSING_REPLICA_SECONDS:
            self.replicas, self._counted_at = replicas, now
        for (server_model, requests), count in zip(requested.items(), granted, strict=True):
            if count < len(requests):
                slots.queued.add(server_model)
            for number, request in enumerate(requests):
                slots.resolve(request, granted=number < count)
        if quotas:
            self._quotas.apply(quotas, balances, now, self.replicas)
        if slots.unsent or self._quotas.unsent:  # granted to a client that has left
            self._has_unsent.set()

    def _heartbeat(self) -> Heartbeat:
        """Makes a heartbeat, and has all that we hold sent again, which refills a restarted Valkey."""
        self._heartbeat_is_due, slots, now = False, self._slots, monotonic()
        for server_model in (*slots.held, *slots.queued):
            slots.mark_changed(server_model)
        self._quotas.resync()
        claims = [
            SwapClaim((host.name, model.weights), now - rank(runner.claim))
            for host in self._scheduler.hosts.values()
            for model, runner in host.runners.items()
            if runner.claim is not None and runner.claim in self._scheduler.queues.by_ticket
        ]
        return Heartbeat([request.message.id for request in slots.requests.values()], claims)
