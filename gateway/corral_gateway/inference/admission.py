"""Admitting a job under its key's limits. One that the key has no room for yet waits its turn.

A job that waits here holds no place, no tokens and no part of the scheduler's queue. Only the oldest of each
account asks the coordinator again, so the work for one event does not grow with the number that wait.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from corral_gateway.access.body_budget import BodyBudget, HeldBody
from corral_gateway.access.keys import Keyring
from corral_gateway.access.quota import may_wait, over_limit, reservation
from corral_gateway.errors import GatewayError
from corral_gateway.inference import failures
from corral_gateway.inference.job import Tokens, timeouts_of
from corral_gateway.inference.metering import longest_answer
from corral_gateway.inference.plans import JobTicket, queue_limit, queue_name
from corral_gateway.inference.run import Run
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.usage.meter import Meter
from corral_pool.snapshot import Limits

_OVERDUE = "this key's earlier requests left it no turn within the route's queue timeout"
_K = TypeVar("_K")


@dataclass(slots=True, eq=False)
class Reservation:
    """An admitted job's place among its key's requests, and the tokens set aside for it."""

    account: str
    limits: Limits
    tokens: int
    started: bool = False  # the job has had a slot


@dataclass(slots=True, eq=False)
class _Waiter:
    ticket: JobTicket
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    evicted: bool = False

    def evict(self) -> None:
        self.evicted = True
        self.woken.set()


class Admission:
    """Each account's waiting jobs, oldest first."""

    def __init__(
        self, coordinator: LocalCoordinator, meter: Meter, budget: BodyBudget, keyring: Callable[[], Keyring]
    ) -> None:
        self._coordinator = coordinator
        self._meter = meter
        self._budget = budget
        self._keyring = keyring
        self._waiters: dict[str, OrderedDict[_Waiter, None]] = {}  # by account
        self._lengths: Counter[tuple[str, str]] = Counter()  # by account and queue name
        self._unstarted: Counter[str] = Counter()  # by account: the tokens of jobs that wait for a slot
        coordinator.on_room = self._wake_each_oldest

    async def admit(self, run: Run, ticket: JobTicket) -> Reservation | None:
        """Waits for the job's turn, or raises its refusal. `settle` must follow. None if it has no limits."""
        if ticket.caller not in self._waiters:
            if (limits := run.job.caller.limits) is None:
                return None
            if reserved := await self._reserve(run, ticket, limits, None):
                return reserved
        if run.job.trace is not None:
            run.job.trace.waiting()
        ticket.arrived, waiter = monotonic(), _Waiter(ticket)
        body = HeldBody(ticket.caller, ticket.arrived, waiter.evict)
        try:
            self._join(waiter)
            with (
                self._budget.waiting(body, run.job.size, ticket.arrived),
                run.deadline.waiting(timeouts_of(ticket.served_model).queue, _OVERDUE),
            ):
                return await self._wait(run, waiter)
        finally:
            self._leave(waiter)
            run.waited = ticket.waited = monotonic() - ticket.arrived

    def start(self, reserved: Reservation | None) -> None:
        """Notes that the job no longer waits for its first slot."""
        if reserved and not reserved.started:
            reserved.started = True
            _add(self._unstarted, reserved.account, -reserved.tokens)

    def settle(self, reserved: Reservation, used: Tokens | None) -> None:
        """Gives the job's place to the next, and replaces its reservation with what was used."""
        self.start(reserved)
        self._wake_oldest(reserved.account)
        tokens = used.prompt + used.completion if used else 0
        self._coordinator.settle(reserved.account, reserved.limits, tokens - reserved.tokens)

    def keys_changed(self) -> None:
        """Has every waiting job look at its key again."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.woken.set()

    def waiting(self) -> Iterator[JobTicket]:
        return (waiter.ticket for waiters in self._waiters.values() for waiter in waiters)

    def lengths(self) -> Counter[str]:
        """How many jobs wait, by queue name."""
        lengths: Counter[str] = Counter()
        for (_, name), length in self._lengths.items():
            lengths[name] += length
        return lengths

    async def _wait(self, run: Run, waiter: _Waiter) -> Reservation | None:
        job, ticket = run.job, waiter.ticket
        while not waiter.evicted:
            waiter.woken.clear()
            if not self._keyring().still_allows(job.caller, job.request.model):
                raise failures.revoked()
            caller = self._keyring().renewed(job.caller)
            if caller.account != ticket.caller:  # another Secret now covers this ServiceAccount
                self._leave(waiter)
                ticket.caller = caller.account
                self._join(waiter)
            if waiter is next(iter(self._waiters[ticket.caller])):
                if caller.limits is None:
                    return None
                if reserved := await self._reserve(run, ticket, caller.limits, ticket.arrived):
                    return reserved
            await waiter.woken.wait()
        raise _too_many()

    async def _reserve(
        self, run: Run, ticket: JobTicket, limits: Limits, since: float | None
    ) -> Reservation | None:
        """Takes a place and an estimate from the caller's quota, or raises 429. None if the job must wait."""
        account, tokens = ticket.caller, reservation(limits, int(ticket.tokens), longest_answer(ticket))
        balance = await self._coordinator.admit(account, limits, tokens, since)
        replicas = self._coordinator.split
        if not balance.admitted and may_wait(limits, balance, tokens, self._unstarted[account], replicas):
            return None
        run.sink.show_balance(limits, balance)
        if not balance.admitted:
            raise over_limit(limits, balance, tokens, replicas)
        _add(self._unstarted, account, tokens)
        return Reservation(account, limits, tokens)

    def _join(self, waiter: _Waiter) -> None:
        ticket = waiter.ticket
        queue = ticket.caller, queue_name(ticket.served_model)
        if self._lengths[queue] >= queue_limit(ticket.served_model):
            raise _too_many()
        _add(self._lengths, queue, 1)
        self._waiters.setdefault(ticket.caller, OrderedDict())[waiter] = None

    def _leave(self, waiter: _Waiter) -> None:
        account = waiter.ticket.caller
        if (waiters := self._waiters.get(account)) is None or waiter not in waiters:
            return
        was_oldest = waiter is next(iter(waiters))
        del waiters[waiter]
        _add(self._lengths, (account, queue_name(waiter.ticket.served_model)), -1)
        if not waiters:
            del self._waiters[account]
            self._coordinator.stop_waiting(account)
        elif was_oldest:
            self._wake_oldest(account)

    def _wake_oldest(self, account: str) -> None:
        if waiters := self._waiters.get(account):
            next(iter(waiters)).woken.set()

    def _wake_each_oldest(self) -> None:
        for account in self._waiters:
            self._wake_oldest(account)


def _add(counts: Counter[_K], key: _K, step: int) -> None:
    """Changes a count, and keeps no entry for a zero."""
    counts[key] += step
    if not counts[key]:
        del counts[key]


def _too_many() -> GatewayError:
    message = "too many of this key's requests are waiting for their turn"
    return GatewayError(503, message, retry_after=5, cause="queue_full")
