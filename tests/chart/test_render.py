"""What the chart renders. tests/cluster shows that it runs."""

import json
import os
import tomllib

import pytest
import typer
import yaml

from corral_gateway.cli import app
from corral_operator.cli import app as operator_app
from tests.lab.processes import CommandError, run
from tests.lab.tools import ROOT, program

CHART = ROOT / "charts" / "corral"
DEPLOYMENTS = ["corral", "corral-operator"]


def render(values=None, release="pool", namespace="llm", chart=CHART):
    """The objects by kind and name."""
    command = [program("helm"), "template", release, chart, f"--namespace={namespace}", "--values=-"]
    documents = list(filter(None, yaml.safe_load_all(run(command, input=json.dumps(values or {})))))
    objects = {(document["kind"], document["metadata"]["name"]): document for document in documents}
    assert len(objects) == len(documents)
    return objects


def pod(objects, name):
    return objects["StatefulSet" if name == "corral-sessions" else "Deployment", name]["spec"]["template"]


@pytest.fixture(scope="module")
def default():
    return render()


def test_names_do_not_depend_on_the_release(default):
    assert default.keys() == {
        *((kind, "corral") for kind in ("Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy")),
        ("Pod", "corral-test"),
        *((kind, "corral-valkey") for kind in ("Deployment", "Service", "NetworkPolicy")),
        *((kind, "corral-sessions") for kind in ("StatefulSet", "Service", "PersistentVolumeClaim")),
        *((kind, "corral-operator") for kind in ("Deployment", "ServiceAccount", "Role", "RoleBinding")),
    }
    assert {item["metadata"]["namespace"] for item in default.values()} == {"llm"}


def test_it_renders_the_same_every_time(default):
    assert render() == default


def test_its_version_is_that_of_the_package(default):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert pod(default, "corral")["spec"]["containers"][0]["image"] == f"localhost/corral:{version}"


def test_the_service_leads_only_to_the_client_port_of_gateways(default):
    service = default["Service", "corral"]["spec"]
    [container] = pod(default, "corral")["spec"]["containers"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert {port["port"]: numbers[port["targetPort"]] for port in service["ports"]} == {
        11434: 2330,
        2330: 2330,
    }
    selected = [
        d for d in DEPLOYMENTS if service["selector"].items() <= pod(default, d)["metadata"]["labels"].items()
    ]
    assert selected == ["corral"]


def test_gateways_need_the_snapshot_and_get_no_token(default):
    spec = pod(default, "corral")["spec"]
    assert spec["volumes"] == [{"name": "snapshot", "secret": {"secretName": "corral-snapshot"}}]
    assert spec["automountServiceAccountToken"] is False


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_service_links_cannot_set_corral_port(default, deployment):
    assert pod(default, deployment)["spec"]["enableServiceLinks"] is False


def test_the_operator_can_delete_nothing_and_change_no_spec(default):
    rules = default["Role", "corral-operator"]["rules"]
    granted = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}
    assert {grant for grant in granted if grant[1] not in ("get", "list", "watch")} == {
        ("ollamaendpoints/status", "patch"),
        ("modelroutes/status", "patch"),
        ("events", "create"),
        *(
            (resource, verb)
            for resource in ("secrets", "configmaps", "leases")
            for verb in ("create", "update")
        ),
    }


@pytest.mark.parametrize(
    ("component", "deployment"), [("gateway", "corral"), ("operator", "corral-operator")]
)
def test_pod_values_reach_their_pod_alone(default, component, deployment):
    placement = {
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAffinity": {}},
        "priorityClassName": "high",
        "topologySpreadConstraints": [{"topologyKey": "zone", "labelSelector": {"matchLabels": {"a": "b"}}}],
    }
    values = {
        **placement,
        "resources": {"limits": {"memory": "1Gi"}},
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "extraVolumes": [{"name": "more", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        "podLabels": {"team": "ml", "app.kubernetes.io/component": "would-break-the-selector"},
        "podAnnotations": {"prometheus.io/scrape": "false"},
    }
    objects = render({component: values})
    metadata, spec = pod(objects, deployment)["metadata"], pod(objects, deployment)["spec"]
    assert {field: spec[field] for field in placement} == placement
    assert spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert spec["containers"][0]["env"][-1] == {"name": "TZ", "value": "UTC"}
    assert spec["volumes"][1:] == values["extraVolumes"]
    assert spec["containers"][0]["volumeMounts"][1:] == values["extraVolumeMounts"]
    assert metadata["labels"] == {**pod(default, deployment)["metadata"]["labels"], "team": "ml"}
    assert metadata["annotations"]["prometheus.io/scrape"] == "false"
    [other] = set(DEPLOYMENTS) - {deployment}
    assert pod(objects, other) == pod(default, other)


def test_shared_values_reach_both_pods():
    image = {"repository": "registry.example/corral", "tag": "1.10", "pullPolicy": "Always"}
    objects = render(
        {"image": image, "imagePullSecrets": [{"name": "pull"}], "metrics": {"scrapeAnnotations": False}}
    )
    for deployment in DEPLOYMENTS:
        template = pod(objects, deployment)
        [container] = template["spec"]["containers"]
        assert (container["image"], container["imagePullPolicy"]) == (
            "registry.example/corral:1.10",
            "Always",
        )
        assert template["spec"]["imagePullSecrets"] == [{"name": "pull"}]
        assert "annotations" not in template["metadata"]


def gateway_settings(objects, monkeypatch, workload="corral"):
    """What the gateway's own command line makes of the rendered arguments."""
    command = typer.main.get_command(app).commands["serve"]
    for name in [name for name in os.environ if name.startswith("CORRAL_")]:
        monkeypatch.delenv(name)
    return command.make_context("serve", pod(objects, workload)["spec"]["containers"][0]["args"][1:]).params


def operator_settings(objects):
    arguments = pod(objects, "corral-operator")["spec"]["containers"][0]["args"]
    return typer.main.get_command(operator_app).make_context("operator", list(arguments)).params


def test_the_request_log_can_be_turned_off(default, monkeypatch):
    assert not gateway_settings(default, monkeypatch)["no_request_log"]
    assert gateway_settings(render({"gateway": {"requestLog": False}}), monkeypatch)["no_request_log"]


def test_truncation_can_be_turned_on(default, monkeypatch):
    assert not gateway_settings(default, monkeypatch)["truncate"]
    assert gateway_settings(render({"gateway": {"truncate": True}}), monkeypatch)["truncate"]


def test_access_values_reach_the_gateway(default, monkeypatch):
    names = ("allow_origin", "allow_host", "allow_delete", "ollama_version", "max_body_mib")
    values = {
        "allowOrigins": ["https://chat.example", "*"],
        "allowHosts": ["*.example"],
        "allowDelete": True,
        "ollamaVersion": "0.12.0",
        "maxBodyMiB": 2_000_000,
    }
    given = gateway_settings(render({"gateway": values}), monkeypatch)
    assert json.loads(json.dumps([given[name] for name in names])) == list(values.values())
    plain = gateway_settings(default, monkeypatch)
    assert [plain[name] or None for name in names] == [None, None, None, None, 100]


def test_the_service_takes_a_type_and_annotations():
    service = render({"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}})["Service", "corral"]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == ("LoadBalancer", {"a": "b"})


def test_names_that_look_like_numbers_stay_text():
    deployment = render(release="123", namespace="456")["Deployment", "corral"]
    assert deployment["metadata"]["namespace"] == "456"
    assert deployment["spec"]["template"]["metadata"]["labels"]["app.kubernetes.io/instance"] == "123"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"gateway": {"replica": 3}}, "replica"),
        ({"gateway": {"replicas": -1}}, "gateway/replicas"),
        ({"gateway": {"allowOrigins": ["chat.example"]}}, "gateway/allowOrigins"),
        ({"gateway": {"allowOrigins": ["https://chat.example/app"]}}, "gateway/allowOrigins"),
        ({"gateway": {"allowHosts": ["https://llm.example"]}}, "gateway/allowHosts"),
        ({"gateway": {"allowDelete": "false"}}, "gateway/allowDelete"),
        ({"gateway": {"truncate": "false"}}, "gateway/truncate"),
        ({"gateway": {"ollamaVersion": "latest"}}, "gateway/ollamaVersion"),
        ({"gateway": {"maxBodyMiB": 0}}, "gateway/maxBodyMiB"),
        ({"gateway": {"defaultModel": "two words"}}, "gateway/defaultModel"),
        ({"sessions": {"enabled": "false"}}, "sessions/enabled"),
        ({"sessions": {"ttl": "a month"}}, "sessions/ttl"),
        ({"sessions": {"ttl": "0h"}}, "sessions/ttl"),
        ({"sessions": {"storage": {"size": "1GB"}}}, "sessions/storage/size"),
        ({"sessions": {"database": {"url": "postgresql://db/chats"}}}, "sessions/database"),
        ({"usage": {"enabled": "true"}}, "usage/enabled"),
        ({"usage": {"timezone": "+02:00"}}, "usage/timezone"),
        ({"tls": {"serverName": "https://llm.example"}}, "tls/serverName"),
        ({"valkey": {"external": {"url": "valkey://mine"}}}, "valkey/external"),
        ({"service": None}, "missing property 'service'"),
        ({"enabled": "no"}, "enabled"),
        ({"service": {"ipFamilyPolicy": "IPv6"}}, "service/ipFamilyPolicy"),
        ({"service": {"type": "Nodeport"}}, "service/type"),
        ({"image": {"tag": 1.10}}, "image/tag"),
        ({"gateway": {"shutdown": {"graceSeconds": "15m"}}}, "gateway/shutdown/graceSeconds"),
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "minReplicas must not be above"),
        ({"gateway": {"autoscaling": {"enabled": True}, "resources": None}}, "requests.cpu"),
        ({"sidecar": {"namespaces": ["*"]}}, "sidecar/namespaces"),
        ({"sidecar": {"namespaces": "apps"}}, "sidecar/namespaces"),
        (
            {"sidecar": {"namespaces": ["a"]}, "operator": {"podLabels": {"corral.dev/inject": "llm"}}},
            "podLabels",
        ),
        ({"serviceNamespaces": ["gpu", "gpu"]}, "serviceNamespaces"),
        ({"networkPolicy": {"monitoring": [{"namespace": "watch"}]}}, "networkPolicy/monitoring"),
        ({"ingress": {"enabled": True}}, "ingress.hosts"),
        ({"ingress": {"hosts": ["https://llm.example"]}}, "ingress/hosts"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(CommandError, match=named):
        render(values)


def test_the_pods_meet_the_restricted_level(apiserver, namespace):
    apiserver.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    items = {"apiVersion": "v1", "kind": "List", "items": list(render(namespace=namespace).values())}
    created = apiserver.kubectl("create", "--warnings-as-errors", "--filename=-", input=json.dumps(items))
    assert "deployment.apps/corral created" in created
