"""Ledgers on both databases, and usage to put into them."""

import time
from contextlib import AsyncExitStack

import pytest

from corral_gateway.usage.database_ledger import DatabaseLedger
from corral_gateway.usage.records import Counts, Query, Use

HOUR = int(time.time()) // 3600 * 3600
DAY = time.strftime("%Y-%m-%d", time.gmtime(HOUR))
PERIODS = (DAY, DAY[:7])
ALWAYS = Query(0, 2**40)


def row(tokens=10, hour=HOUR, key="app", team="", user=None, model="m", endpoint="one", account=None):
    day = time.strftime("%Y-%m-%d", time.gmtime(hour))
    return Use(hour, day, key, account or key, team, user, model, endpoint), Counts(1, tokens, 0, hour + 1.5)


def totals_of(reading):
    return {(period, spender): tokens for period, spender, tokens in reading.totals}


@pytest.fixture
async def open_ledger(open_storage):
    async with AsyncExitStack() as stack:

        def open_one(url, **options):
            ledger = DatabaseLedger(open_storage(url, **options))
            stack.push_async_callback(ledger.aclose)
            return ledger

        yield open_one
