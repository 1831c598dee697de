from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_operator.events import transitions
from corral_operator.reports import GatewayView, MergedReports
from corral_operator.status import StatusDeriver
from corral_pool.report import Report, RouteReport, ServerReport
from corral_pool.snapshot import Backend, Endpoint, Route, Server, Snapshot
from corral_pool.verdicts import Compiled, Problem, Verdict
from tests.operator.harness import condition

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
LATER = NOON + timedelta(hours=1)
ENDPOINT, ROUTE = KINDS = ("OllamaEndpoint", "ModelRoute")
SNAPSHOT = Snapshot(
    endpoints=(Endpoint(name="it", servers=tuple(Server(name=name, url=f"http://{name}") for name in "ab")),),
    routes=(Route(name="it", names=("it:latest",), backends=(Backend(model="a:latest"),)),),
)


def gateway(a, b, name="g", problem="refused", ready=True, degraded=""):
    """Server a has the model a, and b has b."""
    servers = [
        ServerReport(
            endpoint="it",
            name=server,
            health=health,
            problem=problem if health == "down" else "",
            degraded=degraded if server == "a" else "",
            version="1.0" if health == "up" else "",
            models=[f"{server}:latest"] if health != "unknown" else [],
        )
        for server, health in (("a", a), ("b", b))
    ]
    routes = [RouteReport(name="it", servers=int(a == "up"), missing=["a:latest"] if a == "unknown" else [])]
    return GatewayView(name, ready, "current", Report(servers=servers, routes=routes))


def derive(kind, views, last=None, now=NOON, generation=1, snapshot=SNAPSHOT, problems=()):
    compiled = Compiled(snapshot, (Verdict(kind, "it", problems),))
    resource = {"kind": kind, "metadata": {"name": "it", "generation": generation}, "status": last or {}}
    return StatusDeriver(compiled, MergedReports(views), now).status(resource)


def ready(status):
    return condition(status, "Ready")["status"], condition(status, "Ready")["reason"]


healths = st.sampled_from(["up", "down", "unknown"])
names = st.sampled_from("ghi")
views = st.one_of(
    st.builds(gateway, healths, healths, names, st.sampled_from(["refused", "timed out"]), st.booleans()),
    st.builds(gateway, healths, healths, names, degraded=st.sampled_from(["hangs", "resets"])),
    st.builds(GatewayView, names, st.booleans(), st.sampled_from(["current", "failed"])),
)


@given(st.sampled_from(KINDS), st.lists(st.lists(views, max_size=3), min_size=1, max_size=5))
def test_the_same_facts_never_cause_a_second_write_or_event(kind, history):
    status = {}
    for views in history:
        status = derive(kind, views, status)
        assert derive(kind, views[::-1], status, LATER) == status
        assert list(transitions(status, status)) == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "views",
    [
        [gateway("unknown", "unknown")],
        [gateway("up", "down"), gateway("unknown", "unknown")],
        [gateway("up", "down"), gateway("down", "down", problem="no route")],
        [gateway("unknown", "unknown"), gateway("down", "down")],
        [GatewayView("quiet", True, "current"), gateway("down", "down")],
        [gateway("up", "down"), GatewayView("starting", False, "failed")],
        [gateway("up", "down"), gateway("up", "up", ready=False)],
    ],
)
def test_fresh_quiet_and_disagreeing_gateways_change_nothing(kind, views):
    status = derive(kind, [gateway("up", "down")])
    assert ready(status) == ("True", "Ready")
    assert derive(kind, views, status, LATER) == status


def test_an_endpoint_lists_its_servers_and_the_models_of_live_ones():
    status = derive(ENDPOINT, [gateway("up", "down")], derive(ENDPOINT, [gateway("up", "up")]))
    assert (status["readyServers"], status["models"]) == ("1/2", ["a:latest"])
    assert status["servers"] == [
        {"name": "a", "ready": True, "version": "1.0"},
        {"name": "b", "ready": False, "message": "refused", "version": "1.0"},
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_resource_is_unknown_until_probed(kind):
    status = derive(kind, [gateway("unknown", "unknown")])
    assert ready(status) == ("Unknown", "Probing")
    assert list(transitions({}, status)) == []


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_condition_that_turns_gets_a_new_time(kind):
    before = derive(kind, [gateway("up", "up")])
    status = derive(kind, [gateway("down", "down")], before, LATER, generation=2)
    assert ready(status) == ("False", "ServersDown")
    assert [
        (c["type"], c["lastTransitionTime"][11:13], c["observedGeneration"]) for c in status["conditions"]
    ] == [
        ("Accepted", "12", 2),
        ("ResolvedRefs", "12", 2),
        ("Programmed", "12", 2),
        ("Ready", "13", 2),
    ]


def test_an_edited_route_does_not_inherit_readiness():
    before = derive(ROUTE, [gateway("up", "up")])
    assert ready(derive(ROUTE, [gateway("unknown", "up")], before, generation=2)) == ("Unknown", "Probing")


@pytest.mark.parametrize("kind", KINDS)
def test_programmed_needs_a_gateway_and_every_ready_one(kind):
    assert ready(derive(kind, [])) == ("False", "NoGateway")
    assert ready(derive(kind, [gateway("up", "up", ready=False)])) == ("False", "NoGateway")
    status = derive(kind, [gateway("up", "up"), GatewayView("h", True, "failed", problem="is mute")])
    assert ready(status) == ("False", "GatewayBehind")
    assert condition(status, "Programmed")["message"] == "Gateway h is mute"


def test_losing_every_gateway_does_not_blame_the_servers():
    before = derive(ENDPOINT, [gateway("up", "up")])
    assert [event.reason for event in transitions(before, derive(ENDPOINT, [], before))] == ["NoGateway"]


def test_a_service_without_pods_says_so():
    status = derive(ENDPOINT, [gateway("up", "up")], snapshot=Snapshot(endpoints=(Endpoint(name="it"),)))
    assert (ready(status), status["readyServers"]) == (("False", "NoServers"), "0/0")


def test_ready_repeats_the_first_fault_at_a_length_that_fits_an_event():
    problem = Problem("ResolvedRefs", "SecretNotFound", "spec.auth", "x" * 5000)
    status = derive(ENDPOINT, [gateway("up", "up")], snapshot=Snapshot(), problems=(problem,))
    assert [c["reason"] for c in status["conditions"]] == [
        "Accepted",
        "SecretNotFound",
        "Invalid",
        "SecretNotFound",
    ]
    assert condition(status, "Ready")["message"].startswith("spec.auth: xxx")
    assert len(condition(status, "Ready")["message"]) <= 1024


def differing(*models, b="up"):
    view = gateway("up", b)
    view.report.mixed_digests = view.report.routes[0].mixed_digests = list(models)
    return view


@pytest.mark.parametrize("kind", KINDS)
def test_differing_digests_show_until_every_gateway_sees_them_agree(kind):
    status = derive(kind, [differing("a:latest"), gateway("up", "up")])
    assert (status["mixedDigests"], ready(status)) == (["a:latest"], ("True", "Ready"))
    assert "digests differ between servers for a:latest" in condition(status, "Ready")["message"]
    assert derive(kind, [gateway("up", "unknown")], status) == status
    assert derive(kind, [gateway("up", "up")], status) == derive(kind, [gateway("up", "up")])


def test_only_endpoints_that_have_a_differing_model_show_it():
    assert derive(ENDPOINT, [differing("A:latest", "c:latest")])["mixedDigests"] == ["a:latest"]
    openai = Snapshot(endpoints=(SNAPSHOT.endpoints[0].model_copy(update={"protocol": "OpenAI"}),))
    assert derive(ENDPOINT, [differing("a:latest")], snapshot=openai)["mixedDigests"] == []


@pytest.mark.parametrize(
    ("backends", "reason", "message"),
    [
        ([{"model": "a", "weight": 0}], "NoBackends", "Every backend has weight 0"),
        ([{"model": "a"}, {"model": "b", "weight": 0}], "ModelNotFound", "No server has a"),
        (
            [{"model": "a", "selector": [{"key": "gpu", "operator": "Exists"}]}],
            "ModelNotFound",
            "No selected server has a",
        ),
    ],
)
def test_a_route_that_rules_out_its_servers_does_not_call_them_down(backends, reason, message):
    snapshot = Snapshot(routes=(Route(name="it", names=("it:latest",), backends=backends),))
    view = GatewayView(
        "g", True, "current", Report(routes=[RouteReport(name="it", servers=0, missing=["a"])])
    )
    found = condition(derive(ROUTE, [view], snapshot=snapshot), "Ready")
    assert (found["status"], found["reason"], found["message"]) == ("False", reason, message)


def test_each_transition_is_one_event():
    status, seen = {}, []
    for a, b in [("unknown", "unknown"), ("up", "up"), ("up", "down"), ("down", "down"), ("down", "up")]:
        before, status = status, derive(ENDPOINT, [gateway(a, b)], status)
        seen.append([(event.type, event.reason) for event in transitions(before, status)])
    assert seen == [
        [],
        [("Normal", "Ready")],
        [("Warning", "ServerDown")],
        [("Warning", "ServerDown"), ("Warning", "ServersDown")],
        [("Normal", "ServerUp"), ("Normal", "Ready")],
    ]


def test_a_server_is_degraded_until_every_gateway_finds_it_sound():
    sound = derive(ENDPOINT, [gateway("up", "up")])
    status = derive(ENDPOINT, [gateway("up", "up"), gateway("up", "up", degraded="m hangs")], sound)
    assert [server.get("degraded") for server in status["servers"]] == ["m hangs", None]
    assert ready(status) == ("True", "Ready")
    assert condition(status, "Ready")["message"] == "2 of 2 servers up; a is degraded: m hangs"
    assert [(e.type, e.reason) for e in transitions(sound, status)] == [("Warning", "ServerDegraded")]
    for views in (
        [gateway("up", "up"), GatewayView("quiet", True, "current")],
        [gateway("up", "up", degraded="a resets"), gateway("up", "up", degraded="m hangs")],
    ):
        assert derive(ENDPOINT, views, status, LATER) == status
    assert derive(ENDPOINT, [gateway("up", "up")], status) == sound
    assert [(e.type, e.reason) for e in transitions(status, sound)] == [("Normal", "ServerRecovered")]
    down = derive(ENDPOINT, [gateway("down", "up", degraded="m hangs")], status)
    assert [event.reason for event in transitions(status, down)] == ["ServerDown"]
