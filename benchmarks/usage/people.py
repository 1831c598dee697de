"""Made-up usage of an office behind one Open WebUI key, and a few programs with keys of their own."""

import random
from contextlib import closing
from datetime import UTC, datetime

import sqlalchemy as sa

from corral_gateway.storage.database import Database
from corral_gateway.storage.location import locate
from corral_gateway.usage import reads, writes
from corral_gateway.usage.records import Counts, Use

DAY = 86400
WEBUI, PROGRAMS = "open-webui", [f"program-{n}" for n in range(10)]
MODELS = ["qwen3:32b", "gpt-oss:20b", "llama3.3:70b", "nomic-embed-text:latest"]
ENDPOINTS = ["gpu-a", "gpu-b"]

# Through the ledger, filling would take most of the run. So one week is stored, and then repeated.
_REPEAT = sa.text(
    "INSERT INTO corral_usage SELECT hour - :back, series, :day, requests, prompt_tokens, completion_tokens"
    " FROM corral_usage WHERE hour >= :start AND hour < :start + 86400"
)


def person(number: int) -> str:
    return f"person.{number}@example.com"


def day_of(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).date().isoformat()


def used(dice: random.Random, hour: int, key: str, user: str | None) -> tuple[Use, Counts]:
    team = "office" if key == WEBUI else f"team-{key[-1]}"
    use = Use(hour, day_of(hour), key, key, team, user, dice.choice(MODELS), dice.choice(ENDPOINTS))
    return use, Counts(dice.randint(1, 9), dice.randint(500, 50_000), dice.randint(100, 5000), hour)


def _week(people: int, end: int) -> list[tuple[Use, Counts]]:
    """On five days, each person has eight rows within ten hours. Each program has one in every hour."""
    dice, rows = random.Random(0), []
    for day in range(end - 7 * DAY, end, DAY):
        rows += [used(dice, day + 3600 * hour, key, None) for hour in range(24) for key in PROGRAMS]
        for number in range(people if day >= end - 5 * DAY else 0):
            hours = dice.sample(range(8, 18), 8)
            rows += [used(dice, day + 3600 * hour, WEBUI, person(number)) for hour in hours]
    return sorted(rows, key=lambda row: row[0].hour)


def fill(url: str, people: int, days: int, end: int) -> int:
    """Stores the usage of the days before the midnight `end`, and gives the number of rows."""
    week = _week(people, end)
    with closing(Database(locate(url))) as database:
        with database.transaction(write=True) as (connection, now):
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            writes.advance(connection)
            head = reads.head(connection, now)
            writes.add_usage(connection, head.id, week)
            writes.add_totals(connection, head.version, week)
        for age in range(days - 1, 6, -1):
            start, back = end - (age % 7 + 1) * DAY, age // 7 * 7 * DAY
            with database.transaction(write=True) as (connection, _):
                connection.execute(_REPEAT, {"start": start, "back": back, "day": day_of(start - back)})
        with database.transaction(write=True) as (connection, _):
            if connection.dialect.name == "postgresql":
                connection.exec_driver_sql("ANALYZE")  # as autovacuum would have by now
            return connection.exec_driver_sql("SELECT count(*) FROM corral_usage").scalar_one()
