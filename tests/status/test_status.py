import re
import threading
from concurrent.futures import ThreadPoolExecutor

from corral_pool.report import Report
from tests.gateway.pools import bearer, endpoint, key, key_of, route
from tests.lab.fake_ollama import PROMPT_TOKENS, Script
from tests.lab.processes import wait_for

M = ["m:latest"]
BOSS = key("boss", admin="true")


def read(pool):
    return pool.http.get(f"{pool.admin_url}/status", headers=bearer("boss")).raise_for_status().json()


def test_it_shows_slots_queues_callers_and_why_a_request_was_slow(fake, serve):
    gate = threading.Event()
    server = fake(loaded=M, script=Script(gate=gate))
    pool = serve(endpoint("a", server), route("chat", "m", queue={"maxLength": 2}), BOSS, key("ann"))
    with ThreadPoolExecutor() as threads:
        try:
            for _ in range(3):
                threads.submit(pool.chat, "chat", headers=bearer("ann"), stream=True)
            wait_for(lambda: [q for q in read(pool)["queues"] if q["waiting"] == 2], "two to wait")
            wait_for(lambda: read(pool)["queues"][0]["longest_wait_ms"] > 300, "a wait worth showing")
            busy = read(pool)
        finally:
            gate.set()
    [slots] = busy["servers"][0]["slots"]
    assert slots.items() >= {"model": "m:latest", "busy": 1, "total": 1, "loading": False}.items()
    assert busy["callers"] == [{"name": "ann", "requests": 0, "tokens": 0, "waiting": 2}]
    assert "2 of 2 waiting" in busy["problems"][0]

    pool.chat(headers=bearer("boss"))
    wait_for(lambda: len(read(pool)["latest"]) == 4, "all four to be listed")
    after, each = read(pool), PROMPT_TOKENS + 3
    assert [(c["name"], c["tokens"]) for c in after["callers"]] == [("ann", 3 * each), ("boss", each)]
    assert (after["problems"], after["queues"], after["latest"][0]["caller"]) == ([], [], "boss")
    assert max(request["wait_ms"] for request in after["latest"]) >= 300
    assert after["slowest"][0]["total_ms"] == max(request["total_ms"] for request in after["latest"])
    assert Report.model_validate(after).routes[0].servers == 1
    wait_for(lambda: sum(read(pool)["plots"]["tokens_per_second"]), "the plot of tokens")
    wait_for(lambda: any(read(pool)["plots"]["worst_first_token_ms"]), "the plot of first tokens")


def test_it_says_where_each_number_comes_from(fake, serve, status):
    models = ["m:latest", "embed:latest"]
    pool = serve(
        endpoint("given", fake(models=models, loaded=models), parallel=3, maxLoadedModels=2),
        endpoint("remote", fake(), protocol="OpenAI"),
        endpoint("told-nothing", fake(loaded=M), parallel=None),
    )
    assert pool.chat().is_success
    servers = read(pool)["servers"]
    assert [(s["models_fit"], s["models_fit_source"]) for s in servers] == [
        (2, "declared"),
        *[(None, None)] * 2,
    ]
    assert [[(m["total"], m["total_source"]) for m in s["slots"]] for s in servers] == [
        [(1, "assumed"), (3, "declared")],
        [(32, "assumed")],
        [(1, "learned")],
    ]
    shown = status("--admin-url", pool.admin_url).stdout
    assert "2 declared" in shown
    assert re.search(r"m:latest 0/3 declared; learned: slowdown \d+%, prompts kept 3", shown)


def test_sick_servers_come_first_and_a_sleeping_one_is_no_problem(fake, serve):
    gone, laptop = fake(models=["big:latest"]), fake(models=["small:latest"])
    pool = serve(endpoint("a", fake()), endpoint("laptop", laptop, optional=True), endpoint("z", gone))
    assert read(pool)["problems"] == []
    gone.stop()
    laptop.stop()
    wait_for(lambda: [s["state"] for s in read(pool)["servers"]] == ["down", "asleep", "up"], "both to go")
    down, unserved = read(pool)["problems"]
    assert down.startswith(f"z/127.0.0.1:{gone.port} is down: ")
    assert unserved == "No server can run: big:latest"


def test_a_server_whose_requests_fail_is_named(fake, serve):
    pool = serve(endpoint("a", fake(loaded=M, script=Script(status=500))))
    wait_for(lambda: pool.chat().is_error and read(pool)["servers"][0]["state"] == "degraded", "the breaker")
    degraded, failures = read(pool)["problems"]
    assert "is degraded: its requests" in degraded
    assert "requests failed in the last 5 minutes" in failures


def test_it_holds_no_prompt_key_or_part_of_a_url_that_could_be_a_secret(fake, serve):
    server = fake()
    pool = serve(endpoint("a", f"{server.url}/MARKER"), BOSS)
    messages = [{"role": "user", "content": "MARKER"}]
    assert pool.chat(messages=messages, headers=bearer("boss")).status_code == 200
    assert pool.chat("absent", messages=messages, headers=bearer("boss")).status_code == 404
    assert pool.chat(headers=bearer("MARKER")).status_code == 401
    server.stop()
    pool.wait_until_up("a", up=False)
    said = read(pool)
    assert {200, 404} <= {request["status"] for request in said["latest"]}
    assert "marker" not in str(said).lower()
    assert key_of("boss") not in str(said)


def test_the_status_needs_an_admin_key_in_a_header_and_the_page_needs_none(fake, serve):
    pool = serve(endpoint("a", fake()), BOSS, key("ann"))
    url = f"{pool.admin_url}/status"
    for auth in (None, ("x", "wrong")):
        reply = pool.http.get(url, auth=auth, params={"key": key_of("boss")})
        assert (reply.status_code, reply.headers["www-authenticate"][:6]) == (401, "Basic ")
    assert pool.http.get(url, headers={"X-Requested-With": "fetch"}).headers["www-authenticate"] == "Bearer"
    assert [pool.http.get(url, auth=("x", key_of(name))).status_code for name in ("ann", "boss")] == [
        403,
        200,
    ]
    assert pool.http.get(f"{pool.admin_url}/k/{key_of('boss')}/status").status_code == 404
    reply = pool.http.get(pool.admin_url).raise_for_status()
    policy = reply.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
