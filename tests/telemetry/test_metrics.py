import asyncio
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from corral_gateway.wire.operations import OPERATIONS
from tests.gateway.pools import HELLO, PushedPool, bearer, endpoint, key, key_of, route
from tests.gateway.snapshots import scaling
from tests.lab.fake_ollama import PROMPT_TOKENS, Runners, Script
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT
from tests.lab.valkey import Valkey
from tests.operator.workloads import rights, scaling_endpoint, workload
from tests.pool.builders import service
from tests.telemetry.observing import refuse_probes, series

MANUAL = (ROOT / "docs/metrics.md").read_text()


def documented(text):
    rows = re.findall(r"(?m)^\| `(corral_\w+)` \|(?:([^|\n]*)\|(?=.*\|))?", text)
    return {name: set(re.findall(r"`(\w+)`", labels)) for name, labels in rows}


def exported(process):
    """A metric with no sample has None, as its labels cannot be seen."""
    found = {}
    for family in text_string_to_metric_families(process.metrics()):
        # prometheus-client adds a `_created` to each of the operator's counters.
        if not (family.name.startswith("process_") or family.name.endswith("_created")):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            found[family.name + "_total" * (family.type == "counter")] = labels if family.samples else None
    return found


def test_the_manual_lists_exactly_the_gateways_metrics(fake, serve, tmp_path):
    server = fake(loaded=["m:latest"], script=Script(tokens=40, pause=0.002))
    with Valkey(tmp_path) as valkey, PushedPool(tmp_path / "pushed") as at_zero:
        manifests = endpoint("a", server), key("ann", tokensPerDay="1000")
        pool = serve(*manifests, usage=True, args=["--valkey", valkey.url])
        assert pool.chat(headers=bearer("ann")).is_success
        wait_for(lambda: exported(pool)["corral_budget_used_ratio"], "the ledger's totals")
        at_zero.push(scaling())  # files cannot hold `scale`
        found = exported(pool) | {name: labels for name, labels in exported(at_zero).items() if labels}
        assert found == documented(MANUAL.partition("## Operator")[0])


def test_the_manual_lists_exactly_the_operators_metrics(pool):
    pool.apply(scaling_endpoint(), service(), workload(), *rights())
    operator = pool.operator().start()
    pool.synced(operator)
    wait_for(lambda: operator.metric("corral_operator_desired_servers"), "the first decision")
    assert exported(operator) == documented(MANUAL.partition("## Operator")[2])


def test_token_series_start_at_zero_for_those_who_may_use_the_model(fake, serve):
    pool = serve(endpoint("a", fake(models=["m:latest", "n:latest"])), key("ann"), key("bob", models="n"))

    def tokens():
        found = (
            (dict(labels), n) for (name, labels), n in series(pool).items() if name == "corral_tokens_total"
        )
        return {(labels["key"], labels["model"], labels["type"]): n for labels, n in found}

    uses = [("ann", "m:latest"), ("ann", "n:latest"), ("bob", "n:latest")]
    zeros = {(*use, kind): 0 for use in uses for kind in ("prompt", "completion")}
    assert tokens() == zeros
    assert pool.chat("n", headers=bearer("bob")).is_success
    assert tokens() == zeros | {(*uses[2], "prompt"): PROMPT_TOKENS, (*uses[2], "completion"): 3}


def test_a_load_that_several_requests_share_is_counted_once(fake, serve):
    server = fake(script=Script(delay=0.3))

    async def load(request):
        if request.path == "/api/chat":
            asyncio.get_running_loop().call_later(0.25, setattr, server, "loaded", ["m:latest"])

    server.intercept = load
    pool = serve(endpoint("a", server, parallel=4))
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: pool.chat().is_success, range(8)))
    wait_for(lambda: pool.metric("corral_model_loaded", model="m:latest"), "the model to show as loaded")
    assert pool.chat().is_success
    assert pool.metric("corral_model_loads_total", model="m:latest", ollama_endpoint="a") == 1


def test_each_refusal_is_counted_under_its_cause(fake, serve):
    busy = fake(script=Script(gate=threading.Event()))
    crash = Script(status=500, error="model runner has unexpectedly stopped")

    def crashes_on_hello(body):
        return crash if "Hello" in str(body) else None

    pool = serve(
        endpoint("busy", busy),
        *(
            endpoint(f"frail-{n}", fake(models=["frail:latest"], script_for=crashes_on_hello))
            for n in range(3)
        ),
        endpoint("small", fake(models=["big:latest"], script=Script(status=500, error="out of memory"))),
        endpoint("short", fake(models=["short:latest"], runners=Runners(trained=512))),
        route("full", "m", queue={"maxLength": 0}),
        route("hasty", "m", timeouts={"queue": "100ms"}),
        route("orphan", "absent"),
        key("ann"),
        key("slow", requestsPerMinute="1"),
        args=["--max-body-mib", "1"],
    )
    pool.http.headers.update(bearer("ann"))

    def counts():
        found = series(pool).items()
        return Counter({dict(of)["cause"]: n for (name, of), n in found if name == "corral_refusals_total"})

    assert pool.chat("frail", headers=bearer("slow")).status_code == 500
    assert not counts().total()
    requests = {
        "bad_key": lambda: pool.chat(headers=bearer("nobody")),
        "bad_request": lambda: pool.http.post("/api/chat", content="{"),
        "forbidden": lambda: pool.chat(headers={"Authorization": "", "Origin": "https://example.com"}),
        "does_not_fit": lambda: pool.chat("big", options={"num_ctx": 8192}),
        "not_found": lambda: pool.http.get("/nowhere"),
        "over_limit": lambda: pool.chat(headers=bearer("slow")),
        "prompt_too_long": lambda: pool.chat("short", messages=[{"role": "user", "content": "7" * 700}]),
        "quarantined": lambda: pool.chat("frail"),
        "queue_full": lambda: pool.chat("full"),
        "queue_timeout": lambda: pool.chat("hasty"),
        "too_large": lambda: pool.chat(padding="x" * 2**20),
        "unavailable": lambda: pool.chat("orphan"),
        "unknown_model": lambda: pool.chat("absent"),
    }
    listed = re.findall(r"`(\w+)`", MANUAL.partition("- `cause` is")[2].partition(".")[0])
    elsewhere = {"over_budget", "too_many_connections"}  # see test_budgets.py and test_open_files.py
    assert set(counts()) == {*requests, *elsewhere} == set(listed)
    with pool.stream():
        for cause, send in requests.items():
            before = counts()
            assert send().is_error
            assert counts() - before == {cause: 1}


async def flood(url, numbers):
    """Returns how often each status came. What a request is like depends only on its number."""
    paths, statuses, left = sorted(OPERATIONS), Counter(), iter(numbers)

    async def send(session):
        for number in left:
            word = random.Random(number).randbytes(8).hex()
            kind, path = number % 5, paths[number // 5 % len(paths)]
            headers = {"x-api-key": word if kind == 0 else key_of("ann"), "Authorization": f"Bearer {word}"}
            path = {1: f"/{word}", 2: f"/v1/sessions/{word}/compact"}.get(kind, path)
            body = {"model": word, "messages": HELLO, "prompt": "x", "input": "x", "max_tokens": 1}
            async with session.post(url + path, json=body, headers=headers) as reply:
                await reply.read()
                statuses[reply.status] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(send(session) for _ in range(8)))
    return statuses


@pytest.mark.parametrize("hidden_list", [False, True])
@pytest.mark.slow
async def test_ten_thousand_random_names_and_paths_add_no_series(fake, serve, hidden_list):
    remote = fake(intercept=refuse_probes)
    more = [endpoint("remote", remote, auth={"forwardClient": True}, parallel=8)] if hidden_list else []
    pool = serve(endpoint("a", fake()), key("ann"), *more, sessions=True)
    # Each route's first 401 or 404 begins a series.
    await flood(pool.url, range(200))
    before = series(pool)
    statuses = await flood(pool.url, range(200, 10_200))
    assert statuses.total() == 10_000
    assert statuses[401] == 2000
    assert set(series(pool)) - set(before) == set()
    assert pool.metric("corral_requests_total") > 6000
    assert (len(remote.seen) > 2000) is hidden_list
