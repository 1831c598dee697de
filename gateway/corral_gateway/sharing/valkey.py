"""Slots and quotas that hold across replicas.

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
from corral_gateway.sharing.ledger import Ledger
from corral_gateway.sharing.link import LIFETIME, PATIENCE, Link, LinkLost
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.sharing.mirror import Mirror
from corral_gateway.sharing.peer_messages import Beat, Claim, News
from corral_gateway.sharing.slots import Slots
from corral_pool.snapshot import Limits

log = logging.getLogger(__name__)

_BEAT = 0.25
_ASK_AGAIN = 0.05
_REJOIN = 1.0
# Gateways lose Valkey and find it again one by one, so for this long a missing one still counts.
_MISSED = 10.0


class ValkeyCoordinator(LocalCoordinator):
    confirms_leases = True

    def __init__(self, url: str, scheduler: Scheduler, replicas: int) -> None:
        """`replicas` is how many there are taken to be until Valkey has said."""
        super().__init__()
        self.split = self._replicas = replicas
        self._link = Link(url)
        self._scheduler = scheduler
        self._mirror = Mirror(scheduler)
        self._slots = Slots()
        self._ledger = Ledger(self._accounts)
        self._stand_ins: dict[ServerModel, list[Ticket]] = {}  # in the slots that we were refused
        self._due = asyncio.Event()
        self._beat_is_due = False
        self._asked_at = math.inf
        self._counted_at = -math.inf
        self._problem: str | None = None

    async def run(self) -> None:
        while True:
            try:
                async with self._link.connected():
                    await self._share()
            except (LinkLost, TimeoutError) as lost:
                self._report(str(lost) or "it did not answer in time")
            except Exception as error:  # requests can do without sharing, but not without the gateway
                self._report(f"sharing failed with {type(error).__name__}", error)
            finally:
                self._set_connected(False)
            await asyncio.sleep(_REJOIN)

    async def aclose(self) -> None:
        """Books what is still owed, and hands back its place."""
        if self._problem is None and self._counted_at > -math.inf:
            with contextlib.suppress(LinkLost, TimeoutError):
                async with asyncio.timeout(4 * PATIENCE), self._link.connected():
                    rows = self._ledger.rows(self._ledger.unsent)
                    await self._link.exchange([], rows, News([], [], Beat([], [])), lifetime=0)

    async def take(self, ticket: Ticket) -> bool:
        assert ticket.lease is not None
        hold = self._slots.want(ticket, ticket.lease)
        if self.connected:
            self._due.set()
        else:
            self._answer_alone()
        if await hold.answer:
            return True
        del self._slots.holds[ticket]
        stand_in, decided = self._scheduler.refuse(ticket, monotonic())
        if hold.server_model not in self._stand_ins:
            asyncio.get_running_loop().call_later(_ASK_AGAIN, self._look_again, {hold.server_model})
        self._stand_ins.setdefault(hold.server_model, []).append(stand_in)
        self.on_decided(decided)
        return False

    def give_back(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> None:
        if self._slots.give_back(ticket, ending, output, timing):
            self._due.set()

    async def admit(self, caller: str, limits: Limits, tokens: int) -> Balance:
        self._ledger.limits[caller] = limits
        if not self.connected:
            return await super().admit(caller, limits, tokens)
        answer: asyncio.Future[Balance] = asyncio.get_running_loop().create_future()
        self._ledger.entry(caller, limits).asks.append((tokens, answer))
        self._due.set()
        try:
            return await answer
        except asyncio.CancelledError:
            if answer.done() and not answer.cancelled() and answer.result().admitted:
                self.settle(caller, limits, -tokens)
            raise

    def settle(self, caller: str, limits: Limits, more_tokens: int) -> None:
        if not self.connected:
            super().settle(caller, limits, more_tokens)
            return
        self._accounts[caller].settle(more_tokens)
        self._ledger.entry(caller, limits).owed += more_tokens
        self._due.set()

    async def _share(self) -> None:
        """Ends only by an error."""
        self._beat_is_due, self._counted_at = True, monotonic()
        async with asyncio.timeout(PATIENCE):
            await self._exchange()
        self._set_connected(True)
        self._problem = None
        log.info("Sharing slots and quotas through Valkey")
        # Not a TaskGroup, which loses our cancellation if a task fails at the same moment.
        tasks = [asyncio.create_task(work()) for work in (self._send, self._listen, self._beat)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _report(self, problem: str, fault: Exception | None = None) -> None:
        if problem != self._problem:
            self._problem = problem
            text = "Going on without Valkey, with 1/%d of each limit: %s"
            log.warning(text, self._replicas, problem, exc_info=fault)

    def _set_connected(self, connected: bool) -> None:
        self.connected = connected
        if not connected:
            self._answer_alone()
            self._ledger.answer_alone(monotonic(), self._replicas)
            self._mirror.forget(math.inf, monotonic())
            self._after_news()
        if self.split != (split := 1 if connected else self._replicas):
            self.split = split
            self.on_split()

    def _answer_alone(self) -> None:
        slots = self._slots
        for hold in [hold for holds in slots.wanted.values() for hold in holds]:
            slots.answer(hold, granted=True)
        slots.wanted, slots.freed, slots.in_turn = {}, [], set()

    async def _send(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await self._exchange()

    async def _beat(self) -> None:
        """Also the deadline of the call that is out, which is cheaper than a timer for each."""
        while True:
            overdue = monotonic() - self._asked_at > PATIENCE
            self._beat_is_due, asked_at = True, self._asked_at
            self._due.set()
            self._mirror.forget(monotonic() - LIFETIME, monotonic())
            self._mirror.touched |= self._slots.in_turn
            self._after_news()
            # After a stall of our own, the answer may be there and not yet read.
            await asyncio.sleep(0.01 if overdue else _BEAT)
            if overdue and asked_at == self._asked_at:
                raise TimeoutError

    async def _listen(self) -> None:
        async for peer, took, freed, beat in self._link.listen():
            self._mirror.hear(peer, took, freed, beat, monotonic())
            self._after_news()

    def _after_news(self) -> None:
        mirror = self._mirror
        decided, touched, mirror.decided, mirror.touched = mirror.decided, mirror.touched, [], set()
        self.on_decided(decided)
        self._look_again(touched)

    def _look_again(self, server_models: set[ServerModel]) -> None:
        for server_model in server_models:
            for stand_in in self._stand_ins.pop(server_model, ()):
                self.on_decided(self._scheduler.finish(stand_in, Ending.NEUTRAL, monotonic()))
            # A slot that our scheduler leaves free must not be kept for us.
            runner = server_model.host.runners.get(server_model.model)
            is_full = runner is not None and len(runner.busy) >= runner.parallel
            # A lease that is about to be asked for keeps our place too.
            waits = is_full and (
                server_model in self._slots.in_turn or server_model.model in self._scheduler.queues.by_model
            )
            if self.connected and self._slots.set_in_turn(server_model, waits):
                self._due.set()

    async def _exchange(self) -> None:
        slots, beat = self._slots, self._heartbeat() if self._beat_is_due else None
        wanted, freed, quotas = slots.wanted, slots.freed, self._ledger.unsent
        slots.wanted, slots.freed, self._ledger.unsent = {}, [], {}
        waiting = self._scheduler.queues.by_model
        slots.in_turn -= {server_model for server_model in wanted if server_model.model not in waiting}
        counters = [
            (
                f"{server_model.host.name} {server_model.model.weights}",
                server_model.parallel,
                slots.held[server_model],
                len(holds),
                server_model in slots.in_turn,
                any(hold.cold for hold in holds) and server_model.host.name,
            )
            for server_model, holds in wanted.items()
        ]
        news = News([[hold.news for hold in holds] for holds in wanted.values()], freed, beat)
        self._asked_at = monotonic()
        try:
            replicas, granted, balances = await self._link.exchange(counters, self._ledger.rows(quotas), news)
        except BaseException:
            for server_model, holds in wanted.items():
                slots.wanted.setdefault(server_model, []).extend(holds)
            self._ledger.put_back(quotas)
            raise
        finally:
            self._asked_at = math.inf
        now = monotonic()
        if replicas >= self._replicas or now > self._counted_at + _MISSED:
            self._replicas, self._counted_at = replicas, now
        for (server_model, holds), count in zip(wanted.items(), granted, strict=True):
            if count < len(holds):
                slots.in_turn.add(server_model)
            for number, hold in enumerate(holds):
                slots.answer(hold, granted=number < count)
        if quotas:
            self._ledger.answer(quotas, balances, now, self._replicas)
        if slots.wanted or self._ledger.unsent:  # granted to a client that has left
            self._due.set()

    def _heartbeat(self) -> Beat:
        """Restates all that we hold, which also fills a Valkey that has restarted."""
        self._beat_is_due, slots, now = False, self._slots, monotonic()
        for server_model in (*slots.held, *slots.in_turn):
            slots.restate(server_model)
        self._ledger.restate()
        claims = [
            Claim((host.name, model.weights), now - rank(runner.claim))
            for host in self._scheduler.hosts.values()
            for model, runner in host.runners.items()
            if runner.claim is not None and runner.claim.line is not None
        ]
        return Beat([hold.news.id for hold in slots.holds.values()], claims)
