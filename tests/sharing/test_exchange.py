"""exchange.lua in a real Valkey, and the client that calls it."""

import asyncio
import random
from importlib.resources import files

import msgspec
import pytest

from corral_gateway.access.quota import Account
from corral_gateway.sharing.client import ValkeyClient, ValkeyUnavailable
from corral_gateway.sharing.peer_messages import Heartbeat, PeerMessage, SlotAcquired, SlotReleased, SwapClaim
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
        owed, admissions = 0, [rng.randrange(1, 900) for _ in range(rng.randrange(3))]
        if reserved and rng.random() < 0.7:
            owed = rng.randrange(1200) - reserved.pop()
            account.refill(limits, now)
            account.settle(owed)
        _, balances = exchange("a", now, quotas=[("key", *numbers, account.open, owed, admissions)])
        for reserve, (admitted, requests, tokens, full) in zip(admissions, balances, strict=True):
            expected = account.admit(limits, reserve, now)
            assert (admitted, full) == (expected.admitted, expected.full)
            assert not numbers[1] or requests == pytest.approx(expected.requests, abs=1e-6)
            assert not numbers[2] or tokens == pytest.approx(expected.tokens, abs=1e-6)
            reserved += [reserve] * admitted


def slot(held=0, wanted=0, waits=False):
    return [("server model", 1, held, wanted, waits)]


def test_a_freed_slot_goes_to_the_gateway_that_waited_longest(exchange):
    assert [exchange(name, now, slot(wanted=1))[0] for now, name in enumerate("acb")] == ["1", "0", "0"]
    assert [exchange(name, 2.5, slot(wanted=1))[0] for name in "abc"] == ["0", "0", "1"]


def admits(exchange, name, now, *, running=0, waited=False, asks=1):
    """Whether a key with one place admits each request."""
    row = ("key", 1, 0, 0, running, 0, [0] * asks, waited)
    return [balance[0] for balance in exchange(name, now, quotas=[row])[1]]


def test_a_keys_freed_place_goes_to_the_gateway_with_the_oldest_request(exchange):
    assert admits(exchange, "a", 10) == [True]
    assert admits(exchange, "b", 11, waited=0.2) == admits(exchange, "c", 11, waited=0.5) == [False]
    assert admits(exchange, "a", 12) == admits(exchange, "b", 12, waited=1.2) == [False]
    assert admits(exchange, "c", 12, waited=1.5) == [True]


@pytest.mark.parametrize("gone", ["its client", "the gateway"])
def test_no_place_is_kept_for_a_request_that_is_gone(exchange, gone):
    assert admits(exchange, "a", 10) == [True]
    assert admits(exchange, "b", 10, waited=1) == admits(exchange, "a", 11) == [False]
    if gone == "its client":
        admits(exchange, "b", 13.5, asks=0)
    assert admits(exchange, "a", 14) == [True]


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
        ValkeyClient(url)


def test_a_quiet_subscription_stays_open(valkey):
    async def listen():
        client = ValkeyClient(f"{valkey.url}?socket_timeout=0.1")
        async with client.connected():
            return await asyncio.wait([asyncio.ensure_future(anext(client.listen()))], timeout=0.3)

    ended, _ = asyncio.run(listen())
    assert not ended


def test_a_wrong_password_is_named_but_not_shown(valkey):
    async def join():
        client = ValkeyClient(f"valkey://:wrong-word@127.0.0.1:{valkey.port}")
        async with client.connected():
            await client.exchange([], [], PeerMessage([], []))

    with pytest.raises(ValkeyUnavailable, match="password") as lost:
        asyncio.run(join())
    assert "wrong-word" not in str(lost.value)


def test_this_release_and_the_last_read_each_others_messages():
    acquired = SlotAcquired(
        id=1,
        server_model=("s", "w"),
        load_options=(("num_ctx", 8.0),),
        prefix_chain=[2],
        prefix_size=3,
        tokens=4.0,
        output=5.0,
        evicts="e",
    )
    released = SlotReleased(id=6, done=True, output=7, timing=(None, 1.0, 2.0), first_byte_after=3.0)
    heartbeat = Heartbeat(slot_ids=[1], claims=[SwapClaim(server_model=("s", "v"), waited=9.0)])
    message = PeerMessage(requested=[[acquired]], released=[released], heartbeat=heartbeat)
    earlier = bytes.fromhex(
        "939191980192a173a1779192a76e756d5f637478cb4020000000000000910203cb4010000000000000cb401400000000"
        "0000a165919506c30793c0cb3ff0000000000000cb4000000000000000cb4008000000000000929101919292a173a176"
        "cb4022000000000000"
    )
    assert msgspec.msgpack.decode(earlier, type=PeerMessage) == message

    def begins_with(new, old):
        """A reader skips the fields at the end of an array that it does not know."""
        if isinstance(old, list):
            return len(new) >= len(old) and all(map(begins_with, new, old))
        return new == old

    assert begins_with(*map(msgspec.msgpack.decode, (msgspec.msgpack.encode(message), earlier)))
