"""Aliases that end in `*`, and what is shown of a name that matches nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from corral_pool.names import best_wildcard
from tests.gateway.pools import bearer, endpoint, key, key_of, route
from tests.lab.corral import COMMANDS
from tests.lab.fake_ollama import Script
from tests.lab.processes import run, wait_for
from tests.telemetry.observing import logged

MODELS = ["big:latest", "small:latest", "claude-own:latest"]
ROUTES = (
    route("large", "big", aliases=["claude-*", "claude-haiku-exact"]),
    route("quick", "small", aliases=["Claude-Haiku-*", "qwen3:*"]),
)


@given(st.text("ab", min_size=1, max_size=4), st.lists(st.text("ab", max_size=4)))
def test_the_longest_prefix_wins(name, prefixes):
    starts = [name[:length] for length in range(len(name), -1, -1)]
    expected = next((f"{start}*" for start in starts if start in prefixes), None)
    assert best_wildcard(name, [f"{prefix}*" for prefix in prefixes]) == expected


def test_exact_names_win_and_then_the_longest_prefix(fake, serve):
    server = fake(models=MODELS)
    pool = serve(endpoint("a", server), *ROUTES)
    for asked, ran in {
        "claude-opus-4": "big",
        'CLAUDE-opus[1m]"': "big",
        "claude-haiku-4:x": "small",
        "claude-haiku-exact": "big",
        "claude-own": "claude-own",
        "library/Qwen3": "small",
    }.items():
        for path in ("/api/chat", "/v1/chat/completions"):
            assert pool.chat(asked, path, stream=False).json()["model"] == asked
            assert server.seen[-1].body["model"].removesuffix(":latest") == ran
    assert pool.chat("claude").status_code == 404
    assert pool.chat("claude-" + "x" * 700).status_code == 400


def test_a_wildcard_is_not_listed_but_its_names_are_shown(fake, serve):
    pool = serve(endpoint("a", fake(models=MODELS, loaded=MODELS)), *ROUTES)
    for path in ("/api/tags", "/api/ps", "/v1/models"):
        listing = pool.http.get(path).text
        assert "large:latest" in listing
        assert "*" not in listing
    assert pool.http.post("/api/show", json={"model": "claude-x"}).json()["capabilities"] == ["completion"]
    assert pool.http.get("/v1/models/claude-x").json()["id"] == "claude-x"


def test_a_key_must_allow_the_name_that_is_asked_for(fake, serve):
    keys = key("ann", models="claude-opus-*"), key("bob", models="large")
    pool = serve(endpoint("a", fake(models=MODELS)), *ROUTES, *keys)
    names = ("claude-opus-4", "claude-sonnet-4", "large")
    assert [pool.chat(name, headers=bearer("ann")).status_code for name in names] == [200, 404, 404]
    assert [pool.chat(name, headers=bearer("bob")).status_code for name in names] == [404, 404, 200]


def test_a_matched_name_is_in_no_metric_or_log(fake, serve):
    pool = serve(endpoint("a", fake(models=MODELS)), *ROUTES, route("empty", "absent", aliases=["gpt-*"]))
    assert [pool.chat(name).status_code for name in ("claude-marker", "gpt-marker")] == [200, 503]
    assert [line["model"] for line in logged(pool, 2)] == ["big:latest", "gpt-*"]
    assert "marker" not in pool.metrics() + pool.log() + pool.http.get(f"{pool.admin_url}/status").text


def test_a_waiting_request_follows_its_wildcard_through_a_change(fake, serve):
    gate = threading.Event()
    server = fake(models=MODELS, scripts={"big:latest": Script(gate=gate)})
    pool = serve(endpoint("a", server), *ROUTES)
    with ThreadPoolExecutor() as threads, pool.stream("claude-first"):
        waiting = threads.submit(pool.chat, "claude-second")
        wait_for(lambda: pool.http.get(f"{pool.admin_url}/status").json()["queues"], "the request to wait")
        pool.change(endpoint("a", server), route("other", "small", aliases=["claude-s*"]))
        gate.set()
        assert waiting.result().status_code == 200
    assert server.seen[-1].body["model"] == "small:latest"


def test_a_404_shows_the_name_in_the_log_and_the_status_but_in_no_metric(fake, serve):
    pool = serve(endpoint("a", fake()), key("boss", admin="true"))
    long, hostile = f"{'n' * 80}/{'m' * 80}", "\x1b[2J<b>://h/n/marker"
    for name in ("marker", long, hostile, key_of("boss")):
        assert pool.chat(name, headers=bearer("boss")).status_code == 404
    expected = ["marker", "n" * 80 + "...", ascii(hostile), ""]
    assert [line["unknown_model"] for line in logged(pool, 4)] == expected
    status = pool.http.get(f"{pool.admin_url}/status", headers=bearer("boss")).json()
    assert [row["unknown_model"] for row in reversed(status["latest"])] == expected
    command = [COMMANDS / "corral", "status", "--admin-url", pool.admin_url, "--admin-key", key_of("boss")]
    assert "marker" in run(command)
    assert "marker" not in pool.metrics()
