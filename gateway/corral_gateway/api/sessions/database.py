"""The chats' transactions, and the trial chat that shows whether one can be stored. Every call blocks."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from corral_gateway.api.sessions.queries import Queries
from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.storage.database import Database
from corral_gateway.storage.failures import DiskFull

T = TypeVar("T")
Work = Callable[[Queries], T]

_PROBE_BYTES = 64 << 10  # more than most turns take


class ChatDatabase:
    def __init__(self, database: Database, ttl: float | None) -> None:
        self._database, self._ttl = database, ttl
        self._has_maps = database.space is not None  # only PostgreSQL needs them

    def run(self, work: Work[T], *, write: bool) -> T:
        if write and not self._has_maps:
            with suppress(DiskFull):
                self._make_maps()
            self._has_maps = True
        return self._database.run(
            lambda connection, now: work(Queries(connection, now, self._ttl)), write=write
        )

    def delete(self, work: Work[T]) -> T:
        return self._database.delete(lambda connection, now: work(Queries(connection, now, self._ttl)))

    def probe(self, queries: Queries, *, after_failure: bool) -> None:
        """Stores a made-up chat and deletes it, so that it fails where storing a real one would."""
        # SQLite reuses the pages at once. PostgreSQL does not, so it gets a large one only when in doubt.
        size = _PROBE_BYTES if after_failure else 0
        if space := self._database.space:
            size = min(_PROBE_BYTES, space.reserve_bytes // 4)
        # The margin is for the turns that pass the probe together, or are larger than it.
        with self._database.bounded_growth(queries.connection, margin=2 * size):
            _store_and_delete(queries, size)

    def _make_maps(self) -> None:
        """Takes, while there is room, the space that PostgreSQL will need to free space."""
        # A table's first VACUUM makes its maps, but only if it has had rows.
        with self._database.transaction(write=True) as (connection, now):
            if connection.exec_driver_sql("SELECT pg_relation_size('corral_messages', 'vm')").scalar_one():
                return
            _store_and_delete(Queries(connection, now), _PROBE_BYTES)
        self._database.vacuum(truncate=False)


def _store_and_delete(queries: Queries, size: int) -> None:
    queries.delete("", queries.create(Chat(new_id(), ""), [Message("user", _filler()[:size])]).id)


@cache
def _filler() -> str:
    return os.urandom(_PROBE_BYTES // 2).hex()  # random, since PostgreSQL compresses
