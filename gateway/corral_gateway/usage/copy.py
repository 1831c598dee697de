"""Adds to one ledger what only another has.

A row names the ledger that first recorded it, and only that one raises its counts. So what the target lacks
of a row is a difference, and the target's own usage is in other rows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from corral_gateway.storage.database import Database
from corral_gateway.storage.tables import series, usage
from corral_gateway.usage import reads, writes
from corral_gateway.usage.records import COUNTS, NAMES, Counts, Use

_ROWS_AT_ONCE = 1000


def copy_usage(source: Database, target: Database) -> int:
    """Gives the number of requests that the target has gained."""
    requests = 0
    for rows in _batches(source):
        with target.transaction(write=True) as (connection, now):
            requests += _add(connection, now, rows)
    with source.transaction(write=False) as (connection, _):
        last_uses = reads.last_uses(connection)
    with target.transaction(write=True) as (connection, _):
        writes.advance(connection)
        writes.add_last_uses(connection, last_uses.items())
    return requests


def _batches(source: Database) -> Iterator[Sequence[sa.Row[Any]]]:
    first = (
        sa.select(usage, series)
        .join_from(usage, series, usage.c.series == series.c.id)
        .order_by(*usage.primary_key)
        .limit(_ROWS_AT_ONCE)
    )
    query = first
    while True:
        with source.transaction(write=False) as (connection, _):
            rows = connection.execute(query).all()
        if not rows:
            return
        yield rows
        query = first.where(sa.tuple_(*usage.primary_key) > _place(rows[-1]))


def _add(connection: sa.Connection, now: float, rows: Sequence[sa.Row[Any]]) -> int:
    writes.advance(connection)
    nearby = usage.select().where(
        usage.c.hour.between(rows[0].hour, rows[-1].hour), usage.c.series.in_({row.series for row in rows})
    )
    present = {_place(row): row for row in connection.execute(nearby)}
    missing = defaultdict(list)
    for row in rows:
        theirs = present.get(_place(row), Counts())
        lacking = [max(0, getattr(row, name) - getattr(theirs, name)) for name in COUNTS]
        if any(lacking):
            use = Use(row.hour, row.day, **{name: getattr(row, name) for name in NAMES})
            missing[row.origin].append((use, Counts(*lacking)))
    version, oldest_month = reads.head(connection, now).version, writes.oldest_kept_day(now)[:7]
    for origin, added in missing.items():
        writes.add_usage(connection, origin, added)
        writes.add_totals(connection, version, [each for each in added if each[0].day >= oldest_month])
    return sum(counts.requests for added in missing.values() for _, counts in added)


def _place(row: sa.Row[Any]) -> tuple[int, int, str]:
    return row.hour, row.series, row.day
