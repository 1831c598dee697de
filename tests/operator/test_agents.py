"""A route's `default` and `agent`, against the real API server."""

from tests.lab.processes import wait_for
from tests.operator.harness import condition, route, secret


def test_status_tells_of_a_second_default_and_a_missing_token_until_they_are_mended(pool):
    server = {"name": "docs", "url": "http://docs/mcp", "secretRef": {"name": "mcp"}}
    pool.apply(
        route("a", "smol", default=True), route("b", "smol", default=True, agent={"mcpServers": [server]})
    )
    pool.start(gateways=0)
    status = pool.wait_reason("mroute", "b", "DefaultConflict")
    assert (status["names"], condition(status, "ResolvedRefs")["reason"]) == (["b:latest"], "SecretNotFound")

    pool.apply(secret("mcp", "upstream", token="t0ken"))
    pool.kubectl("delete", "mroute", "a")
    pool.wait_reason("mroute", "b", "NoGateway")
    (served,) = wait_for(lambda: pool.snapshot().routes, "the route")
    assert (served.default, served.agent.mcp_servers[0].token) == (True, "t0ken")
