"""What this gateway has to ask and tell about quotas, between one exchange with Valkey and the next."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from corral_gateway.access.quota import Account, Balance
from corral_pool.snapshot import Limits

# A caller, its three limits, its open requests here, the tokens that it owes, and those that it asks for.
Row = tuple[str, int, int, int, int, int, list[int]]


@dataclass(slots=True)
class Entry:
    limits: Limits
    owed: int = 0
    asks: list[tuple[int, asyncio.Future[Balance]]] = field(default_factory=list)


class Ledger:
    def __init__(self, accounts: defaultdict[str, Account]) -> None:
        self._accounts = accounts
        self.limits: dict[str, Limits] = {}  # the latest, of the callers with open requests
        self.unsent: dict[str, Entry] = {}

    def entry(self, caller: str, limits: Limits) -> Entry:
        """A request that began under older limits must not bring them back."""
        entry = self.unsent.get(caller) or self.unsent.setdefault(caller, Entry(limits))
        entry.limits = self.limits.get(caller, limits)
        return entry

    def restate(self) -> None:
        self.limits = {name: limits for name, limits in self.limits.items() if self._accounts[name].open}
        for caller, limits in self.limits.items():
            self.entry(caller, limits)

    def rows(self, sent: dict[str, Entry]) -> list[Row]:
        return [
            (
                caller,
                entry.limits.max_concurrent or 0,
                entry.limits.requests_per_minute or 0,
                entry.limits.tokens_per_minute or 0,
                self._accounts[caller].open,
                entry.owed,
                [tokens for tokens, _ in entry.asks],
            )
            for caller, entry in sent.items()
        ]

    def answer(
        self, sent: dict[str, Entry], balances: list[tuple[bool, float, float]], now: float, replicas: int
    ) -> None:
        asked = [(caller, entry.limits, *ask) for caller, entry in sent.items() for ask in entry.asks]
        for (caller, limits, tokens, answer), numbers in zip(asked, balances, strict=True):
            balance = Balance(*numbers)
            self._accounts[caller].follow(balance, now, replicas)
            self.limits.setdefault(caller, limits)
            if not answer.done():
                answer.set_result(balance)
            elif balance.admitted:  # its client left meanwhile
                self._accounts[caller].settle(-tokens)
                self.entry(caller, limits).owed -= tokens

    def put_back(self, sent: dict[str, Entry]) -> None:
        """But for what was owed, which may have been booked."""
        for caller, entry in sent.items():
            self.entry(caller, entry.limits).asks += entry.asks

    def answer_alone(self, now: float, replicas: int) -> None:
        for caller, entry in self.unsent.items():
            for tokens, answer in entry.asks:
                if not answer.done():
                    self.limits.setdefault(caller, entry.limits)
                    answer.set_result(self._accounts[caller].admit(entry.limits, tokens, now, replicas))
            entry.asks = []
