"""The admissions and charges that this gateway has gathered for its next call to Valkey."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from corral_gateway.access.quota import Account, Balance
from corral_gateway.sharing.client import QuotaRow
from corral_pool.snapshot import Limits


@dataclass(slots=True)
class QuotaUpdate:
    """What is still to be sent for one caller."""

    limits: Limits
    owed: int = 0  # tokens used beyond those reserved
    # For each request that waits to be admitted, the tokens to reserve and its result.
    admissions: list[tuple[int, asyncio.Future[Balance]]] = field(default_factory=list)


class Quotas:
    """Batches quota updates by caller, and applies Valkey's balances to the local accounts."""

    def __init__(self, accounts: defaultdict[str, Account]) -> None:
        self._accounts = accounts
        self.limits: dict[str, Limits] = {}  # the latest, of the callers with open requests
        self.unsent: dict[str, QuotaUpdate] = {}
        # When each caller's oldest request began to wait for its turn, and under which limits.
        self.waiting: dict[str, tuple[float, Limits]] = {}

    def update_for(self, caller: str, limits: Limits) -> QuotaUpdate:
        """The caller's unsent update. A request that began under older limits does not bring them back."""
        update = self.unsent.get(caller) or self.unsent.setdefault(caller, QuotaUpdate(limits))
        update.limits = self.limits.get(caller, limits)
        return update

    def resync(self) -> None:
        """Queues an update for every caller with open requests, and forgets the limits of the others."""
        self.limits = {
            caller: limits
            for caller, limits in self.limits.items()
            if caller in self._accounts and self._accounts[caller].open
        }
        for caller, limits in self.limits.items():
            self.update_for(caller, limits)

    def forget_callers_without_account(self) -> None:
        """Does for a gateway without Valkey what sending and `resync` do for one that has it."""
        self.limits = {caller: each for caller, each in self.limits.items() if caller in self._accounts}
        self.unsent = {caller: each for caller, each in self.unsent.items() if caller in self._accounts}

    def rows(self, sent: dict[str, QuotaUpdate], now: float) -> list[QuotaRow]:
        return [
            (
                caller,
                update.limits.max_concurrent or 0,
                update.limits.requests_per_minute or 0,
                update.limits.tokens_per_minute or 0,
                self._accounts[caller].open,
                update.owed,
                [tokens for tokens, _ in update.admissions],
                caller in self.waiting and now - self.waiting[caller][0],
            )
            for caller, update in sent.items()
        ]

    def apply(self, sent: dict[str, QuotaUpdate], balances: list[Balance], now: float, replicas: int) -> None:
        """Gives each admission that was sent its balance from Valkey."""
        admissions = [
            (caller, update.limits, *admission)
            for caller, update in sent.items()
            for admission in update.admissions
        ]
        for (caller, limits, tokens, result), balance in zip(admissions, balances, strict=True):
            self._accounts[caller].follow(limits, balance, now, replicas)
            self.limits.setdefault(caller, limits)
            if balance.admitted:  # the script has taken us out of the key's queue
                self.waiting.pop(caller, None)
            if not result.done():
                result.set_result(balance)
            elif balance.admitted:  # its client left meanwhile
                self._accounts[caller].settle(-tokens)
                self.update_for(caller, limits).owed -= tokens

    def requeue(self, sent: dict[str, QuotaUpdate]) -> None:
        """Queues the admissions of a failed call again, but not its charges, which may have been booked."""
        for caller, update in sent.items():
            self.update_for(caller, update.limits).admissions += update.admissions

    def admit_locally(self, now: float, replicas: int) -> None:
        """Decides the waiting admissions without Valkey, against this gateway's part of each limit."""
        for caller, update in self.unsent.items():
            for tokens, result in update.admissions:
                if not result.done():
                    self.limits.setdefault(caller, update.limits)
                    result.set_result(self._accounts[caller].admit(update.limits, tokens, now, replicas))
            update.admissions = []
