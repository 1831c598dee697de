"""What is kept of requests, and finding them."""

import asyncio

import pytest

from corral_gateway.telemetry.entry import Entry, ResumeEntry
from corral_gateway.telemetry.requests import KEPT, RequestFilter, Requests
from tests.gateway.pools import bearer, endpoint, key, key_of
from tests.lab.fake_ollama import Script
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


def test_the_last_ten_thousand_are_searched_while_others_go_on_ending():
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
