"""The ledger's contract, on SQLite and on PostgreSQL."""

import random
from collections import Counter, defaultdict

import msgspec

from corral_gateway.usage.records import COUNTS, Batch, Counts, Query
from tests.sessions.storage import ODD_TEXT
from tests.usage.ledgers import HOUR, PERIODS, row, totals_of

NAME = ODD_TEXT * 40
FIELDS = ["key", "team", "user", "model", "endpoint", "day"]


def random_rows(dice):
    rows = {}
    for _ in range(dice.choice([0, 1, 5])):
        use, _ = row(
            hour=HOUR - 3600 * dice.choice([0, 0, 1, 30]),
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
            HOUR - 3600 * dice.choice([0, 1, 99]),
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
