"""A chat's turn and an agent's run outlive a cut stream, and are stored once and whole."""

import pytest

from tests.gateway.pools import route
from tests.gateway.resuming import QUESTION, counting, frames, two_servers
from tests.lab.fake_ollama import Fault
from tests.lab.fake_ollama.writer import LOST
from tests.lab.mcp_server import McpServer
from tests.sessions.chats import events


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with McpServer() as tools:
        agent = route("helper", "agent", agent={"mcpServers": [{"name": "lab", "url": tools.url}]})
        with two_servers(tmp_path_factory.mktemp("chats"), agent, sessions=True) as pool:
            pool.tools = tools
            yield pool


def turn(pool, path, model, stream, faults=()):
    """The frames of a new chat's first turn and the messages that it stored, or the frames of a run."""
    pool.faults[:] = faults
    reply = pool.http.post(path, json={"model": model, "input": QUESTION, "stream": stream})
    assert (reply.status_code, pool.faults, LOST in reply.text) == (200, [], False)
    if path == "/v1/agent/run":
        return frames(reply.text)
    result = events(reply.text)[-1][1] if stream else reply.json()
    stored = pool.http.get(f"/v1/sessions/{result['session_id']}").raise_for_status()
    return frames(reply.text), frames(stored.text)[0]["messages"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("model", ["m", "thinks"])
def test_a_turn_is_as_it_would_have_been(pool, model, stream):
    whole = turn(pool, "/v1/chat", model, stream)
    assert turn(pool, "/v1/chat", model, stream, [Fault(lines=5, bytes=9)]) == whole
    assert [message["role"] for message in whole[1]] == ["user", "assistant"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ["/v1/agent/run", "/v1/chat"])
def test_an_agent_that_is_cut_in_each_step_calls_its_tool_once(pool, path, stream):
    whole = turn(pool, path, "helper", stream)
    pool.tools.calls.clear()
    faults = [Fault(lines=28), Fault("paused"), Fault("reset", lines=24)]
    assert turn(pool, path, "helper", stream, faults) == whole
    assert len(pool.tools.calls) == 1


def test_a_turn_that_cannot_go_on_stores_nothing(pool):
    before = pool.http.get("/v1/sessions").json()
    pool.faults[:] = [Fault(lines=2)] * 3
    with counting(pool) as outcomes:
        reply = pool.http.post("/v1/chat", json={"model": "m", "input": "Three times", "stream": True})
    assert (events(reply.text)[-1][0], outcomes) == ("error", {"resumed": 2, "limit": 1})
    assert pool.http.get("/v1/sessions").json() == before
