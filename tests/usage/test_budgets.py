"""Budgets, expiry and people at a real gateway."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from corral_gateway.access.keys import Keyring
from corral_gateway.errors import GatewayError
from corral_pool.snapshot import Key, Team, hash_key
from tests.gateway import raw
from tests.gateway.pools import HELLO, bearer, endpoint, key, key_of, secret
from tests.lab.corral import Sidecar
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.usage.seeded import AT_NOON

TOKENS = 14  # of each of the fake's answers
BOSS = key("boss", admin="true")


def person(name, of="ui"):
    return bearer(of) | {"x-user": name}


def usage(pool, by, requests):
    """The rows, once they hold this many requests. A slow ledger answers before it has the latest."""

    def rows():
        query = {"by": by, "from": "2d"}
        found = pool.http.get(f"{pool.admin_url}/usage", params=query, headers=bearer("boss")).json()["rows"]
        return sum(row["requests"] for row in found) >= requests and found

    return [tuple(row.values()) for row in wait_for(rows, "the usage")]


def statuses(pool, *headers):
    return [pool.chat(headers=each).status_code for each in headers]


def test_each_kind_of_budget_refuses_only_its_own_also_after_a_restart(fake, serve):
    server = fake(loaded=["m:latest"])
    pool = serve(
        endpoint("a", server),
        BOSS,
        key("solo", tokensPerMonth=str(2 * TOKENS)),
        key("one", team="ml"),
        key("two", team="ml"),
        secret("ml-limits", "api-key", team="ml", tokensPerMonth=str(2 * TOKENS)),
        key("ui", userHeader="X-User", userTokensPerMonth=str(TOKENS)),
        usage=True,
        args=AT_NOON,
    )
    # A key with no `userHeader` names nobody.
    first = [person("ann", "solo"), person("bob", "solo"), bearer("one"), bearer("two")]
    first += [person("ann"), person("Zoë 名".encode()), bearer("ui")]
    assert statuses(pool, *first) == [200] * 7
    pool.stop(timeout=120)
    pool.start()
    with ThreadPoolExecutor(8) as threads:
        refusals = list(threads.map(lambda each: pool.chat(headers=each), [*first, person("n" * 257)]))
    assert [reply.status_code for reply in refusals] == [429] * 8
    assert statuses(pool, person("bob"), bearer("boss")) == [200, 200]
    errors = [reply.json()["error"] for reply in refusals]
    assert ["this key" in errors[0], "team ml" in errors[2], "userTokensPerMonth" in errors[4]] == [True] * 3
    resets = datetime.fromisoformat(errors[0].rpartition(" ")[2])
    retry_at = datetime.now(UTC) + timedelta(seconds=int(refusals[0].headers["retry-after"]))
    assert (resets.day, resets.hour) == (1, 0) and resets <= retry_at < resets + timedelta(minutes=5)
    assert pool.metric("corral_refusals_total", cause="over_budget") == 8
    assert pool.metric("corral_budget_used_ratio", key="solo", period="month") == 1
    assert pool.metric("corral_budget_used_ratio", team="ml", period="month") == 1
    assert [row[:4] for row in usage(pool, "key,team,user", 9)] == [
        ("boss", "", "", 1),
        ("one", "ml", "", 1),
        ("solo", "", "", 2),
        ("two", "ml", "", 1),
        *(("ui", "", name, 1) for name in ("", "Zoë 名", "ann", "bob")),
    ]
    assert "Zoë" not in pool.metrics()
    assert not any("x-user" in map(str.lower, seen.headers) for seen in server.seen)


@pytest.mark.parametrize("parallel, budget, served", [(32, 3 * TOKENS, 3), (1, 2000, 2)])
def test_many_first_requests_at_once_stop_at_the_budget(fake, serve, parallel, budget, served):
    """With one slot, the answers are longer than was reserved, so requests are refused from the queue."""
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(tokens=3 if parallel > 1 else 1000, gate=gate))
    manifests = endpoint("a", server, parallel=parallel), key("ann", tokensPerMonth=str(budget))
    pool = serve(*manifests, usage=True, args=AT_NOON)
    options = {"num_predict": -1 if parallel > 1 else 5}
    with ThreadPoolExecutor(20) as threads:
        try:
            calls = [threads.submit(pool.chat, headers=bearer("ann"), options=options) for _ in range(20)]
            wait_for(lambda: server.seen and pool.metric("corral_queue_depth") == 19, "the others to wait")
        finally:
            gate.set()
    assert Counter(call.result().status_code for call in calls) == {200: served, 429: 20 - served}
    assert pool.metric("corral_inflight_requests") == pool.metric("corral_queue_depth") == 0


@pytest.mark.parametrize("limits", [{}, {"maxConcurrent": "4"}], ids=str)
def test_a_person_goes_next_beside_anothers_flood_also_through_a_sidecar(fake, serve, tmp_path, limits):
    gate = threading.Event()
    server = fake(loaded=["m:latest"], script=Script(gate=gate))
    pool = serve(endpoint("a", server), key("ui", userHeader="x-user", **limits))

    def send(port, name):
        body = {"model": "m", "messages": [{"role": "user", "content": name}], "stream": False}
        return stack.enter_context(raw.send(port, "/api/chat", body, person(name)))

    with ExitStack() as stack:
        stack.callback(gate.set)
        sidecar = stack.enter_context(Sidecar(tmp_path, pool.url))
        for _ in range(30):
            send(pool.port, "up")
        wait_for(lambda: server.seen and pool.metric("corral_queue_depth") == 29, "the flood to wait")
        send(sidecar.port, "ann")
        wait_for(lambda: pool.metric("corral_queue_depth") == 30, "the other to wait")
        gate.set()
        wait_for(lambda: len(server.seen) == 31, "all to run")
    assert [seen.body["messages"][0]["content"] for seen in server.seen].index("ann") <= 2


def test_a_person_near_the_end_of_their_budget_holds_up_nobody_and_a_hang_up_frees_it(fake, serve):
    gate = threading.Event()
    server = fake(models=["m:latest", "slow:latest"], scripts={"slow:latest": Script(gate=gate)})
    place = endpoint("a", server, parallel=4, maxLoadedModels=2)
    pool = serve(
        place, BOSS, key("ui", userHeader="x-user", userTokensPerMonth="100"), usage=True, args=AT_NOON
    )
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:
        stack.callback(gate.set)
        with pool.stream("slow", headers=person("ann")):
            second = threads.submit(pool.chat, headers=person("ann"))
            wait_for(lambda: pool.metric("corral_queue_depth") == 1, "her second request to wait")
            assert statuses(pool, person("bob")) == [200]
        assert second.result().status_code == 200
    assert [row[:2] for row in usage(pool, "user", 3)] == [("ann", 2), ("bob", 1)]


def test_no_sdk_sleeps_until_a_budget_resets_and_chats_are_refused_too(fake, serve, monkeypatch):
    import anthropic
    import openai

    manifests = endpoint("a", fake(loaded=["m:latest"])), key("ann", tokensPerDay="1")
    pool = serve(*manifests, sessions=True, args=AT_NOON)
    assert statuses(pool, bearer("ann")) == [200]
    for path in ("/v1/chat", "/v1/agent/run"):
        reply = pool.http.post(path, json={"model": "m", "input": "Hello"}, headers=bearer("ann"))
        assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")
    with (
        anthropic.Anthropic(base_url=pool.url, api_key=key_of("ann")) as claude,
        openai.OpenAI(base_url=f"{pool.url}/v1", api_key=key_of("ann")) as gpt,
        monkeypatch.context() as patch,
    ):
        patch.setattr("time.sleep", lambda seconds: pytest.fail(f"it waits {seconds} s"))
        for create in (claude.messages.create, gpt.chat.completions.create):
            with pytest.raises((anthropic.RateLimitError, openai.RateLimitError), match="tokensPerDay"):
                create(model="m", messages=HELLO, max_tokens=5)


def test_a_batch_that_is_split_counts_once_with_all_its_tokens(fake, serve):
    servers = [fake(loaded=["m:latest"]) for _ in "ab"]
    pool = serve(*map(endpoint, "ab", servers), BOSS, usage=True)
    body = {"model": "m", "input": [f"text {number} " * 100 for number in range(400)]}
    reply = pool.http.post("/api/embed", json=body, headers=bearer("boss")).raise_for_status().json()
    assert sum(len(server.seen) for server in servers) > 1
    assert usage(pool, "model", 1) == [("m:latest", 1, reply["prompt_eval_count"], 0)]


def test_a_budget_with_no_ledger_is_refused_and_named_in_the_status(fake, serve):
    pool = serve(endpoint("a", fake(loaded=["m:latest"])), BOSS, key("ann", tokensPerDay="1000"))
    refusal = pool.chat(headers=bearer("ann"))
    assert refusal.status_code == 503 and "usage.enabled" in refusal.text
    assert statuses(pool, bearer("boss")) == [200]
    problems = pool.http.get(f"{pool.admin_url}/status", headers=bearer("boss")).json()["problems"]
    assert any("budget" in problem for problem in problems)


def test_a_key_ends_at_its_expiry_also_for_requests_that_wait(monkeypatch):
    keyring = Keyring(
        [Key(name="ann", sha256=hash_key(b"k"), expires=2 * 10**9)], required=True, keyless=None
    )
    monkeypatch.setattr("time.time", lambda: 2 * 10**9 - 0.5)
    caller = keyring.identify({b"x-api-key": b"k"})
    assert keyring.still_allows(caller, "m")
    monkeypatch.setattr("time.time", lambda: 2 * 10**9)
    assert not keyring.still_allows(caller, "m")
    with pytest.raises(GatewayError, match="expired at 2033-05-18T03:33:20"):
        keyring.identify({b"x-api-key": b"k"})


def test_a_broken_team_admits_none_of_its_keys():
    keys, teams = (
        [Key(name="ann", sha256=hash_key(b"k"), team="ml")],
        [Team(name="ml", secret="s", broken=True)],
    )
    with pytest.raises(GatewayError, match="Secret s of this key's team"):
        Keyring(keys, required=True, keyless=None, teams=teams).identify({b"x-api-key": b"k"})
