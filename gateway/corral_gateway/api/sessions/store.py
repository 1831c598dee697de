"""The chat store's interface for the event loop.

Each call is one transaction on a thread, and SQLAlchemy is imported there too.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.errors import GatewayError
from corral_gateway.storage.threads import Storage, Threads

if TYPE_CHECKING:
    from corral_gateway.api.sessions.database import ChatDatabase
    from corral_gateway.api.sessions.queries import Queries
    from corral_gateway.storage.database import Database

T = TypeVar("T")
log = logging.getLogger(__name__)

LEASE_SECONDS = 6.0  # how long a killed gateway keeps a chat from its next turn
_THREADS = 4
_HEALTH_CHECK_SECONDS = 5.0
_EXPIRED_AT_ONCE = 200  # few, so that turns get SQLite's lock in between
_CURSOR = re.compile(r"([0-9]{1,12}\.[0-9]{1,20})-([0-9a-f]{32})")


class Store:
    """The chat store. A call gives 404 for an unknown or another owner's id, and 503 on a database error."""

    def __init__(self, storage: Storage, ttl: float | None, *, lease: float = LEASE_SECONDS) -> None:
        # Why the latest failed call failed. Only storing a chat, a turn or a probe clears it.
        self.problem: str | None = None
        self._ttl, self._lease = ttl, lease
        self._threads = Threads(storage, "the chat store", _THREADS)
        self._database: ChatDatabase | None = None
        self._releases: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Opens and migrates the database, then deletes expired chats and checks its health."""
        while True:
            with suppress(GatewayError):  # the error is kept in `problem`
                while self._ttl is not None and await self._delete(lambda q: q.expire(_EXPIRED_AT_ONCE)):
                    await asyncio.sleep(0.05)
                await (self.check() if self.problem else self._write(self._dry_run))
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)

    async def aclose(self) -> None:
        await asyncio.gather(*self._releases)
        self._threads.close()

    async def check(self) -> None:
        """Fails unless a chat can be stored."""
        await self._write_chat(self._probe)

    async def create(self, chat: Chat, messages: Sequence[Message]) -> Chat:
        return await self._write_chat(lambda q: q.create(chat, messages))

    async def get(self, owner: str, id: str) -> Chat:
        return await self._read(lambda q: q.get(owner, id))

    async def messages(self, owner: str, id: str, start: int = 0) -> list[Message]:
        return await self._read(lambda q: q.messages(owner, id, start))

    async def page(self, owner: str, limit: int, cursor: str | None) -> tuple[list[Chat], str | None]:
        """A page of chats, the latest begun first, and the next page's cursor.

        A turn moves no chat, so paging neither skips nor repeats one.
        """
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
        """Deletes a chat, also on a full disk, and also during a turn, whose commit then gets 404."""
        await self._delete(lambda q: q.delete(owner, id))
        if self.problem:
            with suppress(GatewayError):  # it may take more than this chat to make room
                await self.check()

    @asynccontextmanager
    async def turn(self, owner: str, id: str) -> AsyncIterator["Turn"]:
        """Leases the chat against every gateway, if a turn can be stored. Leave the block before answering.

        It fails with 409 while another turn has the lease.
        """
        holder = new_id()

        def acquire(queries: "Queries") -> Chat:
            chat = queries.acquire(owner, id, holder, self._lease)
            self._probe(queries)
            return chat

        acquiring = asyncio.create_task(self._write_chat(acquire))
        renewing = turn = None
        try:
            # A thread cannot be cancelled, so a lease that it takes after the caller left is released too.
            chat = await asyncio.shield(acquiring)
            renewing = asyncio.create_task(self._renew(id, holder))
            yield (turn := Turn(self, chat, holder))
        finally:
            if renewing:
                renewing.cancel()
            if not (turn and turn.has_ended):
                release = asyncio.create_task(self._release(id, holder, acquiring))
                self._releases.add(release)
                release.add_done_callback(self._releases.discard)
                await asyncio.shield(release)

    async def _renew(self, id: str, holder: str) -> None:
        while True:
            await asyncio.sleep(self._lease / 4)
            with suppress(GatewayError):  # the commit finds out whether the lease was lost
                await self._write(lambda q: q.renew(id, holder, self._lease))

    async def _release(self, id: str, holder: str, acquiring: "asyncio.Task[Chat]") -> None:
        with suppress(GatewayError):  # never acquired, or left to expire
            await acquiring
            await self._write(lambda q: q.release(id, holder))

    def _probe(self, queries: "Queries") -> None:
        assert self._database
        self._database.probe(queries, after_failure=self.problem is not None)

    def _dry_run(self, queries: "Queries") -> None:
        """A probe that is rolled back, so that an idle gateway does not wear the disk."""
        self._probe(queries)
        queries.connection.rollback()

    async def _read(self, work: Callable[["Queries"], T]) -> T:
        return await self._on_thread(lambda database: database.run(work, write=False))

    async def _write(self, work: Callable[["Queries"], T]) -> T:
        return await self._on_thread(lambda database: database.run(work, write=True))

    async def _delete(self, work: Callable[["Queries"], T]) -> T:
        return await self._on_thread(lambda database: database.delete(work))

    async def _write_chat(self, work: Callable[["Queries"], T]) -> T:
        """A write that needs space, so its success shows that the store works."""
        result = await self._write(work)
        self._set_problem(None)
        return result

    async def _on_thread(self, call: Callable[["ChatDatabase"], T]) -> T:
        try:
            return await self._threads.run(lambda database: call(self._load(database)))
        except GatewayError as error:
            if error.status == 503:
                self._set_problem(error.message)
            raise

    def _load(self, database: "Database") -> "ChatDatabase":
        from corral_gateway.api.sessions.database import ChatDatabase

        self._database = self._database or ChatDatabase(database, self._ttl)
        return self._database

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("%s", problem or "the chat store is back")
        self.problem = problem


class Turn:
    """A chat while one turn has its lease."""

    def __init__(self, store: Store, chat: Chat, holder: str) -> None:
        self.chat = chat
        self.has_ended = False
        self._store, self._holder = store, holder

    async def messages(self, start: int = 0) -> list[Message]:
        return await self._store.messages(self.chat.owner, self.chat.id, start)

    async def commit(self, new_messages: Sequence[Message], **changes: Any) -> Chat:
        """Stores the messages and the chat's changed fields durably and ends the lease, or does neither."""
        owner, id = self.chat.owner, self.chat.id
        self.chat = await self._store._write_chat(
            lambda q: q.commit(owner, id, self._holder, new_messages, changes)
        )
        self.has_ended = True
        return self.chat
