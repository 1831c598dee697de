"""A key's waiting requests under any order of events, and the work that one event takes in a long queue."""

import asyncio
import sys
from datetime import UTC
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.access.body_budget import BodyBudget, HeldBody
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Keyring
from corral_gateway.errors import GatewayError
from corral_gateway.inference.admission import Admission
from corral_gateway.inference.deadline import Deadline, Watchdog
from corral_gateway.inference.job import Sink
from corral_gateway.limits import WAITING_REQUEST_BYTES
from corral_gateway.scheduling.ticket import Ending
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.usage.meter import Meter
from corral_pool.snapshot import Key, Limits
from tests.scheduling.bench import Bench

MODEL = SimpleNamespace(name="m:latest", route=None)


class OneKey:
    """Jobs of one key, each of which runs until its task is cancelled."""

    def __init__(self):
        self.budget, self.watchdog, self.running = BodyBudget(2**30), Watchdog(), set()
        self.admission = Admission(
            LocalCoordinator(), Meter(None, Calendar(UTC), lambda: 1), self.budget, lambda: self.keyring
        )
        self.set_limit(1)

    def set_limit(self, limit):
        key = Key(name="ann", sha256="0", limits=Limits(max_concurrent=limit))
        self.limit, self.keyring = limit, Keyring([key], required=True, keyless=None)
        self.admission.keys_changed()

    def send(self):
        return asyncio.create_task(self._run())

    async def _run(self):
        job = SimpleNamespace(
            caller=self.keyring.callers[0], request=SimpleNamespace(model="m"), size=0, trace=None
        )
        run = SimpleNamespace(job=job, sink=Sink(), deadline=Deadline(self.watchdog))
        ticket = SimpleNamespace(
            job=job, caller="ann", person=None, served_model=MODEL, tokens=1, max_output=0
        )
        reserved = await self.admission.admit(run, ticket)
        self.running.add(asyncio.current_task())
        try:
            await asyncio.Future()
        finally:
            self.running.remove(asyncio.current_task())
            self.admission.settle(reserved, None)


class DistantCoordinator(LocalCoordinator):
    """Like Valkey's, it lets other jobs run before it answers."""

    async def admit(self, *args):
        await asyncio.sleep(0)
        return await super().admit(*args)


async def test_one_retry_after_lets_only_one_of_a_burst_in_on_credit(monkeypatch):
    for module in ("inference.admission", "sharing.local"):
        monkeypatch.setattr(f"corral_gateway.{module}.monotonic", lambda: now)
    now, key = 0.0, Key(name="ann", sha256="0", limits=Limits(tokens_per_minute=1000))
    keyring, meter = Keyring([key], required=True, keyless=None), Meter(None, Calendar(UTC), lambda: 1)
    admission = Admission(DistantCoordinator(), meter, BodyBudget(2**30), lambda: keyring)
    run = SimpleNamespace(job=SimpleNamespace(caller=keyring.callers[0]), sink=Sink())

    async def ask(tokens):
        ticket = SimpleNamespace(caller="ann", served_model=MODEL, tokens=tokens, max_output=0, waited=0)
        try:
            await admission.start(await admission.admit(run, ticket), ticket)
        except GatewayError as error:
            return error.retry_after
        return 0

    assert [await ask(1000), await ask(900)] == [0, 54]
    now = 54.0
    assert await ask(300) == 0
    assert (await asyncio.gather(*(ask(900) for _ in range(5)))).count(0) == 1


async def settle():
    for _ in range(12):
        await asyncio.sleep(0)


EVENTS = st.tuples(st.sampled_from(["arrives", "arrives", "ends", "limit"]), st.integers(1, 4))


@given(st.lists(st.lists(EVENTS, max_size=3), max_size=20))
def test_the_oldest_run_up_to_the_limit_and_the_rest_are_counted(moments):
    async def check():
        key, tasks = OneKey(), []
        for events in moments:
            before = set(key.running)
            for event, number in events:
                if event == "arrives":
                    tasks.append(key.send())
                elif event == "limit":
                    key.set_limit(number)
                elif tasks:
                    tasks.pop(number % len(tasks)).cancel()
            await settle()
            count = max(min(key.limit, len(tasks)), len(before & set(tasks)))
            assert key.running == set(tasks[:count])
            assert key.admission.lengths().total() == len(tasks) - count
            assert key.budget.used == (len(tasks) - count) * WAITING_REQUEST_BYTES

    asyncio.run(check())


class Calls:
    """Counts the calls of functions, which stand for time and do not depend on the machine's load."""

    count = 0

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _count(self, *_):
        self.count += 1


def for_a_turn(length):
    async def measure():
        key = OneKey()
        tasks = [key.send() for _ in range(length)]
        await settle()
        assert not key.watchdog.deadlines  # which it would look through twenty times a second
        with Calls() as calls:
            tasks[0].cancel()
            tasks[length // 2].cancel()
            tasks.append(key.send())
            await settle()
        assert key.running == {tasks[1]}
        return calls.count

    return asyncio.run(measure())


def for_a_slot(length):
    bench = Bench("a")
    bench.sees("a", "m")
    plan, tickets = bench.plan(), []
    for _ in range(length):
        tickets.append(bench.ask(plan))
        bench.now += 1e-6
    with Calls() as calls:
        bench.scheduler.retry(tickets[0], Ending.NEUTRAL, bench.now)
        bench.scheduler.tick(bench.now)
        bench.done(tickets[0])
        bench.ask(plan)
    assert tickets[1].lease
    return calls.count


def for_memory(length):
    budget = BodyBudget(length)
    for number in range(length):
        budget.charge(HeldBody("ann", number, lambda: None), 1, number, whole=True)
    with Calls() as calls:
        assert not budget.charge(HeldBody("ann", length, lambda: None), 1, length, whole=True)
    return calls.count


@pytest.mark.parametrize("waiting", [for_a_turn, for_a_slot, for_memory])
def test_an_event_takes_no_more_work_when_ten_thousand_wait(waiting):
    assert waiting(10_000) < 1.5 * waiting(100)
