"""What is kept of requests, and finding them."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral_gateway import slices
from corral_gateway.telemetry.entry import Entry, ResumeEntry
from corral_gateway.telemetry.requests import KEPT, RequestFilter, Requests
from corral_pool.snapshot import Key, hash_key
from tests.gateway.pools import PushedPool, bearer, endpoint, key, key_of, route
from tests.gateway.test_batches import MODEL, TEXTS, embed
from tests.lab.embedder import Embedder
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.telemetry.observing import logged

ENTRY = Entry(
    0.5, "ab-1f", "webui", "/api/chat", 502, client_id="Job-7", team="lab", user="Zoë Lee", model="qwen3:8b"
)


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        *((text, True) for text in ("", "AB-1F", "job-7", "web", "lab", "ZOË lee", "qwen3 502", "5xx")),
        *((text, False) for text in ("ab-1", "job", "50", "4xx", "webui 200", ".*")),
    ],
)
def test_each_word_must_be_a_whole_id_or_status_or_part_of_a_name(text, matches):
    assert RequestFilter(text).matches(ENTRY) == matches


def test_the_last_ten_thousand_are_searched_while_others_go_on_ending(monkeypatch):
    # Each entry takes 4 µs on this clock, so the number of pauses does not follow the machine's speed.
    monkeypatch.setattr(slices, "monotonic", itertools.count(step=4e-6).__next__)
    requests, resumes = Requests(), (ResumeEntry("resumed", "a/1", "b/1", 5, ""),)
    for number in range(KEPT + 1):
        requests.add(Entry(0.5, str(number), "ann", "/api/chat", 200, resumes=resumes))

    async def search(text):
        task, turns = asyncio.create_task(requests.latest(RequestFilter(text), 3)), 0
        while not task.done():
            await asyncio.sleep(0)
            requests.add(ENTRY)
            turns += 1
        return task.result(), turns

    assert asyncio.run(requests.latest(RequestFilter("0"), 3)) == []
    [oldest], turns = asyncio.run(search("1"))
    assert (oldest.id, oldest.resumes) == ("1", resumes)
    assert turns > 10
    assert [entry.id for entry in asyncio.run(search("ann"))[0]] == ["10000", "9999", "9998"]


def test_the_log_has_the_person_the_clients_id_and_the_kind_of_error_and_never_a_key(fake, serve):
    server = fake(loaded=["m:latest"])
    manifests = endpoint("a", server), key("ui", team="lab", userHeader="X-User"), key("boss", admin="true")
    pool = serve(*manifests)
    ids = {
        "job-7": "job-7",
        "1": "1",
        "x" * 128: "x" * 128,
        "x" * 129: "",
        "two words": "",
        key_of("boss"): "",
        f"job-{key_of('ui')}": "",
        key_of("ui")[:-1]: "",
    }
    for sent in ids:
        pool.chat(headers=bearer("ui") | {"X-Request-Id": sent, "X-User": "ann"})
    pool.chat(headers=bearer("mistyped") | {"X-Request-Id": key_of("mistyped")})
    server.script = Script(status=500, error="CUDA error: out of memory SECRET")
    pool.chat(headers=bearer("boss"))
    *served, refused, failed = logged(pool, len(ids) + 2)

    assert [line["client_id"] for line in served] == [*ids.values()]
    assert {(line["team"], line["user"], line["error"]) for line in served} == {("lab", "ann", "")}
    assert (refused["client_id"], refused["error"], refused["refusal"]) == ("", "refused", "bad_key")
    assert (failed["user"], failed["error"]) == (None, "server_out_of_memory")
    assert "SECRET" not in pool.log()
    assert '"ann"' not in pool.metrics()
    too_long = pool.http.get(f"{pool.admin_url}/status", params={"find": "x" * 301}, headers=bearer("boss"))
    assert (too_long.status_code, "at most 300" in too_long.text) == (400, True)


def test_a_stream_that_ends_badly_says_how(fake, serve):
    scripts = {f"{ending}:latest": Script(ending=ending) for ending in ("cut", "error", "hang")}
    servers = [fake(models=[name], loaded=[name], script=script) for name, script in scripts.items()]
    impatient = route("impatient", "hang", timeouts={"idle": "1s"})
    pool = serve(*(endpoint(f"s{n}", server) for n, server in enumerate(servers)), impatient)
    with pool.stream("hang") as reply:
        next(reply.iter_lines())
    logged(pool, 1)
    for model in ("cut", "error", "impatient"):
        pool.chat(model, format="json")  # which cannot be resumed
    kinds = [line["error"] for line in logged(pool, 4)]
    assert kinds == ["client_left", "connection_lost", "server_error", "server_timeout"]


def test_a_split_batch_is_one_running_request_and_shows_its_time_on_the_servers(fake, serve):
    gate = threading.Event()
    works = [Embedder(gate=gate, seconds_per_call=0.1) for _ in "ab"]
    servers = [fake(models=[MODEL], loaded=[MODEL], intercept=work) for work in works]
    pool = serve(*map(endpoint, "ab", servers))

    def running():
        return pool.http.get(f"{pool.admin_url}/status").json()["running"]

    with ThreadPoolExecutor() as threads:
        try:
            call = threads.submit(embed, pool, TEXTS)
            wait_for(lambda: all(work.open for work in works), "a part on each server")
            [batch] = running()
        finally:
            gate.set()
    assert (batch["id"], batch["phase"]) == (call.result().headers["x-request-id"], "running")
    [line] = logged(pool, 1)
    assert 90 <= line["prompt_ms"] == line["server_ms"] <= line["total_ms"]
    assert running() == []


def test_under_an_operator_and_without_valkey_it_does_not_claim_the_whole_pool(tmp_path):
    with PushedPool(tmp_path) as pool:
        pool.push(keys=[Key(name="boss", sha256=hash_key(key_of("boss").encode()), admin=True)])
        status = pool.http.get(f"{pool.admin_url}/status", headers=bearer("boss")).json()
    assert (status["whole_pool"], "without --valkey" in status["coverage"]) == (False, True)
