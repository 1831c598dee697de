"""The ledger's contract, on SQLite and on PostgreSQL."""

import asyncio
import itertools
import random
import sqlite3
import threading
from collections import Counter, defaultdict
from contextlib import closing
from types import SimpleNamespace

import msgspec

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.api.sessions.store import Store
from corral_gateway.storage import database
from corral_gateway.usage import transactions, writes
from corral_gateway.usage.database_ledger import DatabaseLedger
from corral_gateway.usage.records import COUNTS, Batch, Counts, Query
from tests.gateway.pools import endpoint
from tests.sessions.storage import ODD_TEXT, begin, connected, refused, sql
from tests.usage.ledgers import ALWAYS, DAY, HOUR, PERIODS, row, totals_of

NAME = random.Random(0).randbytes(3000).hex()  # more than an index of PostgreSQL takes
APP = DAY, Spender("key", "app")
FIELDS = ["key", "team", "user", "model", "endpoint", "day"]


def random_rows(dice):
    rows = {}
    for _ in range(dice.choice([0, 1, 5])):
        use, _ = row(
            hour=HOUR - 3600 * dice.choice([0, 0, 1, 30, 24 * 8, 24 * 50]),
            key=dice.choice(["app", "Bot", "ns/sa"]),
            account=dice.choice(["app", "secret"]),
            team=dice.choice(["", "red"]),
            user=dice.choice([None, "", "ann", "Zoë", ODD_TEXT]),
            model=dice.choice(["m", NAME]),
            endpoint=dice.choice(["one", "two"]),
        )
        rows[use] = Counts(*(dice.randrange(2**33) for _ in COUNTS), HOUR + dice.random())
    return [*rows.items()]


def expected_rows(stored, query):
    sums = defaultdict(Counter)
    for use, counts in stored:
        is_wanted = query.key in (None, use.key) and query.user in (None, use.user)
        if is_wanted and query.start <= use.hour < query.end:
            sums[tuple(getattr(use, name) or "" for name in query.by)].update(msgspec.structs.asdict(counts))
    return [
        dict(zip(query.by, names, strict=True)) | {name: sums[names][name] for name in COUNTS}
        for names in sorted(sums)
    ]


async def test_a_ledger_agrees_with_a_list_of_its_rows(open_ledger, url):
    dice, ledgers = random.Random(16), [open_ledger(url), open_ledger(url)]
    stored, sent, numbers, cursors, views = [], [], Counter(), {}, defaultdict(dict)
    for _ in range(120):
        if sent and dice.random() < 0.3:
            writer, number, rows = dice.choice(sent)
        else:
            writer, rows = dice.choice("abc"), random_rows(dice)
            numbers[writer] += bool(rows)
            sent.append((writer, number := numbers[writer], rows))
            stored += rows
        cursor = cursors.get(writer, "")
        reading = await dice.choice(ledgers).exchange(Batch(writer, number, rows, PERIODS, cursor))
        assert reading.is_whole == (not cursor)
        cursors[writer] = reading.cursor
        views[writer] |= totals_of(reading)
        expected = Counter()
        for use, counts in stored:
            expected.update({each: counts.tokens for each in use.counters() if each[0] in PERIODS})
        assert (views[writer], reading.readers) == (expected, len(cursors))

        query = Query(
            HOUR - 3600 * dice.choice([0, 1, 99, 9999]),
            HOUR + dice.choice([0, 1, 1]),
            tuple(dice.sample(FIELDS, dice.randrange(4))),
            dice.choice([None, None, "app"]),
            dice.choice([None, None, "", ODD_TEXT]),
        )
        rows = await ledgers[0].query(query)
        assert rows == expected_rows(stored, query)
        assert all(type(each[name]) is int for each in rows for name in COUNTS)
    latest = dict(sorted((use.account, counts.last_at) for use, counts in stored))
    assert await ledgers[1].last_uses() == latest


async def test_repeats_that_race_their_batch_count_once(open_ledger, url):
    ledgers = [open_ledger(url) for _ in range(3)]
    for number in range(1, 6):
        batches = [Batch(writer, number, [row(10)], PERIODS) for writer in "ab"]
        readings = await asyncio.gather(*(each.exchange(batch) for each in ledgers for batch in batches))
        assert max(totals_of(reading)[APP] for reading in readings) == 20 * number
    assert (await ledgers[0].query(ALWAYS))[0]["requests"] == 10


async def test_a_reading_has_only_what_changed_unless_the_database_was_restored(open_ledger, tmp_path):
    ledger = open_ledger(str(file := tmp_path / "usage.db"))
    first = await ledger.exchange(Batch("a", 1, [row(1), row(1, key="other")], PERIODS))
    with closing(sqlite3.connect(file)) as live, closing(sqlite3.connect(":memory:")) as backup:
        live.backup(backup)
        second = await ledger.exchange(Batch("a", 2, [row(10)], PERIODS, first.cursor))
        assert totals_of(second) == {(period, APP[1]): 11 for period in PERIODS}
        assert (await ledger.exchange(Batch("a", 2, [], PERIODS, second.cursor))).totals == []
        backup.backup(live)
    for number in range(3):  # the restored one is behind the cursor, level with it, and past it
        reading = await ledger.exchange(Batch("a", 2, [], PERIODS, second.cursor))
        assert (reading.is_whole, totals_of(reading)[APP]) == (True, 1)
        await ledger.exchange(Batch("b", number, [row(key="other")]))
    elsewhere = open_ledger(str(tmp_path / "other.db"))
    assert (await elsewhere.exchange(Batch("a", 1, [row()], PERIODS, first.cursor))).is_whole


async def test_readers_are_those_that_asked_lately_and_have_not_stopped(open_ledger, url):
    ledger = open_ledger(url)

    async def readers(writer, **fields):
        return (await ledger.exchange(Batch(writer, 0, [], PERIODS, **fields))).readers

    await ledger.exchange(Batch("writes only", 1, [row()]))
    assert [await readers(writer) for writer in "abc"] == [1, 2, 3]
    await ledger.exchange(Batch("c", 0, [], is_last=True))
    assert await readers("a") == 2
    sql(url, "UPDATE corral_usage_writers SET read_at = read_at - 31")
    assert [await readers(writer) for writer in "ab"] == [1, 2]


async def test_totals_are_read_with_no_write_and_when_a_heartbeat_fails(open_ledger, url):
    ledger = open_ledger(url)
    await ledger.exchange(Batch("a", 1, [row(10)], PERIODS))
    sql(url, "UPDATE corral_usage_writers SET read_at = read_at + 1000")
    with connected(url) as blocker:
        blocker.exec_driver_sql("UPDATE corral_ledger SET version = version")
        assert totals_of(await ledger.exchange(Batch("a", 1, [], PERIODS)))[APP] == 10
    sql(url, "ALTER TABLE corral_usage_writers RENAME COLUMN seen_at TO obstacle")
    assert totals_of(await ledger.exchange(Batch("b", 0, [], PERIODS)))[APP] == 10
    with refused(503, "^the usage ledger .* is unavailable: .*seen_at"):
        await ledger.exchange(Batch("a", 2, [row(5)], PERIODS))
    sql(url, "ALTER TABLE corral_usage_writers RENAME COLUMN obstacle TO seen_at")
    assert totals_of(await ledger.exchange(Batch("a", 2, [row(5)], PERIODS)))[APP] == 15


async def test_past_totals_and_writers_go_and_usage_stays(open_ledger, url):
    await open_ledger(url).exchange(Batch("gone", 1, [row(), row(hour=HOUR - 86400 * 70)]))
    sql(url, "UPDATE corral_usage_writers SET seen_at = seen_at - 86400 * 31")
    await (ledger := open_ledger(url)).exchange(Batch("here", 1, [row()]))
    assert sorted(sql(url, "SELECT period, tokens FROM corral_usage_totals")) == [(DAY[:7], 20), (DAY, 20)]
    assert sql(url, "SELECT id FROM corral_usage_writers") == [("here",)]
    assert (await ledger.query(ALWAYS))[0]["requests"] == 3


async def test_absurd_counts_overflow_nothing(open_ledger, url):
    ledger = open_ledger(url)
    for number in range(2):
        reading = await ledger.exchange(Batch("a", number, [row(2**70), row(2**62, model="n")], PERIODS))
    assert totals_of(reading)[APP] == 4 * 10**12
    assert (await ledger.query(ALWAYS))[0]["prompt_tokens"] == 2 * 10**12


async def test_a_query_is_bounded_in_rows_and_in_time(open_ledger, url, monkeypatch):
    ledger = open_ledger(url)
    await ledger.exchange(Batch("a", 1, [row(hour=HOUR - 86400 * 5 * n) for n in range(4)]))
    monkeypatch.setattr(limits, "USAGE_QUERY_ROWS", 3)
    assert len(await ledger.query(Query(0, HOUR, ("day",)))) == 3
    with refused(400, "over 3 rows"):
        await ledger.query(Query(0, HOUR + 1, ("day",)))
    clock = SimpleNamespace(monotonic=itertools.count(step=4).__next__, time=database.time.time)
    monkeypatch.setattr(database, "time", clock)
    with refused(503, "took over 10 s"):
        await ledger.query(ALWAYS)
    assert await ledger.last_uses()


async def test_slow_queries_hold_up_no_exchange_and_no_chat(open_storage, url, monkeypatch):
    storage, go_on, sums = open_storage(url), threading.Event(), transactions.sums
    ledger, store, began = DatabaseLedger(storage), Store(storage, None), threading.Semaphore(0)

    def slow(connection, query):
        rows = sums(connection, query)
        began.release()
        go_on.wait()
        return rows

    monkeypatch.setattr(transactions, "sums", slow)
    queries = [asyncio.create_task(ledger.query(ALWAYS)) for _ in range(10)]
    try:
        assert all([await asyncio.to_thread(began.acquire, timeout=60) for _ in range(2)])
        assert totals_of(await ledger.exchange(Batch("a", 1, [row(10)], PERIODS)))[APP] == 10
        await store.delete("ann", (await begin(store)).id)
    finally:
        go_on.set()
    assert (await asyncio.gather(*queries))[0] == []
    await ledger.aclose()
    await store.aclose()


async def test_a_bug_is_a_503_and_stores_nothing(open_ledger, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError

    ledger = open_ledger(str(tmp_path / "usage.db"))
    monkeypatch.setattr(writes, "add_last_uses", fail)
    with refused(503, "RuntimeError"):
        await ledger.exchange(Batch("a", 1, [row()]))
    assert await ledger.query(ALWAYS) == []


def test_a_gateway_without_chats_makes_its_file_for_the_first_usage(serve, fake, tmp_path):
    file = tmp_path / "usage.db"
    gateway = serve(endpoint("one", fake()), args=["--no-sessions", "--database", str(file)])
    gateway.stop(120)
    assert not file.exists()
    gateway.start().chat().raise_for_status()
    gateway.stop(120)
    assert sql(str(file), "SELECT requests FROM corral_usage") == [(1,)]
