"""The meter against a ledger that fails, and a real gateway that is stopped."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import asynccontextmanager, closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.access.budgets import Budget, Spender
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.errors import GatewayError
from corral_gateway.usage.meter import Meter
from corral_gateway.usage.records import Reading
from corral_gateway.usage.sharing_check import SharingCheck
from tests.gateway.pools import bearer, endpoint, key
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey
from tests.usage.seeded import ZONE
from tests.usage.test_budgets import BOSS, usage

BUDGET = Budget(Spender("key", "ann"), "month", 10**6)
IN_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


class FailingLedger:
    """`fault` is `before` or `after` it has stored a batch, or None."""

    def __init__(self):
        self.fault, self.totals, self.last = None, Counter(), 0

    async def exchange(self, batch):
        await asyncio.sleep(0)
        if self.fault != "before" and batch.rows and batch.number > self.last:
            self.last = batch.number
            for use, counts in batch.rows:
                self.totals.update(dict.fromkeys(use.counters(), counts.tokens))
        if self.fault:
            raise GatewayError(503, "away")
        return Reading([(*counter, tokens) for counter, tokens in self.totals.items()], "c", True)

    def tokens(self):
        return sum(tokens for (period, _), tokens in self.totals.items() if len(period) == 7)


@asynccontextmanager
async def running(ledger):
    meter = Meter(ledger, Calendar(ZONE), lambda: 1)
    task = asyncio.create_task(meter.run())
    meter.follow(needs_totals=True)
    await meter.sync()
    yield meter
    task.cancel()
    await asyncio.wait([task])


@given(st.lists(st.sampled_from(["a", "b", "before", "after", None, "exchange", "exchange"]), max_size=30))
def test_usage_counts_once_in_the_ledger_and_in_budgets_whatever_fails(events):
    async def check():
        ledger, used = FailingLedger(), 0
        meter = Meter(ledger, Calendar(ZONE), lambda: 1)
        meter.follow(needs_totals=True)
        for event in ["exchange", *events]:
            if event in ("a", "b"):
                meter.record(Caller("ann"), event, "gpu", 1, 3, 4)
                used += 7
            elif event == "exchange":
                await meter._exchange(ledger)
                assert meter.is_away == bool(ledger.fault)
            else:
                ledger.fault = event
            assert meter.spending.used(BUDGET, time.time()) == used
        ledger.fault = None
        await meter.drain()
        assert ledger.tokens() == used

    asyncio.run(check())


async def test_the_buffer_is_bounded_and_what_is_lost_is_said(monkeypatch, caplog):
    monkeypatch.setattr(limits, "UNSENT_USAGE_ROWS", 3)
    ledger = FailingLedger()
    async with running(ledger) as meter:
        ledger.fault = "before"
        for model in "abcdea":
            meter.record(Caller("ann"), model, "gpu", 1, 3, 4)
        await meter.sync()
    assert (meter.unsent_rows, meter.dropped_requests) == (3, 2)
    assert meter.spending.used(BUDGET, time.time()) == 42
    assert len([*meter.problems(has_budgets=True)]) == 2
    await meter.drain(asyncio.sleep(0))
    assert caplog.text.count("has not confirmed") == 3


async def test_an_outage_is_seen_to_end_although_the_last_budget_was_removed_during_it():
    ledger, has_run = FailingLedger(), asyncio.Event()
    async with running(ledger) as meter:
        ledger.fault = "before"
        await meter.sync()
        assert meter.is_away
        meter.follow(needs_totals=False)
        ledger.fault, meter.on_room = None, has_run.set
        await has_run.wait()
        assert not meter.is_away


def test_usage_is_stored_unasked_and_a_stop_waits_for_a_locked_database(fake, serve, tmp_path):
    file = tmp_path / "usage.db"
    args = ["--no-sessions", "--database", file]
    pool = serve(endpoint("a", fake(loaded=["m:latest"])), BOSS, args=args, env=IN_POD)

    def stored():
        return database.execute("SELECT sum(requests) FROM corral_usage").fetchone()[0]

    assert pool.chat(headers=bearer("boss")).status_code == 200
    assert usage(pool, "key", 1) == [("boss", 1, 11, 3)]
    with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as database:
        assert pool.chat(headers=bearer("boss")).status_code == 200
        wait_for(lambda: stored() == 2, "the batch to be sent unasked")
        database.execute("BEGIN IMMEDIATE")
        assert pool.chat(headers=bearer("boss")).status_code == 200
        wait_for(lambda: "Usage waits" in pool.log(), "the write to fail")
        assert pool.metric("corral_usage_unsent_rows")
        assert pool.chat(headers=bearer("boss")).status_code == 200
        pool._child.terminate()
        wait_for(lambda: "Waiting for the ledger" in pool.log(), "the stop to wait")
        database.execute("ROLLBACK")
        assert (pool.wait(120), stored()) == (0, 4)


@pytest.mark.parametrize(
    ("counts", "has_failed"),
    [
        ({0: (1, 1)}, False),
        ({0: (2, 1)}, True),
        ({0: (2, 0)}, False),  # the ledger has not answered
        ({0: (1, 1), 90: (2, 1)}, False),  # the other replica has only just joined
        ({0: (2, 1), 20: (1, 1)}, False),  # it has gone
        ({0: (2, 1), 20: (2, 2)}, False),  # it reads this file
        ({0: (2, 2), 60: (2, 2), 70: (2, 1)}, False),  # it has read this file for long
        ({0: (2, 2), 29: (2, 2), 30: (2, 1)}, True),  # that reader was this gateway's killed predecessor
    ],
)
def test_a_file_that_no_other_replica_reads_fails_the_check(counts, has_failed):
    check = SharingCheck(is_needed=True)
    for second, (replicas, readers) in counts.items():
        check.note(replicas, readers, second)
    assert check.has_failed(100) == has_failed


@pytest.mark.slow
def test_replicas_with_a_file_each_refuse_only_keys_with_a_budget(tmp_path, fake, serve):
    manifests = endpoint("gpu", fake()), key("ann", tokensPerDay="1000000000"), key("bob")
    with Valkey(tmp_path) as valkey:
        flags = ["--valkey", valkey.url, "--database"]
        pools = [serve(*manifests, args=[*flags, f"sqlite:///{tmp_path}/{n}.db"]) for n in "ab"]
        for pool in pools:
            reply = wait_for(lambda p=pool: (r := p.chat(headers=bearer("ann"))).is_error and r, "503", 90)
            assert (reply.status_code, "do not share a ledger" in reply.text) == (503, True)
            assert pool.chat(headers=bearer("bob")).is_success
