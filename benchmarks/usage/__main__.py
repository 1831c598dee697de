"""What each query and an exchange cost the ledger, on a year of usage and on a month of it."""

import asyncio
import itertools
import random
import time
from argparse import ArgumentParser
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.report import add_names, positive, print_table
from benchmarks.usage.people import DAY, PROGRAMS, WEBUI, day_of, fill, person, used
from corral_gateway.storage.threads import Storage
from corral_gateway.usage.database_ledger import DatabaseLedger
from corral_gateway.usage.records import Batch, Query
from tests.lab.postgres import Postgres
from tests.lab.tools import say

END = (int(time.time()) // DAY + 1) * DAY
PERIODS = (day_of(END - 1), day_of(END - 1)[:7])
MONTH, YEAR = 30, 365
FIELDS = [(), ("key",), ("team",), ("user",), ("model",), ("endpoint",), ("day",), ("day", "model")]
ROUNDS = {7: 9, MONTH: 3, YEAR: 1}  # by a query's days
EXCHANGES = 50

Work = Callable[[DatabaseLedger], Awaitable[object]]


async def timed(work: Work, ledgers: list[DatabaseLedger], rounds: int) -> list[float]:
    """Median milliseconds on each ledger. They alternate, so all meet the same noise."""
    times: list[list[float]] = [[] for _ in ledgers]
    for _ in range(rounds):
        for ledger, its_times in zip(ledgers, times, strict=True):
            start = time.perf_counter()
            await work(ledger)
            its_times.append(1000 * (time.perf_counter() - start))
    return [median(each) for each in times]


def asking(days: int, by: tuple, key: str | None = None, user: str | None = None) -> Work:
    return lambda ledger: ledger.query(Query(END - days * DAY, END, by, key, user))


def frequent_calls(people: int) -> Iterator[tuple[str, Work, int]]:
    yield "`/v1/usage` of a person", asking(MONTH, ("day",), WEBUI, person(0)), 9
    yield "`/v1/usage` of a program's key", asking(MONTH, ("day",), PROGRAMS[0]), 9
    yield "A month of the key that all people use", asking(MONTH, ("day",), WEBUI), 3
    dice, numbers, cursors = random.Random(1), itertools.count(1), {}

    def exchanging(rows: int, *, is_whole: bool = False) -> Work:
        async def exchange(ledger: DatabaseLedger) -> None:
            chosen = dice.sample(range(people), min(rows, people))
            new = [used(dice, END - 3600, WEBUI, person(number)) for number in chosen]
            cursor = "" if is_whole else cursors[ledger]
            reading = await ledger.exchange(Batch("gateway", next(numbers), new, PERIODS, cursor))
            cursors[ledger] = reading.cursor

        return exchange

    yield "Reading all totals", exchanging(0, is_whole=True), 9
    yield "An exchange with no usage", exchanging(0), EXCHANGES
    yield "An exchange with 10 people's usage", exchanging(10), EXCHANGES


async def measure(urls: list[str], people: int) -> tuple[list[list[str]], list[list[str]]]:
    """The rows of two tables. The first URL has a year of usage, and the second a month."""
    async with AsyncExitStack() as stack:
        ledgers = []
        for url in urls:
            storage = await stack.enter_async_context(aclosing(Storage(url)))
            ledgers.append(await stack.enter_async_context(aclosing(DatabaseLedger(storage))))
        await timed(asking(MONTH, ()), ledgers, 1)  # which opens them
        queries, calls = [], []
        for by in FIELDS:
            week, on_a_month = await timed(asking(7, by), ledgers, ROUNDS[7])
            longer = [(await timed(asking(days, by), ledgers[:1], ROUNDS[days]))[0] for days in (MONTH, YEAR)]
            times = [f"{each:.0f}" for each in (week, *longer)]
            queries.append([", ".join(by) or "nothing", *times, f"{week / on_a_month:.2f}"])
        for name, work, rounds in frequent_calls(people):
            on_a_year, on_a_month = await timed(work, ledgers, rounds)
            calls.append([name, f"{on_a_year:.1f}", f"{on_a_year / on_a_month:.2f}"])
    return queries, calls


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.usage", description=__doc__)
    add_names(parser, "--only", ["sqlite", "postgresql"])
    parser.add_argument("--people", type=positive, default=1000, help="how many (default: 1000)")
    options = parser.parse_args()

    queries, calls = [], []
    for name in options.only:
        with TemporaryDirectory() as folder, ExitStack() as stack:
            urls = [f"{folder}/{days}.db" for days in (YEAR, MONTH)]
            if name == "postgresql":
                server = stack.enter_context(Postgres(Path(folder)))
                urls = [server.new_database() for _ in urls]
            rows = [
                fill(url, options.people, days, END) for url, days in zip(urls, (YEAR, MONTH), strict=True)
            ]
            size = f", {Path(urls[0]).stat().st_size / 1e6:.0f} MB" if name == "sqlite" else ""
            say(f"{name}: a year is {rows[0]:,} rows{size}")
            for table, found in zip(
                (queries, calls), asyncio.run(measure(urls, options.people)), strict=True
            ):
                table += [[name, *row] for row in found]
    print_table(["Database", "By", "A week, ms", "A month, ms", "A year, ms", "A week's ratio"], queries)
    print()
    print_table(["Database", "Call", "ms", "Ratio"], calls)


if __name__ == "__main__":
    main()
