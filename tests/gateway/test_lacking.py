"""Which servers lack a model that others have."""

import pytest

from corral_gateway.inventory.lacking import backend_gaps, lacking_servers
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import model_key
from corral_pool.snapshot import Backend, Endpoint, Requirement, Route, Server


def server(name, *models, probed="up", **endpoint):
    stored = {model_key(model): StoredModel(model, "d", {}, None) for model in models}
    return LiveServer(Endpoint(name=name, **endpoint), Server(name="s", url=name), probed, models=stored)


def lacking(servers):
    found = lacking_servers(servers)
    return [(model, [each.endpoint.name for each in without]) for model, without in found.items()]


def test_each_model_that_only_some_have_is_named_whatever_the_order():
    servers = [server("a", "all", "Two", "one"), server("b", "all", "two"), server("c", "all")]
    expected = [("one:latest", ["b", "c"]), ("Two:latest", ["c"])]
    assert lacking(servers) == lacking(servers[::-1]) == expected


@pytest.mark.parametrize(
    "state", [{"probed": "down"}, {"probed": "unknown"}, {"drain": True}, {"protocol": "OpenAI"}]
)
def test_a_server_that_no_pull_would_reach_is_not_compared(state):
    assert lacking([server("a", "one"), server("b", "two", **state)]) == []


def test_a_server_that_two_endpoints_have_lacks_a_model_once():
    again = server("c")
    again.same_as = "b/s"
    assert lacking([server("a", "one"), server("b"), again]) == [("one:latest", ["b"])]


def test_a_backend_compares_its_model_on_the_servers_that_it_selects():
    gpu = {"labels": {"gpu": "yes"}}
    servers = [server("a", "one", "two", **gpu), server("b", **gpu), server("c", "three")]
    selector = (Requirement(key="gpu", operator="Exists"),)
    backends = (
        Backend(model="three", selector=selector, priority=1),
        Backend(model="one", selector=selector),
        Backend(model="one"),
        Backend(model="two", weight=0),
    )
    gaps = backend_gaps([Route(name="r", names=("r",), backends=backends)], servers)["r"]
    found = [(gap.model, [s.title for s in gap.having], [s.title for s in gap.lacking]) for gap in gaps]
    assert found == [
        ("one", ["a/s"], ["b/s"]),
        ("one", ["a/s"], ["b/s", "c/s"]),
        ("three", [], ["a/s", "b/s"]),
    ]
