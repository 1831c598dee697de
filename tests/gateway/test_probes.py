"""Probes of a newer Ollama, whose /api/ps can block and whose /api/tags can repeat a name."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from threading import Event

import httpx
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.inventory import entries, watcher
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.upstream.probing import watchers_probe
from corral_pool.snapshot import Endpoint, Server
from tests.gateway.pools import endpoint, lines, route, served_by
from tests.lab.fake_ollama import Runners
from tests.lab.fake_ollama.script import passed
from tests.lab.processes import wait_for

LOW, MIDDLE, HIGH = "1" * 64, "5" * 64, "9" * 64


class Calls:
    """Counts a fake's calls by path, and holds /api/ps while `gate` is clear."""

    def __init__(self):
        self.count, self.gate = Counter(), Event()
        self.gate.set()

    async def __call__(self, request):
        self.count[request.path] += 1
        if request.path == "/api/ps":
            await passed(self.gate)


@asynccontextmanager
async def watching(server, protocol="Ollama"):
    """A watcher after its first round. Its `states` has the server's health after each."""
    states = []
    live = LiveServer(Endpoint(name="a", protocol=protocol), Server(name="a", url=server.url))
    probe = watchers_probe(live.endpoint, live.config)
    watch = watcher.Watcher(live, probe, lambda live, of_models: of_models or states.append(live.probed))
    watch.states = states
    try:
        await watch.first_round
        yield watch
    finally:
        watch.task.cancel()
        await asyncio.wait([watch.task])


async def until(condition):
    await asyncio.to_thread(wait_for, condition, "the watcher")


async def test_a_blocked_ps_leaves_the_server_up_and_its_listing_current(fake):
    calls = Calls()
    server = fake(loaded=["m:latest"], intercept=calls)
    async with watching(server) as watch:
        live, asked = watch.server, calls.count["/api/ps"]
        calls.gate.clear()
        await watch.probe_now(listing=False)
        server.models, server.version = ["m:latest", "n:latest"], "0.41.0"
        for _ in range(3):
            await watch.probe_now()
        assert (set(watch.states), live.silent) == ({"up"}, False)
        assert (len(live.models), live.version) == (2, "0.41.0")
        assert [entry["name"] for entry in live.loaded.values()] == ["m:latest"]
        assert calls.count["/api/ps"] == asked + 1

        server.loaded = ["n:latest"]
        calls.gate.set()
        await until(lambda: [entry["name"] for entry in live.loaded.values()] == ["n:latest"])


async def test_a_server_that_is_loading_when_first_probed_is_up(fake):
    calls = Calls()
    calls.gate.clear()
    async with watching(fake(intercept=calls)) as watch:
        assert (watch.states, len(watch.server.models)) == (["up"], 1)


@pytest.mark.parametrize(("protocol", "loading"), [("Ollama", False), ("Ollama", True), ("OpenAI", False)])
@pytest.mark.slow
async def test_a_frozen_server_is_down_after_two_calls_with_no_answer(fake, protocol, loading):
    calls, unanswered = Calls(), []

    async def freeze(request):
        unanswered.append(request.path)
        await asyncio.Event().wait()

    server = fake(loaded=["m:latest"], intercept=calls)
    async with watching(server, protocol) as watch:
        if loading:
            calls.gate.clear()
            await watch.probe_now(listing=False)
            await watch.probe_now(listing=False)
        server.intercept = freeze
        await until(lambda: watch.server.probed == "down")
        assert len(unanswered) in (2, 3)  # the round after may have begun
        assert watch.states[: watch.states.index("down")].count("up") >= 2
        assert (watch.server.silent, watch.server.loaded) == (True, {})


async def test_a_ps_that_fails_takes_the_server_down(fake):
    async def broken(request):
        return web.Response(status=500) if request.path == "/api/ps" else None

    async with watching(fake(intercept=broken)) as watch:
        assert (watch.server.probed, watch.server.probe_problem) == ("down", "/api/ps answered 500")


@pytest.mark.slow
def test_a_request_outlasts_a_load_that_blocks_ps(fake, serve):
    calls, runners = Calls(), Runners(gate=Event())
    server = fake(profile="new", runners=runners, intercept=calls)
    pool = serve(endpoint("a", server))

    async def chat():
        reply = asyncio.create_task(asyncio.to_thread(pool.chat))
        await until(lambda: runners.loading)
        versions = calls.count["/api/version"]
        await until(lambda: calls.count["/api/version"] > versions + 2)
        assert pool.metric("corral_endpoint_up") == 1
        runners.gate.set()
        return await reply

    assert lines(asyncio.run(chat()))[-1]["done"]
    assert "is down" not in pool.log()
    assert len(runners.loads) == 1


listings = st.lists(
    st.fixed_dictionaries(
        {"name": st.sampled_from(["m:latest", "n:latest"]), "digest": st.sampled_from([LOW, MIDDLE, HIGH])}
    )
)


@given(listings, st.data())
def test_the_order_of_a_listing_changes_nothing(listed, data):
    shuffled = data.draw(st.permutations(listed))
    models = entries.stored_models(entries.by_name(listed), {})
    assert entries.stored_models(entries.by_name(shuffled), models) == models
    assert {(m.name, digest) for m in models.values() for digest in m.digests} == {
        (entry["name"], entry["digest"]) for entry in listed
    }
    loaded = entries.loaded_models(entries.by_name(shuffled), models)
    assert loaded == {name: model.entry for name, model in models.items()}


async def test_a_repeated_name_is_shown_again_only_when_its_digests_change(fake):
    calls = Calls()
    server = fake(digests={"m:latest": LOW}, more_digests={"m:latest": [HIGH]}, intercept=calls)
    async with watching(server) as watch:
        await until(lambda: all(model.show for model in watch.server.models.values()))
        before = watch.server.models
        server.digests, server.more_digests = {"m:latest": HIGH}, {"m:latest": [LOW]}
        await watch.probe_now()
        assert watch.server.models is before
        assert calls.count["/api/show"] == 1
        server.more_digests = {"m:latest": [LOW, MIDDLE]}
        await watch.probe_now()
        await until(lambda: calls.count["/api/show"] == 2)


def test_servers_that_share_one_digest_of_a_name_have_the_same_model(fake, serve):
    name = "embed:latest"
    both = fake(models=[name], loaded=[name], digests={name: HIGH}, more_digests={name: [LOW]})
    one = fake(models=[name], digests={name: HIGH}, more_digests={name: [MIDDLE, LOW]})
    other = fake(models=[name], digests={name: HIGH})
    pool = serve(endpoint("a", both), endpoint("b", one, drain=True), endpoint("c", other, priority=1))
    for path in ("/api/tags", "/api/ps"):
        assert [(m["name"], m["digest"]) for m in pool.http.get(path).json()["models"]] == [(name, LOW)]
    assert "differ" not in httpx.get(f"{pool.admin_url}/status", trust_env=False).text
    both.stop()
    assert served_by(pool.http.post("/api/embed", json={"model": name, "input": "Hello"})) == "c"


def test_capabilities_and_levels_that_are_new_to_the_gateway_pass(fake, serve):
    known = {
        "a-judge:latest": ["decision"],
        "b-voice:latest": ["speech"],
        "m:latest": ["completion", "smell"],
    }
    server, other = fake(models=[*known], capabilities=known, profile="new"), fake(models=["gpt:latest"])
    remote = route("remote", "gpt", capabilities=["completion", "smell"], thinkLevel="ultra")
    pool = serve(endpoint("a", server), endpoint("b", other, protocol="OpenAI"), remote, sessions=True)
    for name, capabilities in (known | {"remote": ["completion", "smell"]}).items():
        assert pool.http.post("/api/show", json={"model": name}).json()["capabilities"] == capabilities
    tags = {entry["name"]: entry.get("capabilities") for entry in pool.http.get("/api/tags").json()["models"]}
    assert tags.items() >= known.items()

    assert pool.chat(think="ultra").is_success
    assert server.seen[-1].body["think"] == "ultra"
    assert pool.chat("remote", think=True).is_success
    assert other.seen[-1].body["reasoning_effort"] == "ultra"
    assert pool.http.post("/v1/chat", json={"input": "Hello"}).json()["model"] == "m:latest"
