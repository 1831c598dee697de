"""The ledger's transactions. Every call blocks."""

import time

import sqlalchemy as sa

from corral_gateway.storage.database import Database
from corral_gateway.storage.failures import Unavailable
from corral_gateway.usage import reads, writes
from corral_gateway.usage.records import Batch, Query, Reading, Row
from corral_gateway.usage.sums import sums

_HEARTBEAT_SECONDS = 10.0
_PRUNE_SECONDS = 3600.0


class Transactions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._prune_at = self._heartbeats_from = time.monotonic()

    def exchange(self, batch: Batch) -> Reading:
        if batch.rows:
            return self._database.run(lambda connection, now: self._store(connection, now, batch), write=True)
        reading, is_heartbeat_due = self._database.run(
            lambda connection, now: _read(connection, now, batch), write=False
        )
        if batch.is_last or (is_heartbeat_due and time.monotonic() >= self._heartbeats_from):
            try:
                self._database.run(
                    lambda connection, now: writes.note_writer(connection, now, batch), write=True
                )
            except Unavailable:
                # The reading is good. Trying each second would keep the lock from the deletion of chats.
                self._heartbeats_from = time.monotonic() + _HEARTBEAT_SECONDS
        return reading

    def query(self, query: Query) -> list[Row]:
        with self._database.long_read() as connection:
            return sums(connection, query)

    def last_uses(self) -> dict[str, float]:
        return self._database.run(lambda connection, _: reads.last_uses(connection), write=False)

    def _store(self, connection: sa.Connection, now: float, batch: Batch) -> Reading:
        # The lock comes first, so a repeat that races its original sees the original's number.
        writes.advance(connection)
        head = reads.head(connection, now, batch.writer)
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + _PRUNE_SECONDS
            # Both clocks must say that a period is over.
            writes.prune(connection, min(now, *(use.hour for use, _ in batch.rows)))
        if head.number is None or batch.number > head.number:
            writes.add_usage(connection, head.id, batch.rows)
            writes.add_totals(connection, head.version, batch.rows)
            writes.add_last_uses(connection, [(use.account, counts.last_at) for use, counts in batch.rows])
        writes.note_writer(connection, now, batch)
        return reads.reading(connection, head, batch)


def _read(connection: sa.Connection, now: float, batch: Batch) -> tuple[Reading, bool]:
    head = reads.head(connection, now, batch.writer)
    return reads.reading(connection, head, batch), now - (head.read_at or 0) > _HEARTBEAT_SECONDS
