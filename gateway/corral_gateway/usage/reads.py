"""The statements that read the ledger's state and totals, each within its caller's transaction."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from corral_gateway.access.budgets import Spender
from corral_gateway.storage import tables
from corral_gateway.storage.database import in_parts
from corral_gateway.storage.tables import ledger, totals, writers
from corral_gateway.usage.cursor import cursor_at, version_of
from corral_gateway.usage.records import READER_KEPT_SECONDS, Batch, Reading

_is_writer = writers.c.id == sa.bindparam("writer")
_HEAD = sa.select(
    ledger,
    sa.select(writers.c.number).where(_is_writer).scalar_subquery(),
    sa.select(writers.c.read_at).where(_is_writer).scalar_subquery(),
    sa.select(sa.func.count())
    .where(~_is_writer, writers.c.read_at > sa.bindparam("since"))
    .scalar_subquery(),
)
_CHANGED = totals.select().where(totals.c.version > sa.bindparam("version"))


class Head(NamedTuple):
    """The ledger's state, and what it knows of one gateway."""

    id: str
    version: int
    tags: str
    number: int | None
    read_at: float | None
    other_readers: int


def head(connection: sa.Connection, now: float, writer: str = "") -> Head:
    return Head(*connection.execute(_HEAD, {"writer": writer, "since": now - READER_KEPT_SECONDS}).one())


def reading(connection: sa.Connection, head: Head, batch: Batch) -> Reading:
    if not batch.periods:
        return Reading()
    known = version_of(batch.cursor, head.version, head.tags)
    rows: Iterator[Any] = iter(())
    if known is None:
        rows = in_parts(connection.execute(totals.select().where(totals.c.period.in_(batch.periods))))
    elif known < head.version:
        # Without the periods in the statement, no planner prefers their index to that of the versions.
        rows = in_parts(connection.execute(_CHANGED, {"version": known}))
    found = [
        (period, Spender(kind, name, user), tokens)
        for period, kind, name, user, tokens, _ in rows
        if period in batch.periods
    ]
    return Reading(found, cursor_at(head.version, head.tags), known is None, head.other_readers + 1)


def last_uses(connection: sa.Connection) -> dict[str, float]:
    return {row.account: row.at for row in connection.execute(tables.last_uses.select())}
