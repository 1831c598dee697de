"""The database's interface for the event loop. Calls run on threads, which also import SQLAlchemy."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from corral_gateway.errors import GatewayError
from corral_gateway.storage.failures import Unavailable
from corral_gateway.storage.location import locate

if TYPE_CHECKING:
    from corral_gateway.storage.database import Database

T = TypeVar("T")

TIMEOUT_SECONDS = 15.0  # after this, a silent database counts as down


class Storage:
    """One gateway's database, which nothing opens before the first call."""

    def __init__(self, url: str | None, timeout: float = TIMEOUT_SECONDS) -> None:
        self.timeout = timeout
        self._location = locate(url)
        self._database: Database | None = None
        self._loading = threading.Lock()

    def load(self) -> "Database":
        with self._loading:
            from corral_gateway.storage.database import Database

            self._database = self._database or Database(self._location)
        return self._database

    async def aclose(self) -> None:
        if self._database:
            await asyncio.to_thread(self._database.close)


class Threads:
    """The threads for one kind of work, so that it waits for no other kind. Errors name it as `store`."""

    def __init__(self, storage: Storage, store: str, count: int) -> None:
        self._storage, self._store = storage, store
        self._executor = ThreadPoolExecutor(count, thread_name_prefix="storage")

    async def run(self, call: Callable[["Database"], T]) -> T:
        seconds = self._storage.timeout
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._executor.submit(lambda: call(self._storage.load())))
        except TimeoutError:
            message = f"{self._store} is unavailable: its database gave no answer in {seconds:g} s"
            raise GatewayError(503, message, retry_after=2) from None
        except Unavailable as error:
            raise Unavailable(error.place, error.why, self._store) from None

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
