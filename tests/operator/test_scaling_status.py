from datetime import UTC, datetime

import pytest

from corral_operator.conditions import ConditionState
from corral_operator.events import transitions
from corral_operator.reports import GatewayView, MergedReports
from corral_operator.scale_status import ScaleState
from corral_operator.status import StatusDeriver
from corral_pool.pulls import Pull
from corral_pool.report import Report, RouteReport, ServerReport
from corral_pool.snapshot import Backend, DeclaredModel, Endpoint, Route, Scale, Server, Snapshot
from corral_pool.verdicts import Compiled
from tests.operator.harness import condition

ENDPOINT, ROUTE = "OllamaEndpoint", "ModelRoute"
REFUSED = ScaleState(ConditionState("False", "ScaleNotAllowed", "add it to scaleTargets"))
# The Pod, and what the gateway reports of it.
PODS = {
    "silent": ({"ready": False}, {"health": "down", "problem": "its Pod is not ready"}),
    "unready": ({"ready": False}, {"health": "up", "degraded": "its Pod is not ready"}),
    "up": ({}, {"health": "up"}),
    "leaving": ({"ready": False, "terminating": True}, {"health": "down", "problem": "its Pod is not ready"}),
}


def desiring(count):
    return ScaleState(ConditionState("True", "Scaling", "set"), count)


def derive(kind, scale, pod=None, last=None, backend="m:latest", problem="", pulls=()):
    pods = [PODS[pod]] if pod else []
    endpoint = Endpoint(
        name="it",
        servers=[Server(name="o-0", url="http://o", **config) for config, _ in pods],
        models=[DeclaredModel(name="m:latest", problem=problem)],
        scale=Scale(kind="StatefulSet", name="o", min=0, max=2),
    )
    route = Route(name="it", names=["it:latest"], backends=[Backend(model=backend)])
    report = Report(
        servers=[ServerReport(endpoint="it", name="o-0", **said) for _, said in pods],
        routes=[RouteReport(name="it", servers=int(pod == "up"), missing=[] if pod == "up" else [backend])],
    )
    deriver = StatusDeriver(
        Compiled(Snapshot(endpoints=[endpoint], routes=[route]), ()),
        MergedReports([GatewayView("g", True, "current", report)]),
        datetime.now(UTC),
        pulls=lambda *_: pulls,
        scales={"it": scale},
    )
    return deriver.status({"kind": kind, "metadata": {"name": "it", "generation": 1}, "status": last or {}})


def follow(kind, *steps):
    """The reason of `Ready` at each step, and the reasons of all the Warnings."""
    status, reasons, warnings = {}, [], []
    for scale, pod in steps:
        before, status = status, derive(kind, scale, pod, status)
        assert derive(kind, scale, pod, status) == status
        reasons.append(condition(status, "Ready")["reason"])
        warnings += [event.reason for event in transitions(before, status) if event.type == "Warning"]
    return reasons, warnings


@pytest.mark.parametrize(("kind", "unready"), [(ENDPOINT, "Ready"), (ROUTE, "Starting")])
def test_a_start_from_zero_and_the_way_back_warn_of_nothing(kind, unready):
    steps = [(0, None), (1, None), (1, "silent"), (1, "unready"), (1, "up"), (0, "leaving"), (1, "silent")]
    reasons, warnings = follow(kind, *((desiring(count), pod) for count, pod in steps))
    assert reasons == ["ScaledToZero", "Starting", "Starting", unready, "Ready", "ScaledToZero", "Starting"]
    assert warnings == []


def test_a_server_that_has_served_and_goes_down_is_a_fault():
    found = follow(ENDPOINT, (desiring(1), "up"), (desiring(1), "silent"))
    assert found == (["Ready", "ServersDown"], ["ServerDown", "ServersDown"])


@pytest.mark.parametrize(("kind", "unchosen"), [(ENDPOINT, "NoServers"), (ROUTE, "ModelNotFound")])
def test_only_a_chosen_zero_is_ready(kind, unchosen):
    assert condition(derive(kind, desiring(0)), "Ready")["status"] == "True"
    ready = condition(derive(kind, REFUSED), "Ready")
    assert (ready["status"], ready["reason"]) == ("False", unchosen)


def test_a_refusal_shows_in_kubectl_get_and_warns_once():
    assert follow(ENDPOINT, (REFUSED, "up"), (REFUSED, "up")) == (["Ready"] * 2, ["ScaleNotAllowed"])
    status = derive(ENDPOINT, REFUSED, "up")
    assert condition(status, "Ready")["message"] == "1 of 1 server up; not scaling: add it to scaleTargets"
    assert "desiredServers" not in status


def test_reconciling_is_there_only_while_a_model_is_awaited():
    def reconciling(*arguments, **options):
        conditions = derive(ENDPOINT, *arguments, **options)["conditions"]
        return [(each["status"], each["message"]) for each in conditions if each["type"] == "Reconciling"]

    assert reconciling(desiring(1), "up") == []
    assert reconciling(desiring(1), "unready", pulls=[Pull("m:latest")]) == [
        ("True", "Pulling m:latest to o-0 (waiting)")
    ]
    assert reconciling(desiring(0), problem="no such model") == [
        ("True", "Cannot pull m:latest: no such model")
    ]
    assert reconciling(desiring(0)) == []


def test_zero_hides_no_model_that_a_start_would_not_bring():
    for fault in ({"backend": "other:latest"}, {"problem": "no such model"}):
        assert condition(derive(ROUTE, desiring(0), **fault), "Ready")["reason"] == "ModelNotFound"
    status = derive(ENDPOINT, desiring(0), problem="no such model")
    assert "cannot pull m:latest: no such model" in condition(status, "Ready")["message"]
    assert condition(status, "ModelsPulled")["reason"] == "PullFailed"
    assert condition(derive(ENDPOINT, desiring(0)), "ModelsPulled")["status"] == "True"
