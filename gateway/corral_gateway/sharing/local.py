"""The coordinator of a single gateway. `ValkeyCoordinator` has the same interface, and falls back to this."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import NamedTuple

from corral_gateway.access.quota import Account, Balance
from corral_gateway.scheduling.fleet import Host
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Ticket
from corral_pool.snapshot import Limits

_SWEEP_SECONDS = 2.0


class Answers(NamedTuple):
    """What came of a question to the other gateways."""

    peers: int  # how many there are
    bodies: list[bytes]  # of those that answered


class LocalCoordinator:
    """Confirms every lease, and keeps the callers' quotas in this process."""

    confirms_leases = False

    def __init__(self) -> None:
        self.connected = False
        # How many gateways split each limit without talking. 1 while they do talk.
        self.split = 1
        self.replicas = 1  # as last counted
        self.on_split: Callable[[], None] = lambda: None
        self.on_decided: Callable[[Iterable[Ticket]], None] = lambda tickets: None
        # Told where a peer's request has loaded a model and ended, as only a probe shows what it evicted.
        self.on_peer_loads: Callable[[set[Host]], None] = lambda hosts: None
        # Told when a key may have room again for another reason than the end of a request of ours.
        self.on_room: Callable[[], None] = lambda: None
        # Answers another gateway's `ask_peers`. It raises ValueError for a question that it cannot read.
        self.answer_peer: Callable[[bytes], Awaitable[bytes]] | None = None
        self._accounts: defaultdict[str, Account] = defaultdict(Account)

    async def run(self) -> None:
        """Does the background work, until it is cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._drop_idle_accounts(monotonic())
            self.on_room()  # the buckets have refilled

    async def aclose(self) -> None:
        """Cleans up, after `run` has ended."""

    async def ask_peers(self, question: bytes) -> Answers | None:
        """Asks the other gateways, and waits a moment for them. None if they cannot be asked."""
        return None

    async def confirm(self, ticket: Ticket) -> bool:
        """Confirms the ticket's lease. If not, the ticket is waiting again, or has been decided anew."""
        return True

    def release(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> None:
        """Releases the ticket's slot, if it has one. Call it before the scheduler finishes the ticket."""

    async def admit(self, caller: str, limits: Limits, tokens: int, since: float | None = None) -> Balance:
        """Reserves a request and its tokens from the caller's quota. If admitted, `settle` must follow.

        `since` is when the request began to wait. If it is given, `stop_waiting` must follow.
        """
        return self._accounts[caller].admit(limits, tokens, monotonic(), self.split)

    def stop_waiting(self, caller: str) -> None:
        """Notes that none of the caller's requests waits for its turn any more."""

    def settle(self, caller: str, limits: Limits, more_tokens: int) -> None:
        """Ends an admitted request, and charges what it used beyond its reservation."""
        account = self._accounts[caller]
        account.refill(limits, monotonic(), self.split)  # first, or time spent full would pay the debt
        account.settle(more_tokens)

    def _drop_idle_accounts(self, now: float) -> None:
        """Drops the accounts that equal a new one. So a deleted key leaves nothing, once its debt is paid."""
        for caller in [caller for caller, account in self._accounts.items() if account.is_idle(now)]:
            del self._accounts[caller]
