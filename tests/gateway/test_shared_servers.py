"""One server that several endpoints name."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from corral_pool.compiler import compile_pool
from corral_pool.shared_servers import shared_servers
from tests.gateway.pools import bearer, endpoint, key, route, secret, served_by
from tests.lab.fake_ollama import Runners, Script
from tests.lab.processes import wait_for

M = ["m:latest"]


def selecting(name, **labels):
    return route(name, {"model": "m", "endpointSelector": {"matchLabels": labels}})


def status(pool):
    return pool.http.get(f"{pool.admin_url}/status").json()


@pytest.mark.parametrize(
    ("url", "spec", "is_shared"),
    [
        ("http://GPU.example:80/", {"routesOnly": True, "priority": 3}, True),
        ("http://gpu.example:81", {}, False),
        ("http://gpu.example/other", {}, False),
        ("https://gpu.example:80", {}, False),
        ("http://gpu.example", {"protocol": "OpenAI"}, False),
        ("http://gpu.example", {"auth": {"secretRef": {"name": "s"}}}, False),
        ("http://gpu.example", {"auth": {"forwardClient": True}}, False),
    ],
)
def test_servers_are_the_same_if_they_are_reached_in_the_same_way(url, spec, is_shared):
    manifests = [
        endpoint("b", url, **spec),
        endpoint("a", "http://gpu.example"),
        secret("s", "upstream", token="t"),
    ]
    endpoints = compile_pool(manifests).snapshot.endpoints
    assert all(each.servers for each in endpoints)
    assert shared_servers(endpoints) == [{"a": "gpu.example:80", "b": "gpu.example:80"}] * is_shared


@pytest.mark.slow
def test_its_slots_and_loaded_models_count_once(fake, serve):
    gate = threading.Event()
    server = fake(loaded=M, script=Script(gate=gate))
    pool = serve(
        endpoint("a", server, parallel=3),
        endpoint("b", server, {"tier": "b"}, parallel=2, routesOnly=True),
        route("both", "m"),
        selecting("only-b", tier="b"),
    )
    with ThreadPoolExecutor(6) as threads:
        replies = [threads.submit(pool.chat, model) for model in ("m", "both", "only-b") * 2]
        try:
            wait_for(lambda: (pool.metric("corral_queue_depth"), len(server.seen)) == (4, 2), "a queue")
            first, second = status(pool)["servers"]
        finally:
            gate.set()
        assert [reply.result().status_code for reply in replies] == [200] * 6
    assert server.most_at_once == 2
    assert [served_by(reply.result()) for reply in replies[::3] + replies[2::3]] == ["a", "a", "b", "b"]
    assert [(s["busy"], s["total"], s["total_source"]) for s in first["slots"]] == [(2, 2, "declared")]
    assert (second["slots"], second["same_as"]) == ([], f"a/{first['name']}")
    assert (
        pool.metric("corral_model_loaded")
        == pool.metric("corral_model_ready_servers", model="both:latest")
        == 1
    )
    assert pool.http.get("/v1/health").json()["servers"] == {"up": 1, "total": 1}


@pytest.mark.slow
def test_each_endpoint_keeps_its_priority_and_drains_by_itself(fake, serve):
    gate = threading.Event()
    server = fake(models=[*M, "slow:latest"], scripts={"slow:latest": Script(gate=gate)})

    def manifests(*draining):
        return [
            endpoint("a", server, {"tier": "a"}, priority=1, drain="a" in draining),
            endpoint("b", server, drain="b" in draining),
            selecting("only-a", tier="a"),
        ]

    pool = serve(*manifests())
    assert [served_by(pool.chat(model)) for model in ("m", "only-a")] == ["b", "a"]
    pool.change(*manifests("b"))
    assert served_by(pool.chat()) == "a"
    pool.change(*manifests("a"))
    assert pool.chat("only-a").status_code == 503
    with pool.stream("slow") as stream:
        assert (served_by(stream), status(pool)["drained"]) == ("b", ["a"])
        pool.change(*manifests("a", "b"))
        assert status(pool)["drained"] == []
        gate.set()
        stream.read()
    wait_for(lambda: status(pool)["drained"] == ["a", "b"], "the drain")
    assert pool.http.get("/v1/health").json()["status"] == "degraded"


@pytest.mark.slow
def test_each_endpoint_keeps_its_max_context(fake, serve):
    server = fake(runners=Runners())
    pool = serve(
        endpoint("a", server, maxContext=5000),
        endpoint("b", server, {"tier": "b"}, maxContext=7000, routesOnly=True),
        selecting("long", tier="b"),
    )
    replies = [pool.chat(model, options={"num_ctx": 30000}) for model in ("m", "long")]
    assert [reply.headers["x-corral-context"] for reply in replies] == ["5000", "7000"]
    assert pool.metric("corral_model_loads_total", ollama_endpoint="a") == 2


@pytest.mark.slow
def test_a_model_is_deleted_from_it_once(fake, serve):
    async def delete(request):
        if request.path != "/api/delete":
            return None
        had, server.models = server.models, []
        return web.json_response({}, status=200 if had else 404)

    server = fake(intercept=delete)
    pool = serve(
        endpoint("a", server), endpoint("b", server), key("root", admin="true"), args=["--allow-delete"]
    )
    reply = pool.http.request("DELETE", "/api/delete", json={"model": "m"}, headers=bearer("root"))
    assert reply.status_code == 200, reply.text
    assert pool.http.get("/api/tags", headers=bearer("root")).json()["models"] == []
