"""Requests that come while a new or changed model's /api/show is being read."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

import pytest
from aiohttp import web

from corral_gateway.inventory import watcher
from tests.gateway.pools import endpoint
from tests.gateway.test_probes import until, watching
from tests.lab.fake_ollama import Runners
from tests.lab.fake_ollama.script import passed
from tests.lab.processes import wait_for

CHANGED = "c" * 64


class Shows:
    """Notes the models that a fake is asked to show, and holds the answers while `gate` is clear."""

    def __init__(self):
        self.asked, self.gate, self.fail = [], Event(), False
        self.gate.set()

    async def __call__(self, request):
        if request.path != "/api/show":
            return None
        self.asked.append((await request.json())["model"])
        await passed(self.gate)
        return web.Response(status=500) if self.fail else None

    def hold(self):
        self.asked.clear()
        self.gate.clear()

    def answers_during(self, request):
        """Makes the request while /api/show is held, and lets that answer soon after."""
        wait_for(lambda: self.asked, "the call to /api/show")
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(request)
            wait([reply], timeout=0.3)
            self.gate.set()
            return reply.result()


@pytest.mark.slow  # the gateway takes up to 6 s to see each change
def test_requests_get_the_details_of_a_model_that_has_just_changed(fake, serve):
    shows, runners = Shows(), Runners(trained=2048)
    server = fake(models=["m:latest", "z:latest"], runners=runners, intercept=shows)
    pool = serve(endpoint("a", server))

    def default_model():
        return pool.http.post("/v1/agent/run", json={"input": "Hi"}).json().get("model")

    assert default_model() == "m:latest"
    shows.hold()
    server.digests = {"m:latest": CHANGED}
    assert shows.answers_during(default_model) == "m:latest"

    shows.hold()
    server.digests, runners.trained = {}, 1024
    reply = shows.answers_during(lambda: pool.chat(options={"num_ctx": 4096}))
    assert reply.headers["x-corral-context"] == "1024"


def test_a_chat_with_no_model_waits_for_a_new_server_to_describe_its_models(fake, serve):
    shows = Shows()
    shows.hold()
    pool = serve(endpoint("a", fake(intercept=shows)))
    assert pool.http.get("/api/tags").json()["models"]  # the first probe has ended
    reply = shows.answers_during(lambda: pool.http.post("/v1/agent/run", json={"input": "Hi"}))
    assert (reply.status_code, reply.json().get("model")) == (200, "m:latest")


async def test_a_changed_model_keeps_its_weights_until_it_has_been_shown_again(fake):
    shows = Shows()
    server = fake(intercept=shows)
    async with watching(server) as watch:
        [name] = watch.server.models
        await until(lambda: watch.server.models[name].show)
        weights = watch.server.models[name].weights
        shows.hold()
        server.digests = {"m:latest": CHANGED}
        await watch.probe_now()
        model = watch.server.models[name]
        assert (model.digest, model.weights) == (CHANGED, weights)
        shows.gate.set()
        await watch.details_of(name)
        assert watch.server.models[name].weights == CHANGED


async def test_a_model_that_a_request_waits_for_is_shown_next(fake):
    shows = Shows()
    shows.hold()
    async with watching(fake(models=["a:latest", "b:latest", "c:latest"], intercept=shows)) as watch:
        await until(lambda: shows.asked)
        details = watch.details_of([*watch.server.models][-1])
        shows.gate.set()
        await details
        assert shows.asked[:2] == ["a:latest", "c:latest"]


@pytest.mark.parametrize("fails", [False, True])
async def test_details_that_do_not_come_hold_requests_up_only_once(fake, monkeypatch, fails):
    monkeypatch.setattr(watcher, "DETAILS_SECONDS", 1000 if fails else 0.01)
    shows = Shows()
    shows.hold()
    async with watching(fake(intercept=shows)) as watch:
        [name] = watch.server.models
        details = watch.details_of(name)
        if fails:
            shows.fail = True
            shows.gate.set()
        await details
        assert watch.server.models[name].show is None
        assert watch.details_of(name).done()
