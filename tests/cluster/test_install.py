import pytest

from tests.cluster import manifests
from tests.cluster.kube import CRDS
from tests.lab.processes import CommandError


def test_helm_alone_installs_the_crds_and_uninstalling_keeps_user_resources(without_crds, new_namespace):
    namespace = new_namespace()
    namespace.install_chart()
    resources = [
        manifests.endpoint("mine", service={"name": "mine", "port": 11434}),
        manifests.route("mine", "smol"),
        manifests.secret("mine", "api-key", key="a-key-that-the-user-made-up"),
    ]
    namespace.apply(*resources)
    namespace.wait_for_condition("modelroute", "mine", "Accepted")
    # The documented step for upgrading CRDs has to work on those that Helm created.
    namespace.kubectl("apply", "--server-side", "--force-conflicts", "--filename", CRDS)
    key = namespace.get("secret", "corral-default-key")["data"]

    namespace.uninstall_chart()

    assert namespace.list("deployments,statefulsets,pods,services") == []
    for resource in resources:
        metadata = namespace.get(resource["kind"], "mine")["metadata"]
        assert not {"deletionTimestamp", "finalizers", "ownerReferences"} & metadata.keys()
    namespace.install_chart()
    assert namespace.get("secret", "corral-default-key")["data"] == key


def test_the_chart_runs_under_a_user_that_the_image_does_not_know(cluster, new_namespace):
    cluster.apply_crds()
    namespace = new_namespace()
    namespace.install_chart({"gateway": {"replicas": 1}, "podSecurityContext": {"runAsUser": 1000680000}})
    namespace.apply(manifests.route("chat", "smol"))
    namespace.wait_for_condition("modelroute", "chat", "Programmed")
    assert namespace.exec("deployment/corral-operator", "id", "-u") == "1000680000\n"


def test_test_namespaces_really_enforce_the_restricted_level(cluster, new_namespace):
    with pytest.raises(CommandError, match='violates PodSecurity "restricted'):
        new_namespace().kubectl("run", "plain", f"--image={cluster.target.image}", "--dry-run=server")
