"""Answers a query on usage, within its caller's transaction.

It sums a few days at a time. SQLite sorts what it groups, and a gateway's Pod has no disk to sort on.
"""

import heapq
import sys
from collections.abc import Iterator

import sqlalchemy as sa

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.storage.database import in_parts
from corral_gateway.storage.tables import AnyText, series, usage
from corral_gateway.usage.records import COUNTS, Query, Row

_WINDOW_SECONDS = 8 * 86400
_SORTED_AT_ONCE = 5000  # a sort keeps the interpreter's lock from the event loop

_IN_WINDOW = (usage.c.hour >= sa.bindparam("start"), usage.c.hour < sa.bindparam("end"))
_FIRST_HOUR = sa.select(sa.func.min(usage.c.hour)).where(*_IN_WINDOW)
_FIELDS: dict[str, sa.ColumnElement[str]] = {
    **{name: series.c[name] for name in ("key", "team", "model", "endpoint")},
    "user": sa.func.coalesce(series.c.user, sa.bindparam("nobody", "", type_=AnyText)),
    "day": usage.c.day,
}

Names = tuple[str, ...]


def sums(connection: sa.Connection, query: Query) -> list[Row]:
    found: dict[Names, tuple[int, int, int]] = {}
    statement = _statement(query)
    for window in _windows(connection, query):
        for *fields, requests, prompt, completion in in_parts(connection.execute(statement, window)):
            if requests is None:  # with no fields, SQL gives a row for no usage too
                continue
            names = tuple(map(sys.intern, fields))
            old = found.get(names, (0, 0, 0))
            found[names] = old[0] + int(requests), old[1] + int(prompt), old[2] + int(completion)
            if len(found) > limits.USAGE_QUERY_ROWS:
                most = f"{limits.USAGE_QUERY_ROWS:,} rows"
                raise GatewayError(400, f"the answer has over {most}: ask for a shorter time or fewer fields")
    columns = (*query.by, *COUNTS)
    return [dict(zip(columns, (*names, *found.pop(names)), strict=True)) for names in _sorted([*found])]


def _statement(query: Query) -> sa.Executable:
    fields = [_FIELDS[name] for name in query.by]
    statement = sa.select(*fields, *(sa.func.sum(usage.c[name]) for name in COUNTS)).where(*_IN_WINDOW)
    if set(query.by) - {"day"}:
        statement = statement.join_from(usage, series, usage.c.series == series.c.id)
    wanted = {"key": query.key, "user": query.user}
    if conditions := [series.c[name] == value for name, value in wanted.items() if value is not None]:
        chosen = sa.select(series.c.id).where(*conditions).correlate(None)
        statement = statement.where(usage.c.series.in_(chosen))
    return statement.group_by(*fields).limit(limits.USAGE_QUERY_ROWS + 1)


def _windows(connection: sa.Connection, query: Query) -> Iterator[dict[str, int]]:
    start = query.start
    while (first := connection.scalar(_FIRST_HOUR, {"start": start, "end": query.end})) is not None:
        start = min(first + _WINDOW_SECONDS, query.end)
        yield {"start": first, "end": start}


def _sorted(names: list[Names]) -> Iterator[Names]:
    starts = range(0, len(names), _SORTED_AT_ONCE)
    return heapq.merge(*(sorted(names[start : start + _SORTED_AT_ONCE]) for start in starts))
