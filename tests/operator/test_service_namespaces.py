import yaml

from tests.lab.corral import Operator
from tests.lab.processes import run, wait_for
from tests.lab.tools import ROOT, program
from tests.operator.harness import condition, endpoint
from tests.operator.test_server_pods import slice_of
from tests.pool.builders import manifest, service


def read_rights(namespace, there):
    chart = [ROOT / "charts/corral", "--namespace", namespace, "--set", f"serviceNamespaces={{{there}}}"]
    rendered = run([program("helm"), "template", "corral", *chart, "--show-only", "templates/rbac.yaml"])
    return [
        each for each in yaml.safe_load_all(rendered) if each and each["metadata"].get("namespace") == there
    ]


def test_a_service_elsewhere_needs_the_flag_and_the_role(pool, apiserver):
    """With no gateway, nothing calls the addresses."""
    there = f"{pool.namespace}-gpu"
    apiserver.kubectl("create", "namespace", there)
    container = {"name": "o", "image": "o", "env": [{"name": "OLLAMA_NUM_PARALLEL", "value": "3"}]}
    pod = manifest("v1", "Pod", "far", spec={"serviceAccountName": "o", "containers": [container]})
    apiserver.apply(there, manifest("v1", "ServiceAccount", "o"), pod, service(), slice_of(far=""))
    pool.apply(
        service(),
        slice_of(near=""),
        endpoint("near", service={"name": "ollama"}),
        endpoint("far", service={"name": "ollama", "namespace": there}),
        endpoint("closed", service={"name": "ollama", "namespace": "default"}),
    )
    operator = Operator(pool.workdir, pool.kubeconfig, pool.namespace, "--service-namespace", there)
    pool.operators.append(pool.enter_context(operator))

    def servers():
        return {each.name: {s.name: s.parallel for s in each.servers} for each in pool.snapshot().endpoints}

    for name, namespace in (("closed", "default"), ("far", there)):
        message = condition(pool.wait_reason("oep", name, "NamespaceNotAllowed"), "ResolvedRefs")["message"]
        assert all(words in message for words in ("may not list", "services", namespace, "serviceNamespaces"))
    assert servers() == {"closed": {}, "far": {}, "near": {"near": None}}

    apiserver.apply(there, *read_rights(pool.namespace, there))
    wait_for(lambda: servers() == {"closed": {}, "far": {"far": 3}, "near": {"near": None}}, "the Role", 20)
    for name in ("a", "b", "c"):  # more than the passes that starting up causes
        apiserver.apply(there, slice_of(**{name: ""}))
        wait_for(lambda name=name: servers()["far"] == {name: None}, "a watched change", 20)
    apiserver.kubectl("-n", there, "delete", "service", "ollama")
    pool.wait_reason("oep", "far", "ServiceNotFound")
    assert servers()["near"] == {"near": None}
