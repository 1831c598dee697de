"""What `kubectl get` says of drains, pulls, shared servers and models that some servers lack."""

import pytest

from corral_gateway.api.admin.report import _lacking_by_endpoint
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_operator.reports import GatewayView, MergedReports
from corral_operator.status import StatusDeriver
from corral_pool.pulls import Pull
from corral_pool.report import LackingModel, Report
from corral_pool.snapshot import DeclaredModel, Endpoint, Server
from corral_pool.verdicts import Compiled
from tests.gateway import pools
from tests.lab.fake_ollama import FakeOllama
from tests.operator.harness import condition, endpoint, route
from tests.operator.test_status import ENDPOINT, KINDS, LATER, NOON, ROUTE, SNAPSHOT, derive, gateway

DECLARING = SNAPSHOT.model_copy(
    update={"endpoints": (SNAPSHOT.endpoints[0].model_copy(update={"models": (DeclaredModel(name="a"),)}),)}
)


def message(status):
    return condition(status, "Ready")["message"]


def wait_message(pool, kind, name, expected):
    return pool.wait_status(kind, name, lambda status: message(status) == expected)


def test_a_drain_and_a_second_endpoint_change_what_a_route_counts(pool):
    server = pool.enter_context(FakeOllama())
    _, gateway = pool.start()
    pool.apply(endpoint("a", url=server.url), endpoint("b", url=server.url + "/"), route("chat", "m"))
    shared = wait_message(pool, "oep", "b", "1 of 1 server up; slots are shared with endpoint a")
    assert shared["sharedWith"] == ["a"]
    assert wait_message(pool, "mroute", "chat", "Served by 1 server")["servers"] == 1

    pool.apply(endpoint("a", url=server.url, drain=True))
    wait_message(pool, "mroute", "chat", "Served by 1 server; endpoint a is draining")
    drained = pool.wait_status("oep", "a", lambda status: condition(status, "Drained")["status"] == "True")
    assert condition(drained, "Drained")["message"].endswith("still get requests through endpoint b")
    assert pool.chat(gateway, "chat").status_code == 200

    pool.kubectl("delete", "oep", "b")
    status = pool.wait_reason("mroute", "chat", "ServersDraining")
    assert (condition(status, "Ready")["status"], status["servers"]) == ("False", 0)
    assert "No server takes requests: endpoint a is draining" in pool.kubectl("get", "mroute")
    assert "sharedWith" not in wait_message(
        pool, "oep", "a", "1 of 1 server up; draining, so it takes no requests"
    )
    assert pool.chat(gateway, "chat").status_code == 503
    assert gateway.metric("corral_model_ready_servers", model="chat:latest") == 0

    pool.apply(endpoint("a", url=server.url))
    wait_message(pool, "mroute", "chat", "Served by 1 server")


def test_status_names_the_servers_that_lack_a_model(pool):
    full, late, other = (pool.enter_context(FakeOllama(models=[f"{n}:latest"])) for n in ("m", "x", "y"))
    full.models = ["m:latest", "x:latest"]
    pool.start()
    backend = {"model": "m", "endpointSelector": {"matchLabels": {"gpu": "yes"}}}
    pool.apply(
        pools.endpoint("full", full, {"gpu": "yes"}),
        pools.endpoint("late", late, {"gpu": "yes"}),
        pools.endpoint("other", other),
        pools.route("chat", backend),
    )
    name = f"late/127.0.0.1:{late.port}"
    status = wait_message(pool, "mroute", "chat", f"Served by 1 server; {name} lacks m:latest")
    assert status["lackingModels"] == [{"model": "m:latest", "servers": [name], "count": 1}]
    assert "lackingModels" not in wait_message(pool, "oep", "late", "1 of 1 server up")
    pool.apply(pools.endpoint("late", late, {"gpu": "no"}))
    assert "lackingModels" not in wait_message(pool, "mroute", "chat", "Served by 1 server")


def test_what_the_pods_of_an_endpoint_lack_is_bounded_and_leaves_out_declared_models():
    own = Endpoint(name="it", models=(DeclaredModel(name="declared"),))
    servers = [LiveServer(own, Server(name=f"p{n:02}", url=""), "up") for n in range(40)]
    names = ["declared:latest", *(f"m{n:02}:latest" for n in range(30))]
    servers[0].models = {name: StoredModel(name, "d", {}, None) for name in names}
    apart = LiveServer(Endpoint(name="apart"), Server(name="s", url=""), "up")
    view = gateway("up", "up")
    view.report.lacking_by_endpoint = _lacking_by_endpoint([*servers, apart])
    assert list(view.report.lacking_by_endpoint) == ["it"]
    status = derive(ENDPOINT, [view])
    assert [(e["model"], len(e["servers"]), e["count"]) for e in status["lackingModels"]] == [
        (name, 10, 39) for name in names[1:11]
    ]
    assert message(status) == (
        "2 of 2 servers up; p01, p02, p03 and 36 more lack m00:latest, m01:latest, m02:latest; "
        "see lackingModels for more"
    )


def lacking(*servers):
    view, models = gateway("up", "up"), [LackingModel(model="m", servers=servers, count=len(servers))]
    view.report.lacking_by_endpoint, view.report.routes[0].lacking = {"it": models}, models
    return view


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_lacking_changes_only_once_no_gateway_sees_it_so(kind):
    whole = gateway("up", "up")
    sound, status = derive(kind, [whole]), derive(kind, [lacking("b")])
    assert message(status).endswith("; b lacks m")
    assert derive(kind, [lacking("b"), whole], sound, LATER) == sound
    for other in (lacking("b"), GatewayView("quiet", True, "current"), gateway("unknown", "unknown")):
        assert derive(kind, [whole, lacking("a", "b"), other], status, LATER) == status
    assert derive(kind, [whole], status) == sound


@pytest.mark.parametrize(
    ("health", "pull", "expected"),
    [
        ("up", None, "2 of 2 servers up"),
        ("up", Pull("a", "Pulling", 40), "2 of 2 servers up; pulling a to b (40%)"),
        ("up", Pull("a", "Failed", message="no such"), "2 of 2 servers up; cannot pull a to b: no such"),
        ("down", Pull("a"), "a: refused; b: refused"),
        ("down", Pull("a", "Pulling", 40), "pulling a to b (40%); a: refused; b: refused"),
    ],
)
def test_ready_shows_a_pull(health, pull, expected):
    def pulls(_, server):
        return [pull] if pull and server == "b" else []

    deriver = StatusDeriver(
        Compiled(DECLARING, ()), MergedReports([gateway(health, health)]), NOON, pulls=pulls
    )
    assert (
        message(deriver.status({"kind": ENDPOINT, "metadata": {"name": "it", "generation": 1}})) == expected
    )


def test_a_route_points_to_the_pull_of_its_model():
    view = gateway("down", "up")
    view.report.routes[0].missing = ["a:latest"]
    status = derive(ROUTE, [view], snapshot=DECLARING)
    assert message(status) == "No server has a:latest; see the pull on endpoint it"


@pytest.mark.parametrize("kind", KINDS)
def test_reports_of_an_earlier_and_of_a_later_release_are_read(kind):
    server = {"endpoint": "it", "health": "up", "version": "1.0"}
    earlier = {
        "servers": [server | {"name": name, "models": [f"{name}:latest"]} for name in "ab"],
        "routes": [{"name": "it", "servers": 1}],
    }
    later = {part: [entry | {"new": 1} for entry in entries] for part, entries in earlier.items()} | {
        "new": 1
    }
    for report in (earlier, later):
        view = GatewayView("g", True, "current", Report.model_validate(report))
        assert derive(kind, [view]) == derive(kind, [gateway("up", "up")])
