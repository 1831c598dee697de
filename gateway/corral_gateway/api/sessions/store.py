"""The chats, for the event loop. Each call is one transaction on a thread, and SQLAlchemy loads there too."""

import asyncio
import logging
import re
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from corral_gateway.api.sessions.location import locate
from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.errors import GatewayError

if TYPE_CHECKING:
    from corral_gateway.api.sessions.database import Database
    from corral_gateway.api.sessions.queries import Queries

T = TypeVar("T")
log = logging.getLogger(__name__)

HOLD = 6.0  # seconds for which a killed gateway keeps a chat from its next turn
PATIENCE = 15.0  # seconds until a silent database counts as down
_THREADS = 4
_UPKEEP = 5.0  # seconds between looks at the database
_EXPIRED_AT_ONCE = 200  # few, so that turns get SQLite's lock in between
_CURSOR = re.compile(r"([0-9]{1,12}\.[0-9]{1,20})-([0-9a-f]{32})")


class Store:
    """Refuses with 404 for an unknown or another owner's id, and with 503 while the database is down."""

    def __init__(
        self, url: str | None, ttl: float | None, *, hold: float = HOLD, patience: float = PATIENCE
    ) -> None:
        self.problem: str | None = None  # why the last look at the database failed
        self._location = locate(url)
        self._ttl, self._hold, self._patience = ttl, hold, patience
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="store")
        self._database: Database | None = None
        self._loading = threading.Lock()
        self._releases: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Opens and migrates the database, then watches it and deletes expired chats."""
        while True:
            problem = None
            try:
                await self.check()
                while self._ttl is not None and await self._write(lambda q: q.expire(_EXPIRED_AT_ONCE)):
                    await asyncio.sleep(0.05)
            except GatewayError as refusal:
                problem = refusal.message
            if problem != self.problem:
                log.warning("%s", problem or "the chat store is back")
            self.problem = problem
            await asyncio.sleep(_UPKEEP)

    async def aclose(self) -> None:
        await asyncio.gather(*self._releases)
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._database:
            await asyncio.to_thread(self._database.close)

    async def check(self) -> None:
        """Refuses unless the chats can be read."""
        await self._read(lambda q: q.page("", 1, None))

    async def create(self, chat: Chat, messages: Sequence[Message]) -> Chat:
        return await self._write(lambda q: q.create(chat, messages))

    async def get(self, owner: str, id: str) -> Chat:
        return await self._read(lambda q: q.get(owner, id))

    async def messages(self, owner: str, id: str, start: int = 0) -> list[Message]:
        return await self._read(lambda q: q.messages(owner, id, start))

    async def page(self, owner: str, limit: int, cursor: str | None) -> tuple[list[Chat], str | None]:
        """The latest begun come first. A turn moves no chat, so paging neither skips nor repeats one."""
        before = None
        if cursor:
            if not (match := _CURSOR.fullmatch(cursor)):
                raise GatewayError(400, "the cursor is not one that this list gave")
            before = float(match[1]), match[2]
        chats = await self._read(lambda q: q.page(owner, limit + 1, before))
        if len(chats) <= limit:
            return chats, None
        last = chats[limit - 1]
        return chats[:limit], f"{last.created_at!r}-{last.id}"

    async def rename(self, owner: str, id: str, title: str) -> Chat:
        return await self._write(lambda q: q.rename(owner, id, title))

    async def delete(self, owner: str, id: str) -> None:
        """Also in the middle of a turn, whose commit then gets 404."""
        await self._write(lambda q: q.delete(owner, id))

    @asynccontextmanager
    async def turn(self, owner: str, id: str) -> AsyncIterator["Turn"]:
        """Holds the chat against every gateway, or refuses with 409. Leave the block before answering."""
        holder = new_id()
        taking = asyncio.create_task(self._write(lambda q: q.hold(owner, id, holder, self._hold)))
        renewing = None
        try:
            # A thread cannot be cancelled, so a hold that it takes after the caller left is released too.
            chat = await asyncio.shield(taking)
            renewing = asyncio.create_task(self._renew(id, holder))
            yield Turn(self, chat, holder)
        finally:
            if renewing:
                renewing.cancel()
            release = asyncio.create_task(self._release(id, holder, taking))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)
            await asyncio.shield(release)

    async def _renew(self, id: str, holder: str) -> None:
        while True:
            await asyncio.sleep(self._hold / 4)
            with suppress(GatewayError):  # the commit finds out whether the hold was lost
                await self._write(lambda q: q.renew(id, holder, self._hold))

    async def _release(self, id: str, holder: str, taking: "asyncio.Task[Chat]") -> None:
        with suppress(GatewayError):  # never taken, or left to lapse
            await taking
            await self._write(lambda q: q.release(id, holder))

    async def _read(self, work: Callable[["Queries"], T]) -> T:
        return await self._on_thread(work, write=False)

    async def _write(self, work: Callable[["Queries"], T]) -> T:
        return await self._on_thread(work, write=True)

    async def _on_thread(self, work: Callable[["Queries"], T], write: bool) -> T:
        try:
            async with asyncio.timeout(self._patience):
                return await asyncio.wrap_future(self._threads.submit(self._transact, work, write))
        except TimeoutError:
            message = f"the chat store is unavailable: its database gave no answer in {self._patience:g} s"
            raise GatewayError(503, message, retry_after=2) from None

    def _transact(self, work: Callable[["Queries"], T], write: bool) -> T:
        with self._loading:
            from corral_gateway.api.sessions.database import Database
            from corral_gateway.api.sessions.queries import Queries

            self._database = self._database or Database(self._location, _THREADS)
        with self._database.transaction(write=write) as (connection, now):
            return work(Queries(connection, now, self._ttl))


class Turn:
    def __init__(self, store: Store, chat: Chat, holder: str) -> None:
        self.chat = chat
        self._store, self._holder = store, holder

    async def messages(self, start: int = 0) -> list[Message]:
        return await self._store.messages(self.chat.owner, self.chat.id, start)

    async def commit(self, new_messages: Sequence[Message], **changes: Any) -> Chat:
        """Stores the messages and the changed fields of the chat durably, or nothing. The hold goes on."""
        owner, id = self.chat.owner, self.chat.id
        self.chat = await self._store._write(
            lambda q: q.commit(owner, id, self._holder, new_messages, changes)
        )
        return self.chat
