"""Where the chart puts chats."""

import pytest

from corral_operator.listing import GATEWAY_SELECTOR
from tests.chart.test_render import gateway_settings, pod, render

GATEWAYS = ["corral", "corral-sessions"]
POSTGRES = {"database": {"secretRef": {"name": "chats", "key": "uri"}}}


@pytest.fixture
def chat_flags(monkeypatch):
    def read(objects, workload):
        settings = gateway_settings(objects, monkeypatch, workload)
        names = ("database", "session_ttl", "default_model", "no_sessions", "sessions_url")
        return {name: settings[name] for name in names if settings[name]}

    return read


def test_the_operator_finds_both_kinds_of_gateway_and_all_else_only_its_own():
    objects = render()

    def selected(selector):
        return [
            name for name in GATEWAYS if selector.items() <= pod(objects, name)["metadata"]["labels"].items()
        ]

    assert selected(dict(pair.split("=") for pair in GATEWAY_SELECTOR.split(","))) == GATEWAYS
    for kind, name in zip(("Deployment", "StatefulSet"), GATEWAYS, strict=True):
        assert selected(objects["Service", name]["spec"]["selector"]) == [name]
        assert selected(objects[kind, name]["spec"]["selector"]["matchLabels"]) == [name]


def test_one_gateway_keeps_the_chats_and_the_others_hand_them_to_it(chat_flags):
    objects = render({"sessions": {"ttl": "30d"}, "gateway": {"defaultModel": "smol:1b"}})
    assert chat_flags(objects, "corral") == {
        "default_model": "smol:1b",
        "sessions_url": "http://corral-sessions:2330",
    }
    assert chat_flags(objects, "corral-sessions") == {"default_model": "smol:1b", "session_ttl": "30d"}
    assert chat_flags(render(), "corral-sessions") == {}


def test_the_claim_takes_a_size_and_a_class():
    objects = render({"sessions": {"storage": {"size": "5Gi", "storageClass": "fast"}}})
    spec = objects["PersistentVolumeClaim", "corral-sessions"]["spec"]
    assert (spec["resources"]["requests"]["storage"], spec["storageClassName"]) == ("5Gi", "fast")
    assert "storageClassName" not in render()["PersistentVolumeClaim", "corral-sessions"]["spec"]


def test_with_postgresql_every_gateway_gets_the_url_from_the_secret(chat_flags):
    zone = {"name": "TZ", "value": "UTC"}
    objects = render({"sessions": {**POSTGRES, "ttl": "12h"}, "gateway": {"extraEnv": [zone]}})
    assert "corral-sessions" not in {name for _, name in objects}
    assert chat_flags(objects, "corral") == {"session_ttl": "12h"}
    url = {"name": "CORRAL_DATABASE", "valueFrom": {"secretKeyRef": {"name": "chats", "key": "uri"}}}
    first, *_, last = pod(objects, "corral")["spec"]["containers"][0]["env"]
    assert (first, last) == (url, zone)


@pytest.mark.parametrize("others", [{}, {**POSTGRES, "ttl": "12h"}])
def test_turned_off_nothing_of_them_is_left(chat_flags, others):
    objects = render({"sessions": {"enabled": False, **others}})
    assert "corral-sessions" not in {name for _, name in objects}
    assert chat_flags(objects, "corral") == {"no_sessions": True}
    assert "CORRAL_DATABASE" not in str(pod(objects, "corral"))
