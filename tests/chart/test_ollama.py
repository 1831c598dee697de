"""What the chart renders for its own Ollama servers, and the rights to scale."""

import json

import pytest
import yaml

from corral_pool.resources import EndpointSpec, ModelSpec
from tests.chart.test_platform import EXAMPLES, create
from tests.chart.test_render import CHART, render
from tests.lab.processes import CommandError, run
from tests.lab.tools import program

NAME = "corral-ollama"


def with_servers(namespace="llm", **values):
    return render({"ollama": {"enabled": True, "models": ["llama3.2"], **values}}, namespace=namespace)


def pod_spec(objects):
    return objects["StatefulSet", NAME]["spec"]["template"]["spec"]


def container(objects):
    return pod_spec(objects)["containers"][0]


@pytest.fixture(scope="module")
def plain():
    return with_servers()


def test_two_values_bring_a_server_that_needs_no_gpu(plain):
    kinds = "StatefulSet", "Service", "ConfigMap", "OllamaEndpoint", "PodDisruptionBudget", "NetworkPolicy"
    assert plain.keys() - render().keys() == {
        *((kind, NAME) for kind in kinds),
        *((kind, "corral-llm:scale") for kind in ("Role", "RoleBinding")),
    }
    assert container(plain)["image"] == "docker.io/ollama/ollama:0.24.0"
    assert "limits" not in container(plain)["resources"]
    assert "tolerations" not in pod_spec(plain)
    [claim] = plain["StatefulSet", NAME]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"] == {"storage": "50Gi"}


@pytest.mark.parametrize("values", [{}, {"gpus": 2, "storage": {"emptyDir": True}, "scale": {"min": 0}}])
def test_the_api_server_accepts_them_at_the_restricted_level(apiserver, namespace, values):
    apiserver.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    objects = with_servers(namespace, **values)
    assert len(create(apiserver, objects.values(), "--dry-run=server")) == len(objects)


def test_a_model_is_a_name_or_an_object_and_the_list_is_not_in_the_pods_template(plain):
    objects = with_servers(models=["1.5", {"name": "host:5000/a/b:c", "warm": True, "insecure": True}])
    assert EndpointSpec.model_validate(objects["OllamaEndpoint", NAME]["spec"]).models == [
        ModelSpec(name="1.5"),
        ModelSpec(name="host:5000/a/b:c", warm=True, insecure=True),
    ]
    assert objects["ConfigMap", NAME]["data"] == {"models": "1.5\nhost:5000/a/b:c\n"}
    assert objects["StatefulSet", NAME] == plain["StatefulSet", NAME]


def test_the_schema_takes_the_models_that_an_endpoint_takes():
    ollama = json.loads((CHART / "values.schema.json").read_text())["properties"]["ollama"]
    ours, theirs = ollama["properties"]["models"]["items"], ModelSpec.model_json_schema()["properties"]
    assert ours["properties"].keys() == theirs.keys()
    assert ours["pattern"] == ours["properties"]["name"]["pattern"] == theirs["name"]["pattern"]


@pytest.mark.parametrize(
    ("scale", "bounds"),
    [({}, (1, 1)), ({"min": 0}, (0, 1)), ({"min": 3}, (3, 3)), ({"max": 4, "downAfter": 90}, (1, 4))],
)
def test_the_number_of_servers_is_in_the_endpoint_alone(plain, scale, bounds):
    objects = with_servers(scale=scale)
    assert objects["OllamaEndpoint", NAME]["spec"]["scale"] == {
        "targetRef": {"kind": "StatefulSet", "name": NAME},
        "min": bounds[0],
        "max": bounds[1],
        "downAfter": scale.get("downAfter", "10m"),
    }
    assert objects["StatefulSet", NAME] == plain["StatefulSet", NAME]
    assert "replicas" not in objects["StatefulSet", NAME]["spec"]


def test_gpus_add_a_limit_and_a_toleration_to_the_users_own():
    mine = {"key": "team", "operator": "Exists"}
    objects = with_servers(
        gpus=2,
        gpuResource="amd.com/gpu",
        runtimeClassName="rocm",
        tolerations=[mine],
        resources={"limits": {"memory": "9Gi"}},
    )
    spec = pod_spec(objects)
    assert container(objects)["resources"]["limits"] == {"amd.com/gpu": 2, "memory": "9Gi"}
    assert spec["tolerations"] == [mine, {"key": "amd.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert spec["runtimeClassName"] == "rocm"


def test_storage_is_a_claim_of_a_class_or_the_nodes_disk():
    claimed = with_servers(storage={"storageClass": "fast"})["StatefulSet", NAME]["spec"]
    assert claimed["volumeClaimTemplates"][0]["spec"]["storageClassName"] == "fast"
    local = with_servers(storage={"emptyDir": True, "size": "9Gi"})
    assert "volumeClaimTemplates" not in local["StatefulSet", NAME]["spec"]
    assert {"name": "data", "emptyDir": {"sizeLimit": "9Gi"}} in pod_spec(local)["volumes"]


def test_pod_values_reach_the_servers_and_a_users_variable_replaces_the_charts(plain):
    placement = {"nodeSelector": {"a": "b"}, "affinity": {"podAffinity": {}}, "priorityClassName": "high"}
    objects = with_servers(
        **placement,
        parallel=8,
        graceSeconds=60,
        runAsUser=None,
        extraEnv=[{"name": "OLLAMA_NO_CLOUD", "value": "0"}],
        extraVolumes=[{"name": "more", "emptyDir": {}}],
        extraVolumeMounts=[{"name": "more", "mountPath": "/more"}],
        podLabels={"team": "ml"},
        podAnnotations={"a": "b"},
    )
    spec, metadata = pod_spec(objects), objects["StatefulSet", NAME]["spec"]["template"]["metadata"]
    assert placement.items() <= spec.items()
    assert (spec["terminationGracePeriodSeconds"], "runAsUser" in spec["securityContext"]) == (60, False)
    assert spec["volumes"][-1]["name"] == container(objects)["volumeMounts"][-1]["name"] == "more"
    assert (metadata["labels"]["team"], metadata["annotations"]) == ("ml", {"a": "b"})
    assert [(each["name"], each["value"]) for each in container(objects)["env"]][2:] == [
        ("OLLAMA_NUM_PARALLEL", "8"),
        ("OLLAMA_NO_CLOUD", "0"),
    ]
    assert objects["Deployment", "corral"] == plain["Deployment", "corral"]


def test_only_gateways_and_the_operator_may_reach_the_servers(plain):
    def selected(*selectors):
        return {
            name
            for (kind, name), found in plain.items()
            if kind in ("Deployment", "StatefulSet", "Pod")
            for labels in [found["spec"].get("template", found)["metadata"]["labels"]]
            if any(each["podSelector"]["matchLabels"].items() <= labels.items() for each in selectors)
        }

    policy = plain["NetworkPolicy", NAME]["spec"]
    [rule] = policy["ingress"]
    assert selected(policy) == {NAME}
    assert selected(*rule["from"]) == {"corral", "corral-sessions", "corral-operator"}
    assert all(peer.keys() == {"podSelector"} for peer in rule["from"])


def test_the_operator_may_scale_the_named_workloads_and_no_others(apiserver, namespace):
    targets = [
        {"kind": "StatefulSet", "name": "mine"},
        {"kind": "Deployment", "name": "123", "namespace": namespace},
        {"kind": "Deployment", "name": "far", "namespace": "default"},
    ]
    values = json.dumps({"ollama": {"enabled": True}, "scaleTargets": targets})
    command = [program("helm"), "template", CHART, f"--namespace={namespace}", "--values=-"]
    objects = list(yaml.safe_load_all(run([*command, "-s=templates/scale-rbac.yaml"], input=values)))
    assert len(create(apiserver, objects, "--dry-run=server")) == 4

    def scale(resource, *names):
        rule = {"apiGroups": ["apps"], "resources": [f"{resource}/scale"], "verbs": ["get", "patch"]}
        return {**rule, "resourceNames": list(names)}

    autoscalers = {"apiGroups": ["autoscaling"], "resources": ["horizontalpodautoscalers"], "verbs": ["list"]}
    assert {each["metadata"]["namespace"]: each["rules"] for each in objects if "rules" in each} == {
        namespace: [scale("deployments", "123"), scale("statefulsets", "mine", NAME), autoscalers],
        "default": [scale("deployments", "far"), autoscalers],
    }
    operator = {"kind": "ServiceAccount", "name": "corral-operator", "namespace": namespace}
    assert [each["subjects"] for each in objects if "subjects" in each] == [[operator]] * 2


def test_the_example_starts_and_stops_as_the_charts_servers_do(plain):
    declared, theirs, _, budget = yaml.safe_load_all((EXAMPLES / "in-cluster/ollama.yaml").read_text())
    [example] = theirs["spec"]["template"]["spec"]["containers"]
    for field in ("startupProbe", "readinessProbe", "lifecycle"):
        assert example[field] == container(plain)[field]
    assert theirs["spec"]["podManagementPolicy"] == plain["StatefulSet", NAME]["spec"]["podManagementPolicy"]
    assert {**budget["spec"], "selector": 0} == {**plain["PodDisruptionBudget", NAME]["spec"], "selector": 0}
    endpoint = yaml.safe_load((EXAMPLES / "in-cluster/endpoint.yaml").read_text())
    assert declared["data"]["models"].split() == [model["name"] for model in endpoint["spec"]["models"]]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ("ollama.models={qwen3:8b}", ["ollama.gpus=1", '"model": "qwen3:8b"']),
        ("ollama.gpus=1,ollama.scale.max=3", ["1 to 3", "stays Pending", "no model yet"]),
    ],
)
def test_the_notes_say_what_the_servers_run_on_and_what_to_call(values, said):
    command = [program("helm"), "install", "corral", CHART, "--dry-run=client", "--kubeconfig=/dev/null"]
    notes = run([*command, f"--set=ollama.enabled=true,{values}"]).partition("\nNOTES:")[2]
    assert [text for text in said if text not in notes] == []
    assert "kind: OllamaEndpoint" not in notes


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"models": "llama3.2"}, "ollama/models"),
        ({"models": ["two words"]}, "ollama/models/0"),
        ({"models": [{"model": "llama3.2"}]}, "ollama/models/0"),
        ({"models": [], "scale": {"min": 0}}, "needs ollama.models"),
        ({"scale": {"min": 3, "max": 2}}, "min must not be above"),
        ({"scale": {"max": 0}}, "ollama/scale/max"),
        ({"scale": {"downAfter": "10 minutes"}}, "ollama/scale/downAfter"),
        ({"scale": {"downAfter": "0s"}}, "ollama/scale/downAfter"),
        ({"gpus": 0.5}, "ollama/gpus"),
        ({"replicas": 2}, "replicas"),
        ({"storage": {"emptyDir": True, "storageClass": "fast"}}, "set only one"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(CommandError, match=named):
        with_servers(**values)


def test_only_kinds_that_the_operator_can_scale_are_targets():
    with pytest.raises(CommandError, match="scaleTargets/0/kind"):
        render({"scaleTargets": [{"kind": "DaemonSet", "name": "ollama"}]})
