"""The ledger in this gateway's own database."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from corral_gateway.errors import GatewayError
from corral_gateway.storage.threads import Storage, Threads
from corral_gateway.usage.records import LEDGER, Batch, Query, Reading, Row

if TYPE_CHECKING:
    from corral_gateway.storage.database import Database
    from corral_gateway.usage.transactions import Transactions

T = TypeVar("T")
log = logging.getLogger(__name__)


class DatabaseLedger:
    """Queries have threads of their own, so that a slow one holds up no exchange."""

    def __init__(self, storage: Storage) -> None:
        self._exchanging = Threads(storage, LEDGER, 2)
        self._querying = Threads(storage, LEDGER, 2)
        self._transactions: Transactions | None = None
        self._has_logged = False

    async def exchange(self, batch: Batch) -> Reading:
        if not (batch.rows or batch.periods or batch.is_last):
            return Reading()
        return await self._run(self._exchanging, lambda ledger: ledger.exchange(batch))

    async def query(self, query: Query) -> list[Row]:
        return await self._run(self._querying, lambda ledger: ledger.query(query))

    async def last_uses(self) -> dict[str, float]:
        return await self._run(self._exchanging, lambda ledger: ledger.last_uses())

    async def aclose(self) -> None:
        self._exchanging.close()
        self._querying.close()

    async def _run(self, threads: Threads, call: Callable[["Transactions"], T]) -> T:
        try:
            return await threads.run(lambda database: call(self._load(database)))
        except GatewayError:
            raise
        except Exception as error:
            if not self._has_logged:  # the meter tries again each second
                log.exception("The usage ledger failed")
                self._has_logged = True
            raise GatewayError(503, f"{LEDGER} failed with {type(error).__name__}", retry_after=2) from None

    def _load(self, database: "Database") -> "Transactions":
        from corral_gateway.usage.transactions import Transactions

        self._transactions = self._transactions or Transactions(database)
        return self._transactions
