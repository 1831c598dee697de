"""The simulated servers over HTTP, and the rows through a real gateway. Their times are not judged."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from benchmarks.fleet.server import Machine
from benchmarks.fleet.workloads import CHAT
from benchmarks.throughput import client
from benchmarks.throughput.__main__ import measure
from benchmarks.throughput.rows import ROWS
from benchmarks.throughput.sites import ByHand, Corral, Group

FAST = Group((Machine(speed=100),), {"m": 0.01})


@pytest.mark.parametrize("streams", [False, True])
async def test_a_chat_through_the_gateway_reaches_the_server_as_it_was_made(tmp_path, monkeypatch, streams):
    with ExitStack() as stack:
        async with client.session() as http:
            site, history, reached = Corral(stack, http, [FAST], "new", tmp_path), [], []
            server = site.servers[FAST][0].simulated
            send = server.send
            monkeypatch.setattr(server, "send", lambda request: (reached.append(request), send(request)))
            workload = replace(CHAT, turns=2, streams=streams)
            for step in site.conversation(workload, "m", random.Random(0)):
                await client.chat(http, site.gateway.url, step.request, history)
    assert [(r.tokens, r.cached, r.output) for r in reached if r.prompt] == [(550, 0, 200), (800, 750, 200)]
    assert site.loads() == 1


@pytest.mark.parametrize("profile", ["0.24", "0.30", "new"])
async def test_replies_have_ollamas_fields_and_keep_alive_0_unloads(profile):
    with ExitStack() as stack:
        async with client.session() as http:
            url = ByHand(stack, http, [FAST], profile).servers[FAST][0].url

            async def call(**body):
                async with http.post(
                    f"{url}/api/generate", json={"model": "m", "stream": False, **body}
                ) as r:
                    reply = await r.json()
                async with http.get(f"{url}/api/ps") as r:
                    return reply, [entry["name"] for entry in (await r.json())["models"]]

            assert (await call())[1] == ["m:latest"]
            assert (await call(keep_alive=0))[1] == []
            reply, loaded = await call(prompt="one two two", keep_alive=0)
    assert loaded == []
    assert reply["prompt_eval_count"] == 3
    assert ("prompt_eval_cached_count" in reply) == (profile == "new")
    parts = reply["load_duration"] + reply["prompt_eval_duration"] + reply["eval_duration"]
    assert reply["total_duration"] == pytest.approx(parts, abs=1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
async def test_a_row_ends_with_a_figure_for_each_contestant(tmp_path, name):
    """The client stops a run at any error or wrong vector."""
    figures = await measure({name: ROWS[name]}, "new", 1, tmp_path)
    assert len(figures[name]) == 2 + ROWS[name].least_connections
    assert figures[name][1].text.endswith(" 0 loads") == bool(ROWS[name].warm)
