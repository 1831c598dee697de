"""What is recorded of chats and of callers. tests/gateway/test_endings.py has every other ending."""

import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from corral_gateway.telemetry.counters import Counters
from corral_gateway.telemetry.entry import Entry
from tests.gateway.pools import bearer, endpoint, key
from tests.lab.processes import wait_for
from tests.sessions.chats import Counting, events, said, say
from tests.telemetry.observing import collected, logged, series


def _status(pool, headers=None):
    return pool.http.get(f"{pool.admin_url}/status", headers=headers).json()


@pytest.mark.slow
def test_a_turn_that_cannot_be_stored_is_recorded_as_the_503_that_its_client_got(fake, serve, tmp_path):
    file, server = tmp_path / "chats.db", fake(loaded=["m:latest"])
    pool = serve(endpoint("a", server), args=["--database", f"sqlite:///{file}"])
    said(pool)
    with closing(sqlite3.connect(file, isolation_level=None, check_same_thread=False)) as other:

        async def lock_while_the_model_runs(request):
            if request.path == "/api/chat":
                other.execute("BEGIN IMMEDIATE")

        server.intercept = lock_while_the_model_runs
        name, error = events(say(pool, stream=True).text)[-1]
        assert name == "error" and "locked" in error["error"]["message"]
        line = logged(pool, 2)[1]
        assert (line["status"], line["completion_tokens"]) == (503, 3)
        assert pool.metric("corral_requests_total", path="/v1/chat", status="503") == 1
        assert pool.metric("corral_requests_total", path="/v1/chat", status="200") == 1
        assert pool.metric("corral_tokens_total", type="completion") == 6  # the model did its work
        status = _status(pool)
        assert status["latest"][0]["status"] == 503
        assert any("chat store" in problem for problem in status["problems"])
        assert pool.http.get("/v1/health").json()["status"] == "degraded"


def test_a_turn_of_several_jobs_is_one_record_with_all_their_tokens(fake, serve):
    model = Counting()
    pool = serve(endpoint("a", fake(loaded=["m:latest"], intercept=model), maxContext=4096), sessions=True)
    turns = [said(pool, "x" * 8000)]
    turns.append(said(pool, "y" * 8000, turns[0]))
    assert model.pieces
    lines = logged(pool, 2)
    assert [line["prompt_tokens"] + line["completion_tokens"] for line in lines] == [
        turn["usage"]["total_tokens"] for turn in turns
    ]
    assert lines[1]["attempts"] == 1 + len(model.pieces)
    assert pool.metric("corral_requests_total") == pool.metric("corral_request_duration_seconds_count") == 2
    assert pool.metric("corral_tokens_total") == sum(turn["usage"]["total_tokens"] for turn in turns)


def test_a_forwarded_turn_is_recorded_by_one_gateway_under_the_id_that_its_client_got(fake, serve):
    manifest = endpoint("a", fake(loaded=["m:latest"]))
    keeper = serve(manifest, sessions=True)
    front = serve(manifest, args=["--sessions-url", keeper.url])
    reply = say(front)
    assert logged(keeper, 1)[0]["id"] == reply.headers["x-request-id"]
    assert front.metric("corral_requests_total") == 0
    keeper.stop()
    assert say(front).status_code == 503
    assert front.metric("corral_requests_total", path="/v1/chat", status="503") == 1


def test_listings_are_counted_but_stay_off_the_status_page(fake, serve):
    pool = serve(endpoint("a", fake()))
    assert pool.chat().is_success and pool.http.get("/v1/models/m").is_success
    assert [(line["method"], line["path"]) for line in logged(pool, 2)][1] == ("GET", "/v1/models/{model}")
    assert len(_status(pool)["latest"]) == 1


def test_an_unexpected_error_is_a_500_that_is_recorded_and_logged_without_its_text(fake, serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from corral_gateway.api.sessions import turns\n"
        "from corral_gateway.inference.attempt import Attempt\n"
        "def fail(*_): raise ValueError('what the user ' + 'said')\n"
        "turns.title_of = Attempt.run = fail\n"
    )
    pool = serve(endpoint("a", fake(), parallel=1), sessions=True, env={"PYTHONPATH": str(tmp_path)})
    assert [reply.status_code for reply in (say(pool), pool.chat(), pool.chat())] == [500] * 3
    assert [line["status"] for line in logged(pool, 3)] == [500] * 3
    assert pool.log().count("ValueError. Traceback") == 3
    assert "what the user said" not in pool.log()
    pool.stop()
    pool.log_file.write_text("")  # the fixture looks for tracebacks


def test_a_removed_keys_series_go_and_a_late_request_does_not_bring_them_back(fake, serve):
    server = fake()
    manifests = endpoint("a", server), key("bob")
    pool = serve(*manifests, key("ann"))

    def keys():
        return {dict(labels).get("key") for _, labels in series(pool)} - {None}

    for who in ("ann", "bob"):
        assert pool.chat(headers=bearer(who)).is_success
    assert keys() == {"ann", "bob"}

    async def remove_meanwhile(request):
        if request.path != "/api/chat":
            return None
        pool.change(*manifests)
        return web.json_response({"done": True, "prompt_eval_count": 5, "eval_count": 2})

    server.intercept = remove_meanwhile
    assert pool.chat(headers=bearer("ann"), stream=False).is_success
    wait_for(lambda: keys() == {"bob", ""}, "the series to go")
    assert pool.metric("corral_tokens_total", key="") == 7


def test_a_service_accounts_series_go_after_a_day_without_a_request():
    counters = Counters()

    def callers(now):
        counters.drop_idle_service_accounts(now)
        return {sample.labels["key"] for sample in collected(counters) if "key" in sample.labels}

    for name, now in (("apps/old", 0), ("apps/new", 0), ("apps/new", 80_000)):
        counters.ended(Entry(0, "id", name, "/api/tags", 200), [], now, now)
    assert callers(86_000) == {"apps/old", "apps/new"}
    assert callers(87_000) == {"apps/new"}
