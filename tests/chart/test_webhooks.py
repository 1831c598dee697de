"""Two pools with the chart's webhooks, rights and arguments. The API server calls them on 127.0.0.1."""

import json
from contextlib import ExitStack, suppress

import pytest

from tests.chart.test_render import pod as template
from tests.chart.test_render import render
from tests.lab.corral import Operator
from tests.lab.processes import CommandError, answers, free_port, wait_for
from tests.operator.replicas import pod

POOLS = {"east": ["east-apps", "shared-apps"], "west": ["west-apps", "shared-apps"]}


def operator_for(apiserver, name, workdir, stack):
    objects, port = render({"sidecar": {"namespaces": POOLS[name]}}, namespace=name), free_port()
    for (kind, _), found in objects.items():
        for webhook in found.get("webhooks", ()):
            webhook["clientConfig"] = {
                "url": f"https://127.0.0.1:{port}{webhook['clientConfig']['service']['path']}"
            }
        if "Webhook" in kind:
            stack.callback(apiserver.kubectl, "delete", kind, f"corral-{name}")
    parts = ("Webhook", "Role", "ServiceAccount")
    apiserver.apply(name, *(found for (kind, _), found in objects.items() if any(p in kind for p in parts)))
    flags = template(objects, "corral-operator")["spec"]["containers"][0]["args"]
    flags += ["--metrics-host=127.0.0.1", f"--webhook-port={port}"]
    operator = Operator(workdir, apiserver.kubeconfig_for(name, "corral-operator"), name, *flags)
    stack.callback(operator.kill)
    return operator.start()


@pytest.fixture(scope="module")
def admit(apiserver, tmp_path_factory):
    def admit(namespace, label="true", **spec):
        create = ["create", "-n", namespace, "--dry-run=server", "--validate=false", "-ojson", "-f-"]
        return json.loads(apiserver.kubectl(*create, input=json.dumps(pod(label, **spec))))["spec"]

    names = [*POOLS, "east-apps", "west-apps", "shared-apps"]
    apiserver.apply(
        "default", *({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n}} for n in names)
    )
    with ExitStack() as stack:
        operators = [operator_for(apiserver, name, tmp_path_factory.mktemp(name), stack) for name in POOLS]
        for operator in operators:
            operator.wait_for(
                lambda each=operator: answers(f"{each.admin_url}/readyz"), "the certificate", 60
            )
        yield admit


def pool_of(spec):
    [sidecar] = spec["initContainers"]
    return next(arg for arg in sidecar["args"] if arg.startswith("--forward-to")).split(".")[1]


def test_true_means_the_pool_that_admits_the_namespace(admit):
    assert [pool_of(admit(f"{name}-apps")) for name in POOLS] == list(POOLS)
    assert pool_of(admit("east-apps", **admit("east-apps"))) == "east"


def test_true_is_refused_where_no_pool_admits_the_namespace(admit):
    with pytest.raises(CommandError, match=r"no pool admits namespace default.*sidecar\.namespaces"):
        admit("default")
    assert "initContainers" not in admit("default", "false")


def test_where_two_pools_admit_it_the_label_must_name_one(admit):
    with pytest.raises(CommandError, match="more than one pool admits namespace shared-apps"):
        admit("shared-apps")
    assert pool_of(admit("shared-apps", "west")) == "west"


def test_a_namespace_with_a_quota_admits_the_sidecar(admit, apiserver):
    def refuses_a_bare_pod():
        with suppress(CommandError):
            return not admit("west-apps", "false")
        return True

    hard = {"requests.cpu": "2", "limits.cpu": "2", "requests.memory": "2Gi", "limits.memory": "2Gi"}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "all"}, "spec": {"hard": hard}}
    apiserver.apply("west-apps", quota)
    status = json.dumps(
        {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}}
    )  # as its controller would
    apiserver.kubectl("-n=west-apps", "patch", "quota", "all", "--subresource=status", "--patch", status)
    try:
        wait_for(refuses_a_bare_pod, "the quota to be enforced")
        small = {"limits": {"cpu": "100m", "memory": "128Mi"}}
        app = {"name": "app", "image": "app", "resources": small}
        assert pool_of(admit("west-apps", "west", containers=[app])) == "west"
        assert pool_of(admit("west-apps", "west", resources=small)) == "west"
    finally:
        apiserver.kubectl("-n=west-apps", "delete", "quota", "all")
