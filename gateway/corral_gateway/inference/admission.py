"""Admitting a job under its key's limits and its budgets. One that they have no room for yet waits its turn.

A job that waits here holds no place, no tokens and no part of the scheduler's queue. Only the first of each
account asks the coordinator again, so the work for one event does not grow with the number that wait.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic, time
from typing import TypeVar

from msgspec import Struct

from corral_gateway.access.body_budget import BodyBudget, HeldBody
from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.access.quota import Habits, may_wait, over_limit, reservation
from corral_gateway.access.spending import Tallies
from corral_gateway.access.turns import Person, Turns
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


class Reservation(Struct, eq=False):
    """An admitted job's place among its key's requests, and the tokens set aside for it."""

    caller: Caller
    prompt: int  # estimated tokens
    answer: int
    tallies: Tallies | None = None  # where those are set aside, if it has budgets
    from_rate: int = 0  # the tokens taken from `tokensPerMinute`
    refundable: int = 0  # those of them that it may never use: all until it has had a slot, then its answer's
    started: bool = False


@dataclass(slots=True, eq=False)
class _Waiter:
    ticket: JobTicket
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    evicted: bool = False

    def evict(self) -> None:
        self.evicted = True
        self.woken.set()


class Admission:
    """Each account's waiting jobs, in the order of `Turns`."""

    def __init__(
        self, coordinator: LocalCoordinator, meter: Meter, budget: BodyBudget, keyring: Callable[[], Keyring]
    ) -> None:
        self._coordinator = coordinator
        self._meter = meter
        self._budget = budget
        self._keyring = keyring
        self._waiters: dict[str, Turns[_Waiter]] = {}  # by account
        self._lengths: Counter[tuple[str, str]] = Counter()  # by account and queue name
        self._open: dict[tuple[str, Person], int] = {}  # by account and person
        self._refundable: Counter[str] = Counter()  # by account
        self._habits: defaultdict[str, Habits] = defaultdict(Habits)
        coordinator.on_room, meter.on_room = self._wake_each_first, self._budgets_changed

    async def admit(self, run: Run, ticket: JobTicket) -> Reservation | None:
        """Waits for the job's turn, or raises its refusal. `settle` must follow. None if it has no limits."""
        caller = run.job.caller
        if caller.limits is None and not caller.budgets and ticket.caller not in self._waiters:
            return None
        prompt, answer = (
            int(ticket.tokens),
            int(min(longest_answer(ticket), self._habits[ticket.caller].answer)),
        )
        if caller.budgets and self._meter.needs_sync(caller, prompt + answer):
            await self._read_ledger(caller)
        must_wait = (caller.budgets and self._meter.check(caller)) or ticket.caller in self._waiters
        if not must_wait and await self._reserve(run, reserved := Reservation(caller, prompt, answer), None):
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
                return await self._wait(run, waiter, answer)
        finally:
            self._leave(waiter)
            run.waited = ticket.waited = monotonic() - ticket.arrived

    async def start(self, reserved: Reservation, ticket: JobTicket) -> None:
        """Notes that the job is about to run. Raises if a budget has run out while it waited."""
        if ticket.waited and reserved.tallies:
            if self._meter.needs_sync(reserved.caller, 0):
                await self._read_ledger(reserved.caller)
            self._meter.check(reserved.caller)
        reserved.started = True
        if reserved.from_rate:
            self._set_refundable(reserved, min(reserved.answer, reserved.from_rate))

    def settle(self, reserved: Reservation, used: Tokens | None) -> None:
        """Gives the job's place to the next, and replaces its reservation with what was used."""
        caller, account = reserved.caller, reserved.caller.account
        if reserved.tallies:
            reserved.tallies.reserve(-reserved.prompt - reserved.answer)
            if caller.team and self._waiters:  # its other keys may have waited for these tokens
                self._wake_each_first()
        _add(self._open, (account, caller.user), -1)
        if used and used.completion:
            self._habits[account].answered(used.completion)
        if turns := self._waiters.get(account):
            turns.closed(caller.user, is_busy=(account, caller.user) in self._open)
            self._wake_first(account)
        if caller.limits is not None:
            self._set_refundable(reserved, 0)
            tokens = used.prompt + used.completion if used else 0
            self._coordinator.settle(account, caller.limits, tokens - reserved.from_rate)

    def keys_changed(self) -> None:
        """Has each account's first job look at its key again, and every job that has lost its place."""
        keyring = self._keyring()
        for account in self._habits.keys() - keyring.accounts.keys():
            del self._habits[account]
        for turns in self._waiters.values():
            for waiter in turns:
                if not _keeps_place(waiter.ticket, keyring):
                    waiter.woken.set()
        self._budgets_changed()

    def waiting(self) -> Iterator[JobTicket]:
        return (waiter.ticket for turns in self._waiters.values() for waiter in turns)

    def lengths(self) -> Counter[str]:
        """How many jobs wait, by queue name."""
        lengths: Counter[str] = Counter()
        for (_, name), length in self._lengths.items():
            lengths[name] += length
        return lengths

    async def _wait(self, run: Run, waiter: _Waiter, answer: int) -> Reservation | None:
        job, ticket = run.job, waiter.ticket
        while not waiter.evicted:
            waiter.woken.clear()
            if (rights := self._keyring().rights_for(job.caller, job.request.model)) is None:
                raise failures.revoked()
            caller = rights.as_user(job.caller.user)
            if (caller.account, caller.user) != (ticket.caller, ticket.person):  # its Secret has changed
                self._leave(waiter)
                ticket.caller, ticket.person = caller.account, caller.user
                self._join(waiter)
            if waiter is self._waiters[ticket.caller].first:
                if caller.limits is None and not caller.budgets:
                    return None
                reserved = Reservation(caller, int(ticket.tokens), answer)
                if self._has_budget(caller) and await self._reserve(run, reserved, ticket.arrived):
                    return reserved
            await waiter.woken.wait()
        raise _too_many()

    async def _read_ledger(self, caller: Caller) -> None:
        # No reading could change a 429, so refusals cost the ledger nothing.
        self._meter.spending.check(caller, time(), is_away=False)
        await self._meter.sync()

    def _has_budget(self, caller: Caller) -> bool:
        """Whether the first waiter's budgets have room. If only its person's lacks it, the others pass."""
        if not caller.budgets:
            return True
        if (blocker := self._meter.check(caller)) and blocker.kind == "user":
            self._waiters[caller.account].skip(caller.user)
            self._wake_first(caller.account)
        return blocker is None

    async def _reserve(self, run: Run, reserved: Reservation, since: float | None) -> bool:
        """Takes a place and an estimate from the quota, or raises 429. False if the job must wait."""
        caller, is_admitted = reserved.caller, False
        if caller.budgets:  # first, as other jobs are judged while this one waits for Valkey
            reserved.tallies = self._meter.spending.of(caller, time())
            reserved.tallies.reserve(reserved.prompt + reserved.answer)
        try:
            is_admitted = caller.limits is None or await self._take_quota(run, reserved, caller.limits, since)
        finally:
            if reserved.tallies and not is_admitted:
                reserved.tallies.reserve(-reserved.prompt - reserved.answer)
        if is_admitted:
            _add(self._open, (account := caller.account, caller.user), 1)
            if turns := self._waiters.get(account):
                turns.opened(caller.user)
                self._wake_first(account)
        return is_admitted

    async def _take_quota(self, run: Run, reserved: Reservation, limits: Limits, since: float | None) -> bool:
        account, coordinator = reserved.caller.account, self._coordinator
        habits, tokens = self._habits[account], reservation(limits, reserved.prompt, reserved.answer)
        balance, taken = await coordinator.admit(account, limits, tokens, since), tokens
        if not (balance.admitted or balance.full) and habits.is_promised(tokens, monotonic()):
            habits.is_claimed = True
            try:
                balance, taken = await coordinator.admit(account, limits, 0, since), 0
            finally:
                habits.is_claimed = False
        replicas = coordinator.split
        if not balance.admitted and may_wait(limits, balance, tokens, self._refundable[account], replicas):
            return False
        run.sink.show_balance(limits, balance)
        if not balance.admitted:
            error = over_limit(limits, balance, tokens, replicas)
            habits.refused(tokens, error.retry_after or 0, monotonic())
            raise error
        habits.admitted(tokens)
        reserved.from_rate = taken
        self._set_refundable(reserved, taken)
        return True

    def _set_refundable(self, reserved: Reservation, tokens: int) -> None:
        if tokens != reserved.refundable:
            _add(self._refundable, reserved.caller.account, tokens - reserved.refundable)
            reserved.refundable = tokens

    def _join(self, waiter: _Waiter) -> None:
        ticket = waiter.ticket
        account, name = ticket.caller, queue_name(ticket.served_model)
        if self._lengths[account, name] >= queue_limit(ticket.served_model):
            self._make_room(ticket, name)
        _add(self._lengths, (account, name), 1)
        turns = self._waiters.get(account) or self._waiters.setdefault(account, Turns())
        turns.add(ticket.person, waiter, is_busy=(account, ticket.person) in self._open)

    def _make_room(self, ticket: JobTicket, name: str) -> None:
        """Evicts a job of the person with the most that wait, so that a flood refuses only itself."""
        turns = self._waiters.get(ticket.caller)
        for other in turns.newest_of_heaviest(ticket.person) if turns else ():
            if queue_name(other.ticket.served_model) == name:
                self._leave(other)
                other.evict()
                return
        raise _too_many()

    def _leave(self, waiter: _Waiter) -> None:
        account = waiter.ticket.caller
        if (turns := self._waiters.get(account)) is None:
            return
        was_first = waiter is turns.first
        if not turns.remove(waiter.ticket.person, waiter):
            return
        _add(self._lengths, (account, queue_name(waiter.ticket.served_model)), -1)
        if not turns:
            del self._waiters[account]
            self._coordinator.stop_waiting(account)
        elif was_first:
            self._wake_first(account)

    def _wake_first(self, account: str) -> None:
        if first := self._waiters[account].first:
            first.woken.set()

    def _wake_each_first(self) -> None:
        for account in self._waiters:
            self._wake_first(account)

    def _budgets_changed(self) -> None:
        for turns in self._waiters.values():
            turns.stop_skipping()
        self._wake_each_first()


def _keeps_place(ticket: JobTicket, keyring: Keyring) -> bool:
    """Whether a waiting job is still allowed, under the same account and for the same person."""
    caller = ticket.job.caller
    if (rights := keyring.rights_for(caller, ticket.job.request.model)) is None:
        return False
    person = (caller.user or "") if rights.user_header else None
    return rights.account == ticket.caller and person == ticket.person


def _add(counts: dict[_K, int], key: _K, step: int) -> None:
    """Changes a count, and keeps no entry for a zero."""
    if count := counts.get(key, 0) + step:
        counts[key] = count
    else:
        counts.pop(key, None)


def _too_many() -> GatewayError:
    message = "too many of this key's requests are waiting for their turn"
    return GatewayError(503, message, retry_after=5, cause="queue_full")
