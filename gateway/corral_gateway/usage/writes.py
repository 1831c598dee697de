"""The statements that change the ledger, each within its caller's transaction."""

import hashlib
import importlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

import sqlalchemy as sa

from corral_gateway.access.budgets import Spender
from corral_gateway.storage.tables import last_uses, ledger, series, totals, usage, writers
from corral_gateway.usage.cursor import TAG_LENGTH, TAGS
from corral_gateway.usage.records import COUNTS, NAMES, WRITER_KEPT_SECONDS, Batch, Counts, Use

# Sums stop here, so that a server that reports absurd counts cannot make a batch or a query overflow.
_MOST_IN_A_ROW = 10**12
_MOST_IN_A_TOTAL = 10**18
_PERIOD_KEPT_SECONDS = 7 * 86400  # after its end, which covers every time zone and a wrong clock

_ADVANCE = ledger.update().values(
    version=ledger.c.version + 1,
    tags=sa.func.substr(sa.bindparam("tag", type_=sa.Text) + ledger.c.tags, 1, TAGS * TAG_LENGTH),
)

Value = sa.ColumnElement[Any]


def advance(connection: sa.Connection) -> None:
    """Begins a new version of the ledger. Other writers wait until the transaction ends."""
    connection.execute(_ADVANCE, {"tag": secrets.token_hex(TAG_LENGTH // 2)})


def series_id(origin: str, use: Use) -> int:
    names = json.dumps([origin, *(getattr(use, name) for name in NAMES)])
    return int.from_bytes(hashlib.blake2b(names.encode(), digest_size=8).digest(), signed=True)


def add_usage(connection: sa.Connection, origin: str, rows: Iterable[tuple[Use, Counts]]) -> None:
    named, hours = {}, []
    for use, counts in rows:
        id = series_id(origin, use)
        named[id] = {"id": id, "origin": origin} | {name: getattr(use, name) for name in NAMES}
        hours.append(
            {"hour": use.hour, "series": id, "day": use.day}
            | {name: _bounded(getattr(counts, name)) for name in COUNTS}
        )
    _upsert(connection, series, [*named.values()])
    _upsert(connection, usage, hours)


def add_totals(connection: sa.Connection, version: int, rows: Iterable[tuple[Use, Counts]]) -> None:
    added: Counter[tuple[str, Spender]] = Counter()
    for use, counts in rows:
        for counter in use.counters():
            added[counter] += _bounded(counts.tokens)
    changes = [
        {"period": period, **spender._asdict(), "tokens": tokens, "version": version}
        for (period, spender), tokens in added.items()
    ]
    _upsert(connection, totals, changes)


def add_last_uses(connection: sa.Connection, uses: Iterable[tuple[str, float]]) -> None:
    latest = dict(sorted(uses))
    _upsert(connection, last_uses, [{"account": account, "at": at} for account, at in latest.items()])


def note_writer(connection: sa.Connection, now: float, batch: Batch) -> None:
    read_at = now if batch.periods and not batch.is_last else 0
    number = batch.number if batch.rows else -1
    _upsert(connection, writers, [{"id": batch.writer, "number": number, "seen_at": now, "read_at": read_at}])


def oldest_kept_day(now: float) -> str:
    return datetime.fromtimestamp(now - _PERIOD_KEPT_SECONDS, UTC).date().isoformat()


def prune(connection: sa.Connection, now: float) -> None:
    """Deletes the totals of past days and months, and the gateways that are long gone."""
    day, period = oldest_kept_day(now), totals.c.period
    connection.execute(totals.delete().where(period < day, period != day[:7]))
    connection.execute(writers.delete().where(writers.c.seen_at < now - WRITER_KEPT_SECONDS))


def _bounded(count: int) -> int:
    return max(0, min(count, _MOST_IN_A_ROW))


def _sum_up_to(most: int) -> Callable[[Value, Value], Value]:
    bound = sa.literal(most, sa.BigInteger)
    return lambda old, new: sa.case((old + new > bound, bound), else_=old + new)


def _larger(old: Value, new: Value) -> Value:
    return sa.case((old > new, old), else_=new)


def _newer(old: Value, new: Value) -> Value:
    return new


# How a row that exists takes new values.
_MERGES: Mapping[sa.Table, Mapping[str, Callable[[Value, Value], Value]]] = {
    series: {},
    usage: dict.fromkeys(COUNTS, _sum_up_to(_MOST_IN_A_ROW)),
    totals: {"tokens": _sum_up_to(_MOST_IN_A_TOTAL), "version": _newer},
    last_uses: {"at": _larger},
    writers: {"number": _larger, "seen_at": _newer, "read_at": _newer},
}


def _upsert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(_upsert_statement(connection.dialect.name, table), rows)


@cache
def _upsert_statement(dialect: str, table: sa.Table) -> Any:
    insert = importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    merged = {name: merge(table.c[name], insert.excluded[name]) for name, merge in _MERGES[table].items()}
    if not merged:
        return insert.on_conflict_do_nothing()
    return insert.on_conflict_do_update(index_elements=[*table.primary_key], set_=merged)
