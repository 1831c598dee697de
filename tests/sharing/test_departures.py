"""What is kept for a caller goes when the caller does, but no sooner than its debt."""

import asyncio
import gc
import time
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.access.quota import Account
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.sharing.valkey import ValkeyCoordinator
from corral_pool.snapshot import Limits
from tests.gateway.pools import Pool, bearer, endpoint, key
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.processes import free_port, wait_for
from tests.lab.valkey import Valkey

GENEROUS = Limits(max_concurrent=1, requests_per_minute=6000, tokens_per_minute=60_000)


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


async def until(check, what):
    await asyncio.to_thread(wait_for, check, what, 120)  # one look through a large heap can take long


@asynccontextmanager
async def running(kind, valkey):
    url = valkey.url if kind == "with Valkey" else f"valkey://127.0.0.1:{free_port()}"
    coordinator = LocalCoordinator() if kind == "alone" else ValkeyCoordinator(url, Scheduler(), 1)
    task = asyncio.create_task(coordinator.run())
    try:
        await until(lambda: coordinator.connected == (kind == "with Valkey"), "the connection")
        yield coordinator
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def remembered(prefix):
    """The callers that any table in this process has an entry for."""
    tables = [list(table) for table in gc.get_objects() if isinstance(table, dict)]
    return {name for table in tables for name in table if isinstance(name, str) and name.startswith(prefix)}


@pytest.mark.parametrize("kind", ["alone", "with Valkey", "without its Valkey"])
async def test_only_callers_with_something_open_or_owed_are_remembered(kind, valkey):
    prefix = f"{kind}/"
    async with running(kind, valkey) as coordinator:
        for name in ["open", "in debt", *map(str, range(200))]:
            assert (await coordinator.admit(prefix + name, GENEROUS, 10)).admitted
            if name != "open":
                coordinator.settle(prefix + name, GENEROUS, 10**6 if name == "in debt" else 0)
        await until(lambda: len(remembered(prefix)) <= 2, "the others to be forgotten")
        assert remembered(prefix) == {f"{prefix}open", f"{prefix}in debt"}
        for name, admitted in [("open", False), ("in debt", False), ("0", True)]:
            assert (await coordinator.admit(prefix + name, GENEROUS, 10)).admitted == admitted


async def test_a_callers_keys_in_valkey_expire_but_not_before_its_debt_is_paid(valkey):
    async with running("with Valkey", valkey) as coordinator:
        for name in ("gone/open", "gone/debtor"):
            await coordinator.admit(name, GENEROUS, 0)
        coordinator.settle("gone/debtor", GENEROUS, 11 * 60_000)
        await coordinator.admit("gone/debtor", GENEROUS, 0)
    with valkey.client() as client:
        lives = {name.decode(): client.ttl(name) for name in client.keys("corral:*:gone/*")}
    expected = {"corral:open:gone/open": 60, "corral:quota:gone/open": 60, "corral:quota:gone/debtor": 660}
    assert lives == pytest.approx(expected, abs=10)


@given(st.lists(st.tuples(st.floats(0, 90), st.integers(0, 300), st.none() | st.integers(0, 900))))
def test_dropping_an_idle_account_changes_no_balance(steps):
    limits = Limits(max_concurrent=2, requests_per_minute=3, tokens_per_minute=500)
    kept, dropped, now = Account(), Account(), 0.0
    for pause, reserved, used in steps:
        now += pause
        if dropped.is_idle(now):
            dropped = Account()
        balance = kept.admit(limits, reserved, now)
        assert dropped.admit(limits, reserved, now) == balance
        if balance.admitted and used is not None:
            kept.settle(used - reserved)
            dropped.settle(used - reserved)


def test_deleting_a_key_and_adding_it_again_clears_no_debt(tmp_path):
    ann, other = key("ann", tokensPerMinute="10"), key("other")
    with (
        FakeOllama(script=Script(tokens=100)) as server,
        Pool(tmp_path, [endpoint("a", server), ann, other]) as pool,
    ):
        assert pool.chat(headers=bearer("ann")).is_success
        pool.change(endpoint("a", server), other)
        assert pool.chat(headers=bearer("ann")).status_code == 401
        time.sleep(2.5)  # for idle accounts to be dropped
        pool.change(endpoint("a", server), ann, other)
        assert pool.chat(headers=bearer("ann")).status_code == 429
