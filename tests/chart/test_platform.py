"""The chart's optional parts, and the examples that go with it."""

import json
import re

import pytest
import yaml

from tests.chart.test_render import CHART, gateway_settings, operator_settings, pod, render
from tests.lab.processes import CommandError, run
from tests.lab.tools import ROOT, program

EXAMPLES = ROOT / "examples"
EDGE = {"namespaceSelector": {"matchLabels": {"role": "edge"}}}
EVERYTHING = {
    "sidecar": {
        "namespaces": ["apps", "123"],
        "imagePullSecrets": [{"name": "pull"}],
        "resources": {"limits": {"memory": "128Mi"}},
    },
    "serviceNamespaces": ["default"],
    "aggregatedRoles": True,
    "tls": {"secretName": "pool-tls"},
    "gateway": {"autoscaling": {"enabled": True}, "maxBodyMiB": 250},
    "ingress": {"enabled": True, "hosts": ["llm.example"], "className": "nginx", "tlsSecretName": "tls"},
    "networkPolicy": {"clients": [EDGE]},
}


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def create(apiserver, objects, *options):
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    strict = ["--validate=strict", "--warnings-as-errors"]
    return apiserver.kubectl("create", *strict, *options, "--filename=-", input=items).splitlines()


def test_the_api_server_accepts_everything(apiserver, namespace):
    apiserver.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    small = yaml.safe_load((EXAMPLES / "values/small.yaml").read_text())
    for values in (EVERYTHING, small):
        objects = render(values, namespace=namespace)
        assert len(create(apiserver, objects.values(), "--dry-run=server")) == len(objects)


def test_nothing_is_left_to_drift(everything):
    assert render(EVERYTHING) == everything
    assert "caBundle" not in json.dumps(list(everything.values()))
    assert "replicas" not in everything["Deployment", "corral"]["spec"]
    for template in (CHART / "templates").iterdir():
        if template.name != "_checks.tpl":  # it can refuse an install, and renders nothing
            assert not re.search(r"\b(lookup|Capabilities)\b", template.read_text()), template


def test_two_releases_share_no_object_and_no_pod(everything):
    def places(objects):
        return {(*key, found["metadata"].get("namespace")) for key, found in objects.items()}

    other = render(EVERYTHING, namespace="other")
    assert not places(everything) & places(other)
    for objects, name in ((everything, "llm"), (other, "other")):
        webhook, _for_true = objects["MutatingWebhookConfiguration", f"corral-{name}"]["webhooks"]
        assert webhook["objectSelector"] == {"matchLabels": {"corral.dev/inject": name}}
        assert "namespaceSelector" not in webhook  # so that it can refuse Pods of other namespaces
        assert (webhook["failurePolicy"], webhook["clientConfig"]["service"]["namespace"]) == ("Fail", name)


def test_the_chart_can_bring_the_roles_that_go_with_the_crds(everything):
    roles = list(yaml.safe_load_all((ROOT / "crds/roles.yaml").read_text()))
    for role in roles:
        role["metadata"]["name"] = role["metadata"]["name"].replace("corral.dev", "corral-llm")
    assert [everything["ClusterRole", f"corral-llm:{name}"] for name in ("view", "edit", "admin")] == roles


def test_the_operator_is_told_of_sidecars_and_namespaces(everything):
    given = operator_settings(everything)
    assert list(given["sidecar_namespace"]) == ["apps", "123"]
    assert list(given["service_namespace"]) == ["default"]
    assert list(given["sidecar_pull_secret"]) == ["pull"]
    assert json.loads(given["sidecar_resources"]) == EVERYTHING["sidecar"]["resources"]
    assert given["sidecar_image"] == pod(everything, "corral")["spec"]["containers"][0]["image"]
    assert (given["leader_elect"], given["webhook_configuration"]) == (True, "corral-llm")
    assert everything["Deployment", "corral-operator"]["spec"]["replicas"] == 2


def test_rights_outside_the_namespace_are_few(apiserver, namespace):
    objects = render(EVERYTHING, namespace=namespace)
    create(apiserver, (found for (kind, _), found in objects.items() if "Role" in kind))

    def may(request):
        account = f"--as=system:serviceaccount:{namespace}:corral-operator"
        try:
            return apiserver.kubectl("auth", "can-i", account, *request.split()).strip() == "yes"
        except CommandError:
            return False

    expected = {
        f"patch mutatingwebhookconfigurations/corral-{namespace}": True,
        "patch mutatingwebhookconfigurations/another": False,
        "patch validatingwebhookconfigurations/another": False,
        "list mutatingwebhookconfigurations": False,
        "watch endpointslices -n default": True,
        "update services -n default": False,
        "get secrets -n default": False,
        "list services -n kube-system": False,
    }
    assert {request: may(request) for request in expected} == expected


@pytest.mark.parametrize("name", ["corral", "corral-operator"])
def test_budget_and_spread_select_their_own_pods(everything, name):
    selector = everything["Deployment", name]["spec"]["selector"]
    assert everything["PodDisruptionBudget", name]["spec"]["selector"] == selector
    assert pod(everything, name)["spec"]["topologySpreadConstraints"][0]["labelSelector"] == selector


def test_budget_and_policy_can_be_left_out():
    off = {"enabled": False}
    kinds = {kind for kind, _ in render({**EVERYTHING, "podDisruptionBudget": off, "networkPolicy": off})}
    assert not kinds & {"PodDisruptionBudget", "NetworkPolicy"}


@pytest.mark.parametrize(
    ("values", "seconds"), [({}, (5, 900)), ({"delaySeconds": 0, "graceSeconds": 60}, (0, 60))]
)
def test_the_kubelet_waits_longer_than_the_gateway(monkeypatch, values, seconds):
    objects = render({"gateway": {"shutdown": values}})
    for workload in ("corral", "corral-sessions"):
        given = gateway_settings(objects, monkeypatch, workload)
        assert (given["shutdown_delay"], given["shutdown_grace"]) == seconds
        assert pod(objects, workload)["spec"]["terminationGracePeriodSeconds"] == sum(seconds) + 15


def test_the_admin_port_is_kept_to_the_operator_and_monitoring(everything):
    policy = everything["NetworkPolicy", "corral"]["spec"]
    for workload in ("corral", "corral-sessions"):
        assert (
            policy["podSelector"]["matchLabels"].items()
            <= pod(everything, workload)["metadata"]["labels"].items()
        )
    peers = {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]}
    assert peers[2331] == [
        {"podSelector": everything["Deployment", "corral-operator"]["spec"]["selector"]},
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}},
    ]
    _own, sidecars, edge = peers[2330]
    labelled = {"key": "corral.dev/inject", "operator": "In", "values": ["llm", "true"]}
    assert (sidecars["podSelector"], edge) == ({"matchExpressions": [labelled]}, EDGE)
    assert "from" not in render()["NetworkPolicy", "corral"]["spec"]["ingress"][0]


def test_the_ingress_suits_streams_and_large_bodies(everything, monkeypatch):
    annotations = everything["Ingress", "corral"]["metadata"]["annotations"]
    nginx = {name.removeprefix("nginx.ingress.kubernetes.io/"): value for name, value in annotations.items()}
    assert (nginx["proxy-buffering"], nginx["proxy-body-size"]) == ("off", "250m")
    assert int(nginx["proxy-read-timeout"]) > 3600
    assert list(gateway_settings(everything, monkeypatch)["allow_host"]) == ["llm.example"]


def test_the_http_route_has_no_timeout(monkeypatch):
    objects = render(
        {"httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}], "hosts": ["*.example"]}}
    )
    spec = objects["HTTPRoute", "corral"]["spec"]
    assert (spec["parentRefs"][0]["name"], spec["hostnames"]) == ("edge", ["*.example"])
    assert spec["rules"][0]["timeouts"] == {"request": "0s"}
    assert list(gateway_settings(objects, monkeypatch)["allow_host"]) == ["*.example"]


def test_the_example_ollama_is_accepted_with_its_gpu_lines(apiserver, namespace):
    apiserver.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    text = (EXAMPLES / "in-cluster/ollama.yaml").read_text()
    objects = list(yaml.safe_load_all(re.sub(r"# (runtimeClassName|tolerations|limits|  - )", r"\1", text)))
    spec = objects[1]["spec"]["template"]["spec"]
    assert spec["containers"][0]["resources"]["limits"] == {spec["tolerations"][0]["key"]: 1}
    assert len(create(apiserver, objects, f"--namespace={namespace}", "--dry-run=server")) == 4


def test_the_community_values_match_the_example_ollama():
    values = yaml.safe_load((EXAMPLES / "values/ollama-helm.yaml").read_text())
    _, stateful_set, *_ = yaml.safe_load_all((EXAMPLES / "in-cluster/ollama.yaml").read_text())
    spec = stateful_set["spec"]["template"]["spec"]
    [container] = spec["containers"]
    assert (values["lifecycle"], values["extraEnv"]) == (container["lifecycle"], container["env"])
    assert values["terminationGracePeriodSeconds"] == spec["terminationGracePeriodSeconds"]


def test_sidecars_and_autoscaling_can_be_turned_on_and_off_by_upgrades(apiserver, namespace):
    def upgrade(values):
        place = [f"--kubeconfig={apiserver.kubeconfig}", f"--namespace={namespace}"]
        options = [
            "--install",
            "--skip-crds",
            "--reset-values",
            "--set=sessions.storage.check=false",
            "--values=-",
        ]
        run([program("helm"), "upgrade", "corral", CHART, *place, *options], input=json.dumps(values))
        operators = apiserver.get(namespace, "deployment", "corral-operator")["spec"]["replicas"]
        outside = f"mutatingwebhookconfiguration/corral-{namespace}", f"clusterrole/corral-{namespace}"
        return operators, len(apiserver.kubectl("get", *outside, "--ignore-not-found", "-oname").split())

    plain = {"networkPolicy": {"enabled": False}}
    assert [upgrade(values) for values in (plain, EVERYTHING, plain)] == [(1, 0), (2, 2), (1, 0)]
