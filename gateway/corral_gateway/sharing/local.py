"""A gateway with no replicas to ask. `ValkeyCoordinator` has the same interface, and falls back to this."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from time import monotonic

from corral_gateway.access.quota import Account, Balance
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Ticket
from corral_pool.snapshot import Limits


class LocalCoordinator:
    confirms_leases = False

    def __init__(self) -> None:
        self.connected = False
        # How many gateways split each limit without talking. 1 while they do talk.
        self.split = 1
        self.on_split: Callable[[], None] = lambda: None
        self.on_decided: Callable[[Iterable[Ticket]], None] = lambda tickets: None
        self._accounts: defaultdict[str, Account] = defaultdict(Account)

    async def run(self) -> None:
        """Its background work."""

    async def aclose(self) -> None:
        """After `run` has ended."""

    async def take(self, ticket: Ticket) -> bool:
        """Confirms the ticket's lease. If not, the ticket is waiting again, or has been decided anew."""
        return True

    def give_back(self, ticket: Ticket, ending: Ending, output: int, timing: Timing | None) -> None:
        """Before the scheduler hears of it. Does nothing for a ticket that holds nothing."""

    async def admit(self, caller: str, limits: Limits, tokens: int) -> Balance:
        """If it is admitted, `settle` must follow."""
        return self._accounts[caller].admit(limits, tokens, monotonic(), self.split)

    def settle(self, caller: str, limits: Limits, more_tokens: int) -> None:
        account = self._accounts[caller]
        account.refill(limits, monotonic(), self.split)  # first, or time spent full would pay the debt
        account.settle(more_tokens)
