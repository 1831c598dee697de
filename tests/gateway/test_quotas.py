"""Limits and revocation: the sums as properties, then a real gateway."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.access.quota import Account, Habits, over_limit, reservation
from corral_gateway.errors import GatewayError
from corral_gateway.inference.metering import tokens_used
from corral_gateway.wire.usage import Usage
from corral_pool.snapshot import Grant, Limits
from tests.gateway.pools import bearer, endpoint, key, key_of, route
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for

STREAMED = SimpleNamespace(request=SimpleNamespace(stream=True))
SIZES = st.integers(1, 500)
# A pause, a prompt, a longest answer, how much of it comes before the client leaves, and whether one ends.
STEPS = st.lists(st.tuples(st.floats(0, 20), SIZES, SIZES, st.floats(0, 1), st.booleans()), max_size=60)


@given(st.integers(1, 8), st.integers(1, 30), st.integers(2000, 5000), STEPS)
def test_neither_parallel_requests_nor_leaving_early_gets_round_a_quota(at_once, rpm, tpm, steps):
    limits = Limits(max_concurrent=at_once, requests_per_minute=rpm, tokens_per_minute=tpm)
    account, now, running, requests, spent = Account(), 0.0, [], 0, 0
    for pause, prompt, longest, share, one_ends in steps:
        now += pause
        reserved = reservation(limits, prompt, longest)
        if account.admit(limits, reserved, now).admitted:
            usage, written = Usage(), int(longest * share)
            for _ in range(written):
                usage.count_output("t")
            ticket = SimpleNamespace(tokens=prompt, lease=None, job=STREAMED)
            used = tokens_used(SimpleNamespace(usage=usage, finished=False), ticket, now)
            running.append(used.prompt + used.completion - reserved)
            requests, spent = requests + 1, spent + prompt + written
        assert len(running) <= at_once
        assert requests <= rpm * (1 + now / 60) + 1e-6
        assert spent <= tpm * (1 + now / 60) + 1e-6
        if one_ends and running:
            account.settle(running.pop(0))


@given(st.integers(1, 5000), st.integers(0, 10**5), SIZES)
def test_a_debt_is_repaid_by_the_time_that_retry_after_names(tpm, used, prompt):
    limits, account = Limits(tokens_per_minute=tpm), Account()
    reserved = reservation(limits, prompt, math.inf)
    assert account.admit(limits, reserved, 1).admitted
    account.settle(used - reserved)
    balance = account.admit(limits, reserved, 1)
    assert used + reserved <= tpm or not balance.admitted
    if not balance.admitted:
        wait = over_limit(limits, balance, reserved, 1).retry_after
        assert account.admit(limits, reserved, 1.001 + wait).admitted


@settings(max_examples=25)
@given(st.integers(8000, 40_000), st.floats(0.3, 0.95), st.floats(0.05, 1))
def test_a_large_request_that_obeys_retry_after_gets_in_beside_a_small_client(tpm, share, pause):
    limits, account, habits = Limits(tokens_per_minute=tpm), Account(), Habits()
    large, comes_at, answers, spent = int(tpm * share), 70.0, [], 0

    def ask(tokens, now):
        balance, taken = account.admit(limits, tokens, now), tokens
        if not balance.admitted and habits.is_promised(tokens, now):
            balance, taken = account.admit(limits, 0, now), 0
        if balance.admitted:
            habits.admitted(tokens)
            account.settle(tokens - taken)
            return 0
        habits.refused(tokens, wait := over_limit(limits, balance, tokens, 1).retry_after, now)
        return wait

    for now in (step * pause for step in range(int(600 / pause))):
        if now >= comes_at:
            answers.append(wait := ask(large, now))
            comes_at, spent = now + wait, spent + (0 if wait else large)
        spent += 0 if ask(700, now) else 700
        assert spent <= tpm * (1 + now / 60) + large
    assert answers.count(0) >= 3
    assert not any(first and second for first, second in itertools.pairwise(answers))


def test_agents_with_a_large_max_tokens_reserve_a_likely_answer_and_none_is_refused(fake, serve):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate))
    pool = serve(endpoint("a", server, parallel=16), key("agent", tokensPerMinute="2000"))
    with ThreadPoolExecutor(8) as threads:
        try:
            calls = [
                threads.submit(pool.chat, "m", "/v1/messages", bearer("agent"), max_tokens=32_000)
                for _ in range(8)
            ]
            wait_for(lambda: len(server.seen) + pool.metric("corral_queue_depth") == 8, "all to run or wait")
            assert len(server.seen) >= 3
        finally:
            gate.set()
    assert [call.result().status_code for call in calls] == [200] * 8


def test_the_serviceaccounts_of_a_namespace_share_a_quota_unless_they_have_their_own():
    grants = [
        Grant(name="all", service_account="apps/*", priority=1),
        Grant(name="own", service_account="apps/batch", priority=2),
        Grant(name="bad", service_account="apps/typo", broken=True),
    ]
    tokens = SimpleNamespace(identify=lambda token, now: Caller(token.decode()))
    keyring = Keyring((), required=True, keyless=None, tokens=tokens, grants=grants)
    callers = [
        keyring.identify({b"x-api-key": name}) for name in (b"apps/a", b"apps/b", b"apps/batch", b"x/a")
    ]
    assert [(c.name, c.account, c.priority) for c in callers] == [
        ("apps/a", "all", 1),
        ("apps/b", "all", 1),
        ("apps/batch", "own", 2),
        ("x/a", "x/a", 0),
    ]
    with pytest.raises(GatewayError, match="Secret bad"):
        keyring.identify({b"x-api-key": b"apps/typo"})


def test_no_false_bound_shrinks_a_reservation_and_both_keys_share_a_quota(fake, serve):
    names = ["plain", "fraction", "routed", "rival"]
    pool = serve(
        endpoint("a", fake(loaded=["m:latest"])),
        route("long", "m", options={"num_predict": 1024}),
        key("team", previousKey=key_of("old"), requestsPerMinute="1"),
        key("boss"),
        *(key(name, tokensPerMinute="10000") for name in names),
    )
    replies = [
        pool.chat(headers=bearer("plain"), options={"num_predict": 1024}),
        pool.chat(headers=bearer("fraction"), options={"num_predict": 0.5}),
        pool.chat("long", headers=bearer("routed"), options={"num_predict": 1}),
        pool.chat("m", "/v1/chat/completions", bearer("rival"), max_tokens=1, max_completion_tokens=1024),
    ]
    assert all(8900 < int(reply.headers["x-ratelimit-remaining-tokens"]) < 8976 for reply in replies)
    # The first turn has to load the model to learn its context, which would count too.
    assert pool.http.post(
        "/v1/agent/run", json={"model": "m", "input": "Hi"}, headers=bearer("boss")
    ).is_success
    turn = pool.http.post(
        "/v1/agent/run", json={"model": "m", "input": "Hi", "stream": True}, headers=bearer("old")
    )
    assert (turn.status_code, turn.headers["x-ratelimit-remaining-requests"]) == (200, "0")
    assert pool.chat(headers=bearer("team")).status_code == 429
    assert pool.chat(headers=bearer("team"), messages=[], keep_alive=0).status_code == 429


def test_a_change_revokes_only_the_waiting_requests_that_it_concerns(fake, serve):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate))
    place = endpoint("a", server, parallel=1)
    pool = serve(place, key("gone"), key("narrowed"), key("team", previousKey=key_of("old")))
    with ThreadPoolExecutor(5) as threads:
        try:
            running = threads.submit(pool.chat, headers=bearer("gone"))
            wait_for(lambda: server.seen, "the first request")
            *revoked, kept = [
                threads.submit(pool.chat, headers=bearer(n)) for n in ("gone", "narrowed", "old", "team")
            ]
            wait_for(lambda: pool.metric("corral_queue_depth") == 4, "the others to wait")
            pool.change(place, key("narrowed", models="other"), key("team"))
            assert [reply.result(10).status_code for reply in revoked] == [401] * 3
        finally:
            gate.set()
    assert (running.result().status_code, kept.result().status_code, len(server.seen)) == (200, 200, 2)
