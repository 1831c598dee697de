"""The Valkey that the chart runs, or is given."""

import os

import pytest
import valkey

from tests.chart.test_render import gateway_settings, operator_settings, pod, render
from tests.chart.test_sessions import GATEWAYS, POSTGRES
from tests.lab.processes import CommandError, run
from tests.lab.tools import program
from tests.lab.valkey import PASSWORD, Valkey


@pytest.fixture(scope="module")
def default():
    return render()


def environment(objects, workload):
    variables = pod(objects, workload)["spec"]["containers"][0].get("env", [])
    return [each for each in variables if "VALKEY" in each["name"]]


def test_valkey_and_every_gateway_get_the_operators_password(default):
    [password] = environment(default, "corral-valkey")
    secret = operator_settings(default)["valkey_secret"]
    assert password["valueFrom"] == {"secretKeyRef": {"name": secret, "key": "password"}}
    url = {"name": "CORRAL_VALKEY", "value": f"valkey://:$({password['name']})@corral-valkey:6379"}
    for workload in GATEWAYS:
        assert environment(default, workload) == [password, url]  # $(NAME) sees only earlier entries


def test_its_command_asks_for_the_password_and_saves_nothing(default, tmp_path):
    shell, flag, script = pod(default, "corral-valkey")["spec"]["containers"][0]["command"]
    server = Valkey(tmp_path)
    on_loopback = script.replace(" <<END", f" --bind 127.0.0.1 --port {server.port} <<END")
    path = f"PATH={program('valkey-server').parent}:{os.environ['PATH']}"
    with pytest.raises(CommandError, match="VALKEY_PASSWORD"):
        run(["env", path, "VALKEY_PASSWORD=", shell, flag, on_loopback])

    server.command = ["env", path, f"VALKEY_PASSWORD={PASSWORD}", shell, flag, on_loopback]
    with server, server.client() as client:
        assert client.config_get("save", "appendonly") == {"save": "", "appendonly": "no"}
        with valkey.Valkey("127.0.0.1", server.port) as stranger, pytest.raises(valkey.AuthenticationError):
            stranger.ping()


def test_only_gateways_may_reach_it(default):
    def selected(selector):
        names = [*GATEWAYS, "corral-operator", "corral-valkey"]
        return [
            name for name in names if selector.items() <= pod(default, name)["metadata"]["labels"].items()
        ]

    policy = default["NetworkPolicy", "corral-valkey"]["spec"]
    [rule] = policy["ingress"]
    assert [selected(peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == [GATEWAYS]
    assert selected(policy["podSelector"]["matchLabels"]) == ["corral-valkey"]
    assert selected(default["Service", "corral-valkey"]["spec"]["selector"]) == ["corral-valkey"]


@pytest.mark.parametrize(
    ("values", "user"),
    [({}, 999), ({"podSecurityContext": {"runAsUser": 5}}, 5), ({"valkey": {"runAsUser": None}}, None)],
)
def test_its_user(values, user):
    assert pod(render(values), "corral-valkey")["spec"]["securityContext"].get("runAsUser") == user


@pytest.mark.parametrize(
    ("values", "count"),
    [
        ({}, 3),
        ({"sessions": POSTGRES}, 2),
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 4}}}, 5),
        ({"gateway": {"replicas": 0}, "sessions": {"enabled": False}}, 1),
    ],
)
def test_replicas_counts_every_gateway(monkeypatch, values, count):
    assert gateway_settings(render(values), monkeypatch)["replicas"] == count


@pytest.mark.parametrize("enabled", [True, False])
def test_with_your_own_or_none_the_chart_runs_none(monkeypatch, enabled):
    secret = {"name": "mine", "key": "uri"}
    objects = render({"valkey": {"enabled": enabled, "external": {"secretRef": secret}}})
    assert "corral-valkey" not in {name for _, name in objects}
    assert operator_settings(objects)["valkey_secret"] is None
    url = {"name": "CORRAL_VALKEY", "valueFrom": {"secretKeyRef": secret}}
    for workload in GATEWAYS:
        assert environment(objects, workload) == ([url] if enabled else [])
        assert gateway_settings(objects, monkeypatch, workload)["replicas"] == (3 if enabled else 1)
