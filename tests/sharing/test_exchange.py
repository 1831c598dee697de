"""exchange.lua in a real Valkey, and the link that calls it."""

import asyncio
import random
from importlib.resources import files

import msgspec
import pytest

from corral_gateway.access.quota import Account
from corral_gateway.sharing.link import Link, LinkLost
from corral_gateway.sharing.peer_messages import News
from corral_pool.snapshot import Limits
from tests.lab.valkey import Valkey


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as valkey:
        yield valkey


@pytest.fixture
def exchange(valkey):
    """The script, with a clock that the test sets."""
    text = files("corral_gateway.sharing").joinpath("exchange.lua").read_text()
    assert text.count("redis.call('TIME')") == 1
    with valkey.client() as client:
        client.flushall()
        script = client.register_script(text.replace("redis.call('TIME')", "{ARGV[7], 0}"))

        def call(name, now, counters=(), quotas=(), joins=1):
            lists = map(msgspec.json.encode, (counters, quotas))
            _, granted, balances = script(args=[name, joins, 3, *lists, "", now])
            return granted.decode(), msgspec.json.decode(balances)

        yield call


@pytest.mark.parametrize("seed", range(12))
def test_the_script_and_the_account_agree(exchange, seed):
    rng = random.Random(seed)
    numbers = [rng.choice([0, most, most]) for most in (4, 20, 3000)]
    limits, account, now, reserved = (
        Limits(**{f: n or None for f, n in zip(Limits.model_fields, numbers, strict=True)}),
        Account(),
        1000.0,
        [],
    )
    for _ in range(200):
        now += rng.expovariate(rng.choice([5, 5, 5, 0.1]))
        owed, asks = 0, [rng.randrange(1, 900) for _ in range(rng.randrange(3))]
        if reserved and rng.random() < 0.7:
            owed = rng.randrange(1200) - reserved.pop()
            account.refill(limits, now)
            account.settle(owed)
        _, balances = exchange("a", now, quotas=[("key", *numbers, account.open, owed, asks)])
        for ask, (admitted, requests, tokens) in zip(asks, balances, strict=True):
            expected = account.admit(limits, ask, now)
            assert admitted == expected.admitted
            assert not numbers[1] or requests == pytest.approx(expected.requests, abs=1e-6)
            assert not numbers[2] or tokens == pytest.approx(expected.tokens, abs=1e-6)
            reserved += [ask] * admitted


def slot(held=0, wanted=0, waits=False):
    return [("lane", 1, held, wanted, waits)]


def test_a_freed_slot_goes_to_the_gateway_that_waited_longest(exchange):
    assert [exchange(name, now, slot(wanted=1))[0] for now, name in enumerate("acb")] == ["1", "0", "0"]
    assert [exchange(name, 2.5, slot(wanted=1))[0] for name in "abc"] == ["0", "0", "1"]


def test_two_loads_do_not_begin_on_one_server_at_once(exchange):
    def load(model, server):
        return (f"{server} {model}", 2, 0, 1, False, server)

    assert exchange("a", 0, [load("x", "one"), load("y", "one"), load("y", "two")])[0] == "1,0,1"


def test_joining_again_voids_what_a_gateway_held(exchange):
    assert exchange("a", 0, slot(wanted=1))[0] == "1"
    exchange("a", 1, joins=2)
    assert exchange("b", 1, slot(wanted=1))[0] == "1"


@pytest.mark.parametrize("url", ["cache:6379", "valkey://:12/secret@cache", "valkey://cache?colour=red"])
def test_a_bad_url_is_refused_at_the_start(url):
    with pytest.raises(ValueError, match="URL"):
        Link(url)


def test_a_quiet_subscription_stays_open(valkey):
    async def listen():
        link = Link(f"{valkey.url}?socket_timeout=0.1")
        async with link.connected():
            return await asyncio.wait([asyncio.ensure_future(anext(link.listen()))], timeout=0.3)

    ended, _ = asyncio.run(listen())
    assert not ended


def test_a_wrong_password_is_named_but_not_shown(valkey):
    async def join():
        link = Link(f"valkey://:wrong-word@127.0.0.1:{valkey.port}")
        async with link.connected():
            await link.exchange([], [], News([], []))

    with pytest.raises(LinkLost, match="password") as lost:
        asyncio.run(join())
    assert "wrong-word" not in str(lost.value)
