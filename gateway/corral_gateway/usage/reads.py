"""The statements that read the ledger, each within its caller's transaction."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.errors import GatewayError
from corral_gateway.storage import tables
from corral_gateway.storage.tables import ledger, series, totals, usage, writers
from corral_gateway.usage.cursor import cursor_at, version_of
from corral_gateway.usage.records import COUNTS, Batch, Query, Reading, Row

_READER_SECONDS = 30.0
_ROWS_AT_ONCE = 1000  # a driver keeps the interpreter's lock while it converts rows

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
    return Head(*connection.execute(_HEAD, {"writer": writer, "since": now - _READER_SECONDS}).one())


def reading(connection: sa.Connection, head: Head, batch: Batch) -> Reading:
    if not batch.periods:
        return Reading()
    known = version_of(batch.cursor, head.version, head.tags)
    rows: Iterator[Any] = iter(())
    if known is None:
        rows = _in_parts(connection.execute(totals.select().where(totals.c.period.in_(batch.periods))))
    elif known < head.version:
        # Without the periods in the statement, no planner prefers their index to that of the versions.
        rows = _in_parts(connection.execute(_CHANGED, {"version": known}))
    found = [
        (period, Spender(kind, name, user), tokens)
        for period, kind, name, user, tokens, _ in rows
        if period in batch.periods
    ]
    return Reading(found, cursor_at(head.version, head.tags), known is None, head.other_readers + 1)


def last_uses(connection: sa.Connection) -> dict[str, float]:
    return {row.account: row.at for row in connection.execute(tables.last_uses.select())}


def sums(connection: sa.Connection, query: Query) -> list[Row]:
    by = [*dict.fromkeys(query.by)]
    columns = {name: series.c[name] for name in ("key", "team", "model", "endpoint")}
    fields = [(columns | {"day": usage.c.day, "user": _PERSON})[name] for name in by]
    statement = (
        sa.select(*fields, *(sa.func.sum(usage.c[name]) for name in COUNTS))
        .join_from(usage, series, usage.c.series == series.c.id)
        .where(usage.c.hour >= query.start, usage.c.hour < query.end)
        .group_by(*fields)
        .order_by(*fields)
        .limit(limits.USAGE_QUERY_ROWS + 1)
    )
    if query.key is not None:
        statement = statement.where(series.c.key == query.key)
    if query.user is not None:
        statement = statement.where(series.c.user == query.user)
    names = [*by, *COUNTS]
    rows = [
        dict(zip(names, (*named, int(requests), int(prompt), int(completion)), strict=True))
        for *named, requests, prompt, completion in _in_parts(connection.execute(statement))
        if requests is not None
    ]
    if len(rows) > limits.USAGE_QUERY_ROWS:
        most = f"{limits.USAGE_QUERY_ROWS:,}"
        raise GatewayError(400, f"this usage has over {most} rows: ask for a shorter time or fewer fields")
    return rows


_PERSON = sa.func.coalesce(series.c.user, sa.bindparam("nobody", "", type_=tables.AnyText))


def _in_parts(result: sa.Result[Any]) -> Iterator[Any]:
    for part in result.partitions(_ROWS_AT_ONCE):
        yield from part
