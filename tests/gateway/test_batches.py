"""Large embedding batches, split over servers."""

import base64
import json
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from tests.gateway import raw
from tests.gateway.pools import bearer, endpoint, key, pods, route
from tests.gateway.snapshots import declaring, pod, routed
from tests.lab.embedder import Embedder, tokens_in, vector_of
from tests.lab.fake_ollama import Runners
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey
from tests.telemetry.observing import Collector, logged

MODEL = "embed:latest"
TEXTS = [f"text {number} " + "and more " * (20 + number % 30) for number in range(120)]
VECTORS = [vector_of(text) for text in TEXTS]


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def background():
    executor = ThreadPoolExecutor()
    yield executor.submit
    executor.shutdown(wait=False)


@pytest.fixture
def embedder(fake):
    """Starts a fake that has the model loaded. Its `work` is the Embedder."""

    def start(gate=None, fault=lambda texts: None, **fields):
        work = Embedder(gate=gate, fault=fault)
        server = fake(**{"models": [MODEL], "loaded": [MODEL]} | fields, intercept=work)
        server.work = work
        return server

    return start


def endpoints(*servers, **spec):
    return [endpoint(name, server, **spec) for name, server in zip("abcd", servers, strict=False)]


def embed(pool, texts=TEXTS, path="/api/embed", headers=None, **fields):
    return pool.http.post(path, json={"model": "embed", "input": texts, **fields}, headers=headers)


def calls(*servers):
    return [call for server in servers for call in server.work.calls]


def all_busy(*servers):
    wait_for(lambda: all(server.work.open for server in servers), "a part on each server")


def error(status):
    return web.json_response({"error": "scripted failure"}, status=status)


def test_the_vectors_equal_those_of_a_direct_call(ollama, second_ollama, serve):
    for server in (ollama, second_ollama):
        httpx.post(f"{server.url}/api/embed", json={"model": "minilm"}, timeout=60, trust_env=False)
    pool = serve(*endpoints(ollama, second_ollama))
    for path, fields in [
        ("/api/embed", {"input": [*TEXTS[:40], "too long " * 600]}),
        ("/v1/embeddings", {"input": TEXTS[:40], "dimensions": 32}),
        ("/v1/embeddings", {"input": TEXTS[:40], "encoding_format": "base64"}),
    ]:
        body = {"model": "minilm", **fields}
        direct = httpx.post(ollama.url + path, json=body, timeout=300, trust_env=False).json()
        response = pool.http.post(path, json=body, timeout=300)
        split = response.json()
        assert split.keys() == direct.keys()
        assert ("x-corral-truncated" in response.headers) == (path == "/api/embed")
        if path == "/api/embed":
            assert (
                0 < split["load_duration"] < split["total_duration"] < response.elapsed.total_seconds() * 1e9
            )
            times = {"total_duration": 0, "load_duration": 0}
            split, direct = split | times, direct | times
        assert split == direct
    assert all(pool.metric("corral_tokens_total", ollama_endpoint=name) for name in "ab")
    assert pool.metric("corral_placements_total") > pool.metric("corral_requests_total") == 3


@pytest.mark.parametrize("path", ["/api/embed", "/v1/embeddings"])
def test_a_batch_keeps_its_order_and_counts_as_one_request(embedder, serve, gate, background, path):
    servers = [embedder(gate), embedder(gate), embedder(gate)]
    limits = {"maxConcurrent": "1", "requestsPerMinute": "1", "tokensPerMinute": "100000"}
    pool = serve(*endpoints(*servers), key("ann", **limits))
    pending = background(embed, pool, TEXTS, path, bearer("ann"), encoding_format="base64", dimensions=2)
    all_busy(*servers)
    assert (len(calls(*servers)), pool.metric("corral_queue_depth")) == (3, 0)
    gate.set()
    reply, tokens = pending.result().json(), tokens_in(TEXTS)
    if path == "/api/embed":
        assert reply == {
            "model": "embed",
            "embeddings": [v[:2] for v in VECTORS],
            "prompt_eval_count": tokens,
        }
    else:
        vectors = [[*struct.unpack("<2f", base64.b64decode(entry["embedding"]))] for entry in reply["data"]]
        assert vectors == [vector[:2] for vector in VECTORS]
        assert [entry["index"] for entry in reply["data"]] == [*range(len(TEXTS))]
        assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    (line,) = logged(pool, 1)
    assert (line["prompt_tokens"], line["attempts"], line["estimated"]) == (tokens, 1, False)
    assert pool.metric("corral_requests_total") == 1
    for name, server in zip("abc", servers, strict=True):
        assert pool.metric("corral_tokens_total", ollama_endpoint=name) == sum(map(tokens_in, calls(server)))


def test_the_caller_is_charged_what_the_parts_used(embedder, serve):
    pool = serve(*endpoints(embedder(), embedder()), key("ann", tokensPerMinute="60"))
    assert embed(pool, headers=bearer("ann")).status_code == 200
    # The bucket refills by one token a second.
    wait = int(embed(pool, "hello", headers=bearer("ann")).headers["retry-after"])
    assert tokens_in(TEXTS) - 120 < wait < tokens_in(TEXTS)


@pytest.mark.parametrize(
    "fields",
    [
        {"texts": TEXTS[:3]},
        {"texts": " ".join(TEXTS[:30])},
        {"texts": [" ".join(TEXTS[:30])]},
        {"keep_alive": 0},
    ],
    ids=["small", "a string", "one text", "unloads"],
)
def test_some_requests_go_whole(embedder, serve, fields):
    servers = embedder(), embedder()
    assert embed(serve(*endpoints(*servers)), **fields).status_code == 200
    assert len(calls(*servers)) == 1


def test_only_servers_with_the_same_digest_share_a_batch(embedder, serve, gate, background):
    same, other = [embedder(gate), embedder(gate)], embedder(digests={MODEL: "f" * 64})
    pending = background(embed, serve(*endpoints(*same, other)))
    all_busy(*same)
    gate.set()
    assert pending.result().json()["embeddings"] == VECTORS
    assert not calls(other)


@pytest.mark.parametrize(
    ("fields", "spec"), [({}, {"protocol": "OpenAI"}), ({"more_digests": {MODEL: ["f" * 64]}}, {})]
)
def test_endpoints_whose_digests_do_not_tell_get_a_batch_whole(embedder, serve, fields, spec):
    servers = embedder(**fields), embedder(**fields)
    assert embed(serve(*endpoints(*servers, **spec))).status_code == 200
    assert calls(*servers) == [TEXTS]


def test_the_pods_of_an_openai_endpoint_share_a_batch(embedder, serve, gate, background):
    servers = embedder(gate), embedder(gate), embedder(gate)
    pending = background(embed, serve(*pods("a", *servers, protocol="OpenAI")), path="/v1/embeddings")
    all_busy(*servers)
    gate.set()
    assert [(e["index"], e["embedding"]) for e in pending.result().json()["data"]] == [*enumerate(VECTORS)]


@pytest.mark.parametrize(("times", "loads"), [(1, True), (0.2, False)])
def test_a_cold_server_joins_if_the_batch_repays_its_load(embedder, serve, gate, background, times, loads):
    warm, cold = embedder(gate), embedder(gate, loaded=[])
    pending = background(embed, serve(*endpoints(warm, cold)), TEXTS[: int(times * len(TEXTS))])
    all_busy(*[warm, cold][: 1 + loads])
    gate.set()
    assert pending.result().status_code == 200
    assert bool(calls(cold)) == loads


def test_a_query_runs_between_the_parts_on_one_server(embedder, serve, gate, background):
    server = embedder(gate)
    pool = serve(endpoint("a", server, parallel=4))
    batch = background(embed, pool)
    all_busy(server)
    query = background(embed, pool, "a query")
    wait_for(lambda: pool.metric("corral_queue_depth") == 1, "the query to wait for the one slot")
    gate.set()
    assert batch.result().json()["embeddings"] == VECTORS
    assert query.result().json()["embeddings"] == [vector_of("a query")]
    assert calls(server).index(["a query"]) == 1 < len(calls(server)) - 1


@pytest.mark.parametrize("queue", [{}, {"queue": {"maxLength": 0}}])
@pytest.mark.parametrize("is_short", [False, True])
def test_a_failed_part_runs_elsewhere(embedder, serve, is_short, queue):
    bad = embedder(fault=lambda _: web.json_response({"embeddings": [[1.0]]}) if is_short else error(500))
    pool = serve(*endpoints(bad, embedder()), route("embed", "embed", **queue))
    reply = embed(pool).json()
    assert (reply["embeddings"], reply["prompt_eval_count"]) == (VECTORS, tokens_in(TEXTS))
    assert calls(bad)
    assert pool.metric("corral_tokens_total") == tokens_in(TEXTS)
    assert queue or pool.metric("corral_retries_total", ollama_endpoint="a") == len(calls(bad))


@pytest.mark.parametrize("spec", [{"queue": {"maxLength": 0}}, {"timeouts": {"queue": "50ms"}}])
def test_a_batch_goes_on_with_the_slots_that_the_queue_allows(embedder, serve, gate, background, spec):
    held, free = embedder(gate), embedder()
    free.work.seconds_per_call = 0.2
    pool = serve(*endpoints(held, free), route("embed", "embed", **spec))
    query = background(embed, pool, "a query")
    all_busy(held)
    assert embed(pool, TEXTS[:40]).json()["embeddings"] == VECTORS[:40]
    gate.set()
    assert query.result().status_code == 200


def test_a_part_that_fails_for_good_stops_the_others(embedder, serve, gate):
    held, picky = embedder(gate), embedder(fault=lambda _: error(400))
    pool = serve(*endpoints(held, picky))
    response = embed(pool)
    assert (response.status_code, response.json()) == (400, {"error": "scripted failure"})
    wait_for(lambda: not held.work.open, "the other part to stop")
    assert len(calls(held, picky)) <= 2
    assert [(line["status"], line["endpoint"]) for line in logged(pool, 1)] == [(400, "b")]


def test_a_client_that_leaves_stops_every_part(embedder, serve, gate):
    servers = embedder(gate), embedder(gate)
    pool = serve(*endpoints(*servers), key("ann", maxConcurrent="1"))
    body = json.dumps({"model": "embed", "input": TEXTS}).encode()
    with raw.send(pool.port, "/api/embed", body, bearer("ann")):
        all_busy(*servers)
    wait_for(lambda: not any(server.work.open for server in servers), "the parts to stop")
    (line,) = logged(pool, 1)
    assert (line["status"], line["estimated"], len(calls(*servers))) == (499, True, 2)
    assert 0 < line["prompt_tokens"] < tokens_in(TEXTS) / 2
    gate.set()
    assert embed(pool, headers=bearer("ann")).json()["embeddings"] == VECTORS


@pytest.mark.parametrize("change", ["route", "digest", "url"])
def test_no_vector_comes_from_a_model_that_replaced_the_first(embedder, serve, gate, background, change):
    first = embedder(gate), embedder(gate)
    other = embedder(models=[MODEL, "embed2:latest"], digests={MODEL: "0" * 64})
    before = pods("a", *first, protocol="OpenAI") if change == "url" else endpoints(*first)
    pool = serve(*before, route("embed", "embed"))
    pending = background(embed, pool)
    all_busy(*first)
    after = {
        "route": [*before, endpoint("c", other), route("embed", "embed2")],
        "digest": [*endpoints(*first, drain=True), endpoint("c", other), route("embed", "embed")],
        "url": [*pods("a", other, protocol="OpenAI"), route("embed", "embed")],
    }
    pool.change(*after[change])
    pool.wait_until_up("a" if change == "url" else "c")
    gate.set()
    response = pending.result()
    assert (response.status_code, calls(other)) == (503, [])
    assert change == "digest" or "changed while the batch ran" in response.text


def test_a_batch_whose_servers_have_gone_says_what_it_waited_for(embedder, pushed, gate):
    servers, routes = (embedder(gate), embedder(gate)), (routed(MODEL, unavailable=0.1),)
    pushed.push(declaring(pod(servers[0]), pod(servers[1], "p1"), models=(MODEL,)), routes=routes)
    pushed.wait_for_health("up", "up")
    pending = pushed.later(embed, pushed, model="r")
    all_busy(*servers)
    pushed.push(declaring(models=(MODEL,)), routes=routes)
    gate.set()
    assert "for endpoint gpu to get a server" in pending.result().json()["error"]


@pytest.mark.parametrize("pulled", [1, 2])
def test_a_pull_that_no_probe_has_seen_yet_mixes_no_vectors(embedder, serve, gate, background, pulled):
    servers = embedder(gate), embedder(gate)
    pending = background(embed, serve(*endpoints(*servers)))
    all_busy(*servers)
    for server in servers[:pulled]:
        server.digests = {MODEL: "f" * 64}
    gate.set()
    response = pending.result()
    if pulled == len(servers):
        assert (response.status_code, "changed while the batch ran" in response.text) == (503, True)
    else:
        assert response.json()["embeddings"] == VECTORS
        assert response.json()["prompt_eval_count"] == tokens_in(TEXTS)
        assert sorted(text for call in calls(servers[1]) for text in call) == sorted(TEXTS)


def test_a_batch_that_keeps_crashing_servers_is_quarantined(embedder, serve):
    crash = {"error": "model runner has unexpectedly stopped"}

    def fault(texts):
        return web.json_response(crash, status=500) if TEXTS[-1] in texts else None

    servers = embedder(fault=fault), embedder(fault=fault)
    pool = serve(*endpoints(*servers))
    assert embed(pool).status_code >= 500
    before = len(calls(*servers))
    assert "crashed the model twice" in embed(pool).text
    assert len(calls(*servers)) == before


@pytest.mark.parametrize(
    ("words", "fields", "status", "context", "is_cut"),
    [
        (3000, {}, 200, "4096", False),
        (20000, {}, 200, "8192", True),
        (20000, {"truncate": False}, 400, "8192", False),
    ],
)
def test_the_longest_text_decides_the_context_and_the_cut(
    fake, serve, words, fields, status, context, is_cut
):
    servers = [fake(models=[MODEL], loaded=[MODEL], runners=Runners()) for _ in range(2)]
    pool = serve(*endpoints(*servers))
    texts = [*TEXTS[:20], "word " * words, *TEXTS[20:], "word " * words, *TEXTS[:20]]
    response = embed(pool, texts, **fields)
    assert any(len(seen.body["input"]) < len(texts) for server in servers for seen in server.seen)
    assert (response.status_code, response.headers["x-corral-context"]) == (status, context)
    assert ("x-corral-truncated" in response.headers) == is_cut == logged(pool, 1)[0]["truncated"]
    assert any(seen.cut for server in servers for seen in server.seen) == is_cut
    assert pool.metric("corral_truncated_total") == is_cut
    assert status != 200 or len(response.json()["embeddings"]) == len(texts)


def test_two_gateways_split_their_batches_over_the_same_slots(embedder, serve, gate, background, tmp_path):
    servers = embedder(gate), embedder(gate)
    with Valkey(tmp_path) as valkey:
        manifests = [*endpoints(*servers), key("ann", maxConcurrent="2")]
        pools = [serve(*manifests, args=("--valkey", valkey.url)) for _ in range(2)]
        wait_for(lambda: all(pool.metric("corral_valkey_up") for pool in pools), "Valkey to be joined")
        first = background(embed, pools[0], headers=bearer("ann"))
        all_busy(*servers)
        second = background(embed, pools[1], headers=bearer("ann"))
        wait_for(lambda: pools[1].metric("corral_queue_depth") == 1, "one part to wait")
        gate.set()
        assert first.result().json()["embeddings"] == second.result().json()["embeddings"] == VECTORS


def test_each_part_is_a_span_of_the_one_request(embedder, serve):
    servers = embedder(), embedder()
    with Collector() as collector:
        assert embed(serve(*endpoints(*servers), env=collector.env)).status_code == 200
        parts = len(calls(*servers))
        request, *steps = collector.spans(1 + 2 * parts)
    assert [span.name for span in steps].count(f"embeddings {MODEL}") == parts > 1
    assert {span.parent_span_id for span in steps} == {request.span_id}
