"""The model puller's limits and faults. tests/operator/test_models.py has it pull for real."""

import asyncio
from collections import Counter
from contextlib import ExitStack, aclosing

import pytest
from aiohttp import web

from corral_pool import note_keeper, pulls
from corral_pool import puller as pulling
from corral_pool.puller import ModelPuller
from corral_pool.snapshot import DeclaredModel, Endpoint, Server, Snapshot
from tests.lab.fake_ollama import FakeOllama


class Puller(FakeOllama):
    """Repeats one line for `stuck`, as a stalled Ollama does, and never lists `lost`."""

    def __init__(self):
        super().__init__(models=[], intercept=self.pull)
        self.asked, self.pulling = [], 0

    async def pull(self, request):
        if request.path != "/api/pull":
            return None
        model = (await request.json())["model"]
        self.asked.append(model)
        reply = web.StreamResponse()
        await reply.prepare(request)
        self.pulling += 1
        try:
            while model == "stuck":
                await reply.write(b'{"status":"pulling a","digest":"a","total":10,"completed":3}\n')
                await asyncio.sleep(0.02)
        finally:
            self.pulling -= 1
        if model != "lost":
            self.models = [*self.models, model]
        await reply.write(b'{"status":"success"}\n')
        return reply


@pytest.fixture
def puller():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Puller())


@pytest.fixture
async def model_puller():
    async with aclosing(ModelPuller()) as model_puller:
        yield model_puller


def snapshot(servers, *models, drain=False, **state):
    servers = [Server(name=str(number), url=server.url, **state) for number, server in enumerate(servers)]
    declared = [DeclaredModel(name=name) for name in models]
    return Snapshot(endpoints=[Endpoint(name="e", servers=servers, models=declared, drain=drain)])


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.01)


async def test_only_a_few_servers_pull_at_once(model_puller, puller):
    servers = [puller() for _ in range(pulling.PULLS_AT_ONCE + 2)]
    model_puller.follow(snapshot(servers, "stuck", "a"))
    await until(lambda: all(model_puller.pulls("e", str(number)) for number in range(len(servers))))
    await until(lambda: sum(server.pulling for server in servers) >= pulling.PULLS_AT_ONCE)
    await asyncio.sleep(0.2)
    assert sorted(server.asked for server in servers) == [[], [], *[["stuck"]] * pulling.PULLS_AT_ONCE]


async def test_failures_are_explained_and_hold_up_no_other_model(model_puller, puller, monkeypatch):
    monkeypatch.setattr(pulls, "STALL_SECONDS", 1)
    monkeypatch.setattr(pulls, "FIRST_BACKOFF", 600)
    server = puller()
    model_puller.follow(snapshot([server], "stuck", "lost", "a", ready=False))
    await until(lambda: len(model_puller.pulls("e", "0") or ()) == 2 and not server.pulling)
    stuck, lost = model_puller.pulls("e", "0")
    assert (stuck.state, stuck.message) == ("Failed", "the download stalled")
    assert "another name" in lost.message
    assert server.asked == ["stuck", "lost", "a"]


async def test_a_failed_pull_is_tried_again(model_puller, puller, monkeypatch):
    monkeypatch.setattr(pulls, "FIRST_BACKOFF", 0.01)
    monkeypatch.setattr(pulling, "POLL_SECONDS", 0.01)
    server = puller()
    model_puller.follow(snapshot([server], "lost"))
    await until(lambda: len(server.asked) >= 3)


@pytest.mark.parametrize(
    ("models", "change"), [(["stuck"], {"drain": True}), (["stuck"], {"terminating": True}), ([], {})]
)
async def test_a_pull_ends_when_it_is_no_longer_wanted_and_not_before(model_puller, puller, models, change):
    server = puller()
    model_puller.follow(snapshot([server], "stuck"))
    await until(lambda: server.pulling)
    model_puller.follow(snapshot([server], "stuck", "a", ready=False))
    await asyncio.sleep(0.1)
    assert server.pulling
    model_puller.follow(snapshot([server], *models, **change))
    await until(lambda: not server.pulling)
    await asyncio.sleep(0.2)
    assert server.asked == ["stuck"]


async def test_details_follow_the_content_and_a_failed_read_is_tried_again(model_puller, monkeypatch):
    monkeypatch.setattr(pulling, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(note_keeper, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(pulls, "FIRST_BACKOFF", 0.01)
    calls = Counter()

    async def count(request):
        calls[request.path] += 1
        return web.Response(status=500) if request.path == "/api/show" and calls["/api/show"] == 1 else None

    with FakeOllama(digests={"m:latest": "first"}, intercept=count) as server:
        model_puller.follow(pool := snapshot([server], "m:latest"))
        await until(lambda: model_puller.added_to(pool).model_details)
        listings = calls["/api/tags"]
        await until(lambda: calls["/api/tags"] > listings + 3)
        assert calls["/api/show"] == 2
        server.digests["m:latest"] = "second"
        await until(lambda: "second" in model_puller.added_to(pool).model_details[0].show)


async def test_a_pull_that_ends_with_its_server_is_no_problem_of_the_model(model_puller, puller):
    server, other = puller(), puller()
    pool = snapshot([server], "stuck")
    failing = snapshot([other], "lost").endpoints[0].model_copy(update={"name": "other"})
    model_puller.follow(pool)
    await until(lambda: server.pulling)
    server.stop()
    await until(lambda: model_puller.pulls("e", "0")[0].state == "Failed")
    model_puller.follow(pool := Snapshot(endpoints=[*pool.endpoints, failing]))
    await until(lambda: model_puller.added_to(pool).endpoints[1].models[0].problem)
    problems = [endpoint.models[0].problem for endpoint in model_puller.added_to(pool).endpoints]
    assert problems == ["", model_puller.pulls("other", "0")[0].message]


async def test_a_server_that_starts_gets_its_pull_without_the_usual_pause(model_puller, monkeypatch):
    monkeypatch.setattr(pulling, "POLL_SECONDS", 600)
    server = Puller()
    model_puller.follow(snapshot([server], "a", ready=False))
    await until(lambda: model_puller.pulls("e", "0"))
    with server:
        await until(lambda: server.asked)


def test_a_server_that_stays_down_is_asked_less_and_less():
    assert [pulling.silent_poll_seconds(seconds) for seconds in (0, 60, 120, 300)] == [0.25, 0.25, 1, 5]
