"""A route's `default` and `agent`."""

import pytest

from corral_pool.compiler import compile_pool
from corral_pool.snapshot import Agent, McpServer
from tests.pool.builders import problems, route, secret

OLD, NEW = "2026-01-01T00:00:00Z", "2026-02-01T00:00:00Z"
DOCS = {"name": "docs", "url": "http://docs/mcp/", "tools": ["search"], "secretRef": {"name": "mcp"}}


def routes(*manifests):
    return {found.name: found for found in compile_pool(manifests).snapshot.routes}


def test_of_two_defaults_the_older_wins_and_both_serve():
    both = route("a", NEW, default=True), route("b", OLD, default=True)
    assert {name: found.default for name, found in routes(*both).items()} == {"a": False, "b": True}
    (problem,) = problems(*both)
    assert (problem.reason, problem.field) == ("DefaultConflict", "spec.default")
    assert "ModelRoute b" in problem.message


@pytest.mark.parametrize("fault", [{"backends": []}, {"model": "a"}])
def test_a_route_that_serves_nothing_is_not_the_default(fault):
    assert routes(route("a", OLD), route("b", OLD, default=True, **fault), route("c", default=True))[
        "c"
    ].default


def test_an_agent_is_compiled_with_its_token():
    agent = {"systemPrompt": "Be brief.", "maxSteps": 3, "mcpServers": [DOCS]}
    server = McpServer(name="docs", url="http://docs/mcp/", tools=("search",), token="t0ken")
    compiled = routes(route(agent=agent), secret("mcp", "upstream", token="t0ken\n"))["chat"]
    assert compiled.agent == Agent(system_prompt="Be brief.", max_steps=3, mcp_servers=(server,))
    assert routes(route())["chat"].agent == Agent()


@pytest.mark.parametrize("label", [None, "api-key"])
def test_without_its_labelled_secret_a_server_cannot_be_called(label):
    manifests = route(agent={"mcpServers": [DOCS]}), secret("mcp", label, token="t0ken")
    assert routes(*manifests)["chat"].agent.mcp_servers == (
        McpServer(name="docs", url="", tools=("search",)),
    )
    problem = problems(*manifests)[0]
    assert (problem.reason, problem.field) == ("SecretNotFound", "spec.agent.mcpServers[0].secretRef.name")
