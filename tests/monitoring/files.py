"""The alerts and the dashboard, as the chart ships them."""

import json

import yaml

from tests.lab.tools import ROOT

ALERTS = ROOT / "charts/corral/files/alerts.yaml"
RULES = {
    rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
}
DASHBOARD = json.loads((ROOT / "charts/corral/files/dashboard.json").read_text())


def panel_queries(namespace):
    """By panel title, with the variables filled in as Grafana would."""
    return {
        panel["title"]: [
            target["expr"]
            .replace("$namespace", namespace)
            .replace("$__rate_interval", "5m")
            .replace("$__range", "1h")
            for target in panel["targets"]
        ]
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
    }
