"""The tool loop, with a scripted model and real MCP servers."""

import asyncio
import gzip
import logging
import sys
import threading
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import MCPError, types
from starlette.responses import JSONResponse, RedirectResponse, Response

from corral_gateway.api.agent import limits
from corral_gateway.api.agent.completion import Completion
from corral_gateway.api.agent.loop import Step, run_agent
from corral_gateway.api.agent.toolbox import shown_names
from corral_gateway.errors import GatewayError
from corral_pool import snapshot
from tests.lab import processes
from tests.lab.mcp_server import McpServer, weather

QUESTION = [{"role": "user", "content": "Weather?"}]
TOKEN = "token-0123456789"
BERN = "It is 21 degrees in Bern."


@pytest.fixture
def mcp():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(McpServer(*args, **options))


class Model:
    """Each of its turns is the tools to call, as words. After the last, or with no tools, it answers."""

    def __init__(self, *turns):
        self.turns, self.asked = list(turns), []

    async def __call__(self, messages, tools):
        self.asked.append((messages, tools))
        names = self.turns.pop(0).split() if tools and self.turns else []
        calls = [{"function": {"name": name, "arguments": {"city": "Bern"}}} for name in names]
        return Completion("" if calls else "Mild.", calls, "stop", 10 * len(messages), 2)

    @property
    def offered(self):
        return [tool["function"]["name"] for tool in self.asked[0][1]]


def at(server, name="lab", **fields):
    return snapshot.McpServer(name=name, url=getattr(server, "url", server), **fields)


def run(model, *servers, asked=None, **fields):
    return run_agent(model, snapshot.Agent(mcp_servers=servers, **fields), QUESTION, asked)


async def refusal(*servers):
    model = Model()
    with pytest.raises(GatewayError) as raised:
        await run(model, *servers)
    assert not model.asked
    return raised.value.status, raised.value.message


def returning(result):
    async def tool(city):
        return result

    return tool


async def hang(city):
    await asyncio.Event().wait()


async def eventually(check, what):
    await asyncio.to_thread(processes.wait_for, check, what)


async def test_with_no_servers_a_run_is_one_call():
    model = Model()
    done = await run(model)
    assert (done.output, done.steps, model.asked) == ("Mild.", [], [(QUESTION, None)])


def test_the_loop_alone_imports_no_sdk():
    script = "import sys, corral_gateway.api.agent.loop; print('mcp' in sys.modules)"
    assert processes.run([sys.executable, "-c", script]).strip() == "False"


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"json_response": True}], ids=str)
async def test_a_result_goes_back_to_the_model(mcp, options):
    server, model = mcp(token=TOKEN, **options), Model("weather")
    done = await run(model, at(server, token=TOKEN))
    assert (done.output, done.steps) == ("Mild.", [Step("weather", {"city": "Bern"}, BERN)])
    assert [message["role"] for message in done.messages] == ["assistant", "tool", "assistant"]
    assert model.asked[1][0][-1] == {"role": "tool", "content": BERN, "tool_name": "weather"}


async def test_a_tool_outside_the_allow_list_is_neither_shown_nor_called(mcp):
    server, model = mcp({"weather": weather, "erase": weather}), Model("erase lab_erase")
    done = await run(model, at(server, tools=("weather",)))
    assert (model.offered, server.calls) == (["weather"], [])
    assert done.steps[0].result == "Error: there is no tool named erase"
    assert "has no tool named wether" in (await refusal(at(server, tools=("wether",))))[1]


async def test_pages_are_joined_and_clashing_names_reach_their_own_server(mcp):
    north = mcp({"wind": weather, "rain": weather, "weather": returning("cold")}, page_size=1)
    model = Model("south_weather north_weather")
    done = await run(model, at(north, "north"), at(mcp(), "south"))
    assert model.offered == ["wind", "rain", "north_weather", "south_weather"]
    assert [step.result for step in done.steps] == [BERN, "cold"]


@given(st.sets(st.tuples(st.sampled_from("ab"), st.sampled_from(["x", "a_x", "b_x", "a_a_x", "b_a_x"]))))
def test_every_tool_gets_a_name_of_its_own(offered):
    assert sorted(shown_names(sorted(offered)).values()) == sorted(offered)


async def test_a_list_of_tools_is_bounded(mcp):
    assert "over 128 pages" in (await refusal(at(mcp(page_size=0))))[1]
    many = mcp({f"t{number}": weather for number in range(129)})
    assert "offer 129 tools" in (await refusal(at(many)))[1]
    assert (await run(Model("t128"), at(many, tools=("t128",)))).steps[0].result == BERN
    large = mcp(dict.fromkeys("abcde", weather), page_size=1, schema={"type": "object", "title": "x" * 2**20})
    assert "list of tools is over 4 MiB" in (await refusal(at(large)))[1]


@pytest.mark.parametrize(("asked", "most"), [(None, 3), (1, 1), (50, 3)])
async def test_running_out_of_steps_is_said_and_a_request_can_only_lower_them(mcp, asked, most):
    server, model = mcp(), Model(*["weather weather"] * 50)
    done = await run(model, at(server), max_steps=3, asked=asked)
    assert len(done.steps) == len(server.calls) == most
    assert done.output == done.messages[-1]["content"] == "Mild." + done.notice
    assert f"ran out of steps (limit: {most})" in done.notice
    assert sum(len(message.get("tool_calls", ())) for message in done.messages) == most


async def test_an_answer_after_the_last_step_is_complete(mcp):
    assert (await run(Model("weather"), at(mcp()), max_steps=1)).output == "Mild."


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"json_response": True}], ids=str)
async def test_the_model_hears_of_each_failure_and_goes_on(mcp, options):
    async def broken(city):
        raise MCPError(-32000, f"{TOKEN} has expired")

    tools = {
        "broken": broken,
        "failed": returning(types.CallToolResult(content=[types.TextContent(text=TOKEN)], is_error=True)),
        "long": returning("é" * 50_000),
        "huge": returning("x" * (limits.REPLY_BYTES + 1)),
        "image": returning(types.CallToolResult(content=[types.ImageContent(data="AA", mime_type="a/b")])),
        "data": returning(types.CallToolResult(content=[], structured_content={"a": "é"})),
        "weather": weather,
    }
    done = await run(Model(*tools), at(mcp(tools, **options), token=TOKEN))
    results = {step.tool: step.result for step in done.steps}
    assert results["broken"] == "Error: the call to MCP server lab failed: [token] has expired"
    assert results["failed"] == "Error: [token]"
    assert len(results["long"]) == limits.RESULT_CHARACTERS
    assert results["long"].endswith("[Cut short: the result has 50000 characters.]")
    assert "its reply is over 4 MiB" in results["huge"]
    assert "image content" in results["image"]
    assert (results["data"], results["weather"], done.output) == ('{"a": "é"}', BERN, "Mild.")


async def test_a_server_that_stops_during_a_run_is_a_failing_tool(mcp):
    server, model = mcp(), Model("weather")

    async def complete(messages, tools):
        await asyncio.to_thread(server.stop)
        return await model(messages, tools)

    done = await run(complete, at(server))
    assert done.steps[0].result.startswith("Error: the call to MCP server lab failed: it cannot be reached")


async def test_a_call_a_run_and_a_connection_each_have_a_deadline(mcp, monkeypatch):
    server = mcp({"hang": hang})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "CALL_SECONDS", 0.2)
        done = await run(Model("hang"), at(server))
        assert (done.output, "no result in 0.2 seconds" in done.steps[0].result) == ("Mild.", True)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "RUN_SECONDS", 0.5)
        with pytest.raises(GatewayError, match=r"did not finish within 0\.5 seconds"):
            await run(Model("hang"), at(server))
    monkeypatch.setattr(limits, "CONNECT_SECONDS", 0.2)
    server.reply = lambda *_: hang("")
    assert await refusal(at(server)) == (
        504,
        "MCP server lab cannot be used: no list of tools in 0.2 seconds",
    )


async def test_an_unusable_server_is_named_and_its_token_is_not(mcp, caplog):
    caplog.set_level(logging.INFO)
    server, other = mcp(token="another"), mcp()
    packed = Response(gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    for reply, cause in [
        (None, "HTTP 401"),
        (RedirectResponse(other.url), "redirects are not followed"),
        (RedirectResponse("/moved"), "redirects are not followed"),
        (packed, "compressed"),
        (JSONResponse({"echo": TOKEN}), "parse"),
    ]:
        server.reply = reply
        status, message = await refusal(at(server, "docs", token=TOKEN))
        assert (status, message.startswith("MCP server docs cannot be used: ")) == (502, True)
        assert cause in message
        assert TOKEN not in message + caplog.text
    assert (other.requests, {request.url.path for request in server.requests}) == ([], {"/mcp"})
    server.stop()
    assert "MCP server docs cannot be used: it cannot be reached" in (await refusal(at(server, "docs")))[1]
    assert await refusal(at("", "docs")) == (503, "MCP server docs has no token: see the ModelRoute's status")


async def test_a_proxy_in_the_environment_is_not_used(mcp, monkeypatch):
    proxy = mcp()
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy.url.removesuffix("/mcp"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert (await run(Model("weather"), at(mcp()))).steps[0].result == BERN
    assert proxy.requests == []


async def test_a_refusal_of_the_model_passes_unchanged(mcp):
    async def complete(messages, tools):
        raise GatewayError(429, "busy")

    with pytest.raises(GatewayError, match="busy"):
        await run(complete, at(mcp()))


@pytest.mark.parametrize("legacy", [False, True])
async def test_cancelling_stops_the_tool_and_closes_everything(mcp, legacy):
    stopped = threading.Event()

    async def slow(city):
        try:
            await hang(city)
        finally:
            stopped.set()

    server, before = mcp({"slow": slow}, legacy=legacy), asyncio.all_tasks()
    task = asyncio.create_task(run(Model("slow"), at(server)))
    await eventually(lambda: server.calls, "the call")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await eventually(lambda: stopped.is_set() and not server.connections, "the end of the call")
    assert asyncio.all_tasks() == before
    assert any(request.method == "DELETE" for request in server.requests) == legacy
