"""Where the chart puts usage, with and without chats."""

import dataclasses
import shutil

import pytest
import yaml

from corral_gateway.config.settings import Settings
from tests.chart.test_render import CHART, gateway_settings, operator_settings, pod, render
from tests.chart.test_sessions import POSTGRES

KEEPER = "corral-sessions"


def settings_of(objects, monkeypatch, workload):
    """The settings that the gateway would start with. It raises for flags that exclude each other."""
    given = gateway_settings(objects, monkeypatch, workload)
    variables = {each["name"] for each in pod(objects, workload)["spec"]["containers"][0]["env"]}
    given |= {
        "valkey": "valkey://v",
        "database": "postgresql://d" if "CORRAL_DATABASE" in variables else None,
    }
    names = {field.name for field in dataclasses.fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if name in names and value})


def data_folders(objects, workload="corral"):
    env = pod(objects, workload)["spec"]["containers"][0]["env"]
    return [each["value"] for each in env if each["name"] == "XDG_DATA_HOME"]


@pytest.mark.parametrize("place", ["volume", "volume with TLS", "postgresql with TLS"])
@pytest.mark.parametrize(
    ("chats", "given", "usage"),
    [(True, None, True), (True, False, False), (False, None, False), (False, True, True)],
)
def test_every_gateway_starts_and_uses_the_one_ledger(monkeypatch, place, chats, given, usage):
    tls, on_volume = "TLS" in place, "volume" in place
    objects = render(
        {
            "sessions": {"enabled": chats, "ttl": "30d", **({} if on_volume else POSTGRES)},
            "usage": {"enabled": given, "timezone": "America/Port-au-Prince"},
            "tls": {"secretName": "tls" if tls else ""},
        }
    )
    has_keeper = on_volume and (chats or usage)
    kinds = {kind for kind, name in objects if name == KEEPER}
    assert kinds == ({"StatefulSet", "Service", "PersistentVolumeClaim"} if has_keeper else set())
    assert operator_settings(objects)["no_usage"] == (not usage)

    gateways = [settings_of(objects, monkeypatch, name) for name in ["corral", KEEPER][: 1 + has_keeper]]
    replica, keeper = gateways[0], gateways[-1]
    assert (keeper.keeps_chats, keeper.keeps_usage, keeper.ledger_url) == (chats, usage, None)
    assert bool(keeper.database) == ((chats or usage) and not on_volume)
    assert {(each.replicas, each.timezone) for each in gateways} == {
        (2 + has_keeper, "America/Port-au-Prince" if usage else "UTC")
    }
    assert data_folders(objects) == ["/dev/shm"] * usage
    if has_keeper:
        assert data_folders(objects, KEEPER) == []
        url = f"{'https' if tls else 'http'}://{KEEPER}:2330"
        assert (replica.keeps_chats, replica.keeps_usage) == (False, False)
        assert (replica.sessions_url, replica.ledger_url) == (url if chats else None, url if usage else None)
        assert (bool(replica.forward_ca), bool(replica.forward_tls_name)) == (tls, tls)


def test_a_volume_of_the_users_own_can_be_the_data_folder():
    volumes, mounts = [{"name": "own", "emptyDir": {}}], [{"name": "own", "mountPath": "/data"}]
    values = {"gateway": {"extraVolumes": volumes, "extraVolumeMounts": mounts}, "sessions": POSTGRES}
    assert data_folders(render(values)) == []
    values = {"gateway": {"extraEnv": [{"name": "XDG_DATA_HOME", "value": "/own"}]}, "sessions": POSTGRES}
    assert data_folders(render(values)) == ["/own"]


@pytest.mark.parametrize("chats", [True, False])
def test_the_values_of_an_earlier_release_render_as_the_defaults_do(tmp_path, chats):
    """`helm upgrade --reuse-values` puts them in place of the chart's own."""
    file = shutil.copytree(CHART, tmp_path / "corral") / "values.yaml"
    earlier = yaml.safe_load(file.read_text())
    for newer in ("usage", "ollama", "scaleTargets", "aggregatedRoles"):
        del earlier[newer]
    file.write_text(yaml.safe_dump(earlier))
    values = {"sessions": {"enabled": chats}, "sidecar": {"namespaces": ["apps"]}}
    assert render(values, chart=file.parent) == render(values)
