"""The chart as a dependency of another."""

import json
import shutil

import pytest

from tests.chart.test_render import CHART, render
from tests.lab.processes import CommandError


@pytest.fixture
def parent(tmp_path):
    def template(values, **dependency):
        dependencies = [{"name": "corral", "version": "*", **dependency}]
        chart = {"apiVersion": "v2", "name": "site", "version": "1.0.0", "dependencies": dependencies}
        (tmp_path / "Chart.yaml").write_text(json.dumps(chart))
        return render(values, chart=tmp_path)

    shutil.copytree(CHART, tmp_path / "charts/corral")
    return template


def test_it_renders_as_it_does_alone(parent):
    values = {"gateway": {"replicas": 3}, "metrics": {"prometheusRule": {"enabled": True}}}
    given = {"global": {"domain": "example.com"}, "llm": {"enabled": True, **values}}
    assert parent(given, alias="llm", condition="llm.enabled") == render(values)


def test_usage_can_be_on_without_chats(parent):
    values = {"sessions": {"enabled": False}, "usage": {"enabled": True}}
    assert parent({"corral": values}) == render(values)


def test_the_parents_condition_turns_it_off(parent):
    assert parent({"corral": {"enabled": False}}, condition="corral.enabled") == {}


def test_with_no_condition_enabled_false_is_not_ignored(parent):
    with pytest.raises(CommandError, match="give this dependency a `condition`"):
        parent({"corral": {"enabled": False}})
