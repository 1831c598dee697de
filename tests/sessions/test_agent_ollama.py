"""A real model calls a tool on a real MCP server, through a real gateway."""

import json

import httpx
import pytest

from tests.gateway.pools import Pool, endpoint, route, secret
from tests.lab.mcp_server import CITY, McpServer
from tests.lab.ollama import Ollama
from tests.lab.processes import free_port

TOKEN = "token-0123456789"
QUESTION = "Weather in Paris?"
RESULT = "It is 21 degrees in Paris."

# The small model was not trained on tools. It follows these examples, which end once a tool has answered.
_EXAMPLES = "".join(
    f"<|im_start|>user\nWeather in {city}?<|im_end|>\n<|im_start|>assistant\n"
    f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}<|im_end|>\n'
    for city in ("Rome", "Oslo", "Lima", "Cairo")
)
TEMPLATE = (
    '{{ $answered := false }}{{ range .Messages }}{{ if eq .Role "tool" }}{{ $answered = true }}{{ end }}'
    "{{ end }}{{ if and .Tools (not $answered) }}" + _EXAMPLES + "{{ end }}"
    "{{ range .Messages }}{{ if .ToolCalls }}{{ range .ToolCalls -}}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{- end }}{{ else }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}{{ end }}"
    "<|im_start|>assistant\n{{ if $answered }}It is{{ end }}"
)


@pytest.fixture(scope="module")
def tools():
    # Ollama refuses a schema of `true` unless the gateway rewrites it.
    schema = CITY | {"properties": CITY["properties"] | {"hint": True}}
    with McpServer(token=TOKEN, schema=schema) as server:
        yield server


@pytest.fixture(scope="module")
def pool(tools, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("agent")
    with Ollama(workdir, models=["smol"]) as ollama:
        recipe = {"model": "caller", "from": "smol", "template": TEMPLATE, "stream": False}
        httpx.post(f"{ollama.url}/api/create", json=recipe, trust_env=False, timeout=120).raise_for_status()

        def agent(name, url, **spec):
            servers = [{"name": name, "url": url, "tools": ["weather"], "secretRef": {"name": "mcp"}}]
            options = {"temperature": 0, "num_predict": 24}
            return route(name, "caller", options=options, agent={"mcpServers": servers}, **spec)

        manifests = [
            endpoint("local", ollama),
            secret("mcp", "upstream", token=TOKEN),
            agent("forecast", tools.url, default=True),
            agent("gone", f"http://127.0.0.1:{free_port()}/mcp"),
        ]
        with Pool(workdir, manifests, "--database", f"sqlite:///{workdir}/chats.db") as gateway:
            gateway.http.timeout = 240
            yield gateway
            assert TOKEN not in gateway.log()
            assert "Paris" not in gateway.log()


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_run_calls_the_tool(pool, tools, stream):
    tools.calls.clear()
    reply = pool.http.post("/v1/agent/run", json={"input": QUESTION, "stream": stream})
    assert reply.status_code == 200, reply.text
    result = json.loads(reply.text.partition("event: result\ndata: ")[2] if stream else reply.text)
    assert result["steps"] == [{"tool": "weather", "arguments": {"city": "Paris"}, "result": RESULT}]
    assert tools.calls == [("weather", {"city": "Paris"})]
    assert "21" in result["output"]


def test_a_chat_calls_the_tool_and_keeps_its_result(pool, tools):
    tools.calls.clear()
    reply = pool.http.post("/v1/chat", json={"input": QUESTION})
    assert reply.status_code == 200, reply.text
    assert "21" in reply.json()["output"]
    assert tools.calls == [("weather", {"city": "Paris"})]
    chat = reply.json()["session_id"]
    messages = pool.http.get(f"/v1/sessions/{chat}").json()["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[2]["content"] == RESULT
    again = pool.http.post("/v1/chat", json={"input": "How warm?", "session_id": chat})
    assert again.status_code == 200, again.text


@pytest.mark.parametrize("path", ["/v1/agent/run", "/v1/chat"])
def test_a_server_that_is_down_is_named(pool, path):
    reply = pool.http.post(path, json={"input": QUESTION, "model": "gone"})
    assert reply.status_code == 502
    assert "MCP server gone cannot be used: it cannot be reached" in reply.json()["error"]["message"]
