"""The PodMonitor, the PrometheusRule and the dashboard's ConfigMap."""

import json
import re

import pytest

from tests.chart.test_render import pod, render
from tests.lab.processes import CommandError
from tests.lab.prometheus import promtool
from tests.monitoring.files import DASHBOARD, RULES

PARTS = {
    "podMonitor": ("PodMonitor", "corral"),
    "prometheusRule": ("PrometheusRule", "corral"),
    "dashboard": ("ConfigMap", "corral-dashboard"),
}
VALUES = {"metrics": {part: {"enabled": True, "labels": {"for": part}} for part in PARTS}}


@pytest.fixture(scope="module")
def pools():
    return {namespace: render(VALUES, namespace=namespace) for namespace in ("123", "n" * 63)}


def test_each_part_has_its_own_labels(pools):
    for part, name in PARTS.items():
        metadata = pools["123"][name]["metadata"]
        assert (metadata["namespace"], metadata["labels"]["for"]) == ("123", part)
    assert pools["123"][PARTS["dashboard"]]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_a_label_must_be_text():
    with pytest.raises(CommandError, match="dashboard/labels/grafana_dashboard"):
        render({"metrics": {"dashboard": {"labels": {"grafana_dashboard": 1}}}})


def test_the_pod_monitor_scrapes_each_pod_once(pools):
    objects = pools["123"]
    monitor = objects[PARTS["podMonitor"]]["spec"]
    names = {endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]}
    [among] = monitor["selector"]["matchExpressions"]
    for name, number in {"corral": 2331, "corral-sessions": 2331, "corral-operator": 2332}.items():
        metadata, [container] = pod(objects, name)["metadata"], pod(objects, name)["spec"]["containers"]
        assert monitor["selector"]["matchLabels"].items() <= metadata["labels"].items()
        assert metadata["labels"][among["key"]] in among["values"]
        assert [port["containerPort"] for port in container["ports"] if port["name"] in names] == [number]
        assert "prometheus.io/scrape" not in metadata.get("annotations", {})


def test_the_rules_watch_only_their_own_pool(pools, tmp_path):
    for namespace, objects in pools.items():
        spec = objects[PARTS["prometheusRule"]]["spec"]
        (tmp_path / "rules.yaml").write_text(json.dumps(spec))
        assert f"{len(RULES)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")
        for rule in spec["groups"][0]["rules"]:
            assert set(re.findall(r"corral_\w+(.[^,}]*)", rule["expr"])) == {f'{{namespace="{namespace}"'}
            assert rule["annotations"] == RULES[rule["alert"]]["annotations"]


def test_the_dashboards_of_two_pools_do_not_collide(pools):
    names = set()
    for namespace, objects in pools.items():
        [(file, text)] = objects[PARTS["dashboard"]]["data"].items()
        dashboard = json.loads(text)
        assert dashboard["panels"] == DASHBOARD["panels"]
        variables = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
        assert variables["namespace"]["current"]["value"] == namespace
        assert len(dashboard["uid"]) <= 40  # Grafana's limit
        names.update((file, dashboard["uid"], dashboard["title"]))
    assert len(names) == 6
