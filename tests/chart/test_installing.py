"""Helm against an API server with real controllers. With no node, the tests stand in for the kubelet."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from corral_operator.store import stored_snapshot
from tests.chart.test_render import CHART
from tests.lab.corral import Operator
from tests.lab.kube import ApiServer
from tests.lab.processes import CommandError, Process, answers, free_port, run, wait_for
from tests.lab.tools import ROOT, program

pytestmark = pytest.mark.slow

NO_CHATS = "--set=sessions.enabled=false"
SERVERS = "--set=ollama.enabled=true,ollama.models={llama3.2}"


def helm(cluster, namespace, *args, kubeconfig=None):
    place = [f"--kubeconfig={kubeconfig or cluster.kubeconfig}", f"--namespace={namespace}"]
    return run(
        [program("helm"), *args, *place], env={"KUBECACHEDIR": str(cluster.kubeconfig.parent / "helm")}
    )


def account(cluster, namespace, role):
    """The kubeconfig of someone who has this ClusterRole in this namespace, and nothing else."""
    cluster.kubectl("-n", namespace, "create", "serviceaccount", role)
    binding = [f"--clusterrole={role}", f"--serviceaccount={namespace}:{role}"]
    cluster.kubectl("-n", namespace, "create", "rolebinding", role, *binding)
    return cluster.kubeconfig_for(namespace, role)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has no StorageClass, and one release."""
    workdir = tmp_path_factory.mktemp("cluster")
    with ApiServer(workdir) as server:
        controllers = [
            program("kube-controller-manager"),
            f"--kubeconfig={server.kubeconfig}",
            "--controllers=deployment,replicaset,clusterrole-aggregation",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        with Process(controllers, workdir / "controllers.log"):
            server.install_crds()
            helm(server, "first", "install", "corral", CHART, "--create-namespace", "--skip-crds", NO_CHATS)
            wait_for(lambda: "modelroutes/status" in str(server.get("", "clusterrole", "admin")), "roles", 90)
            yield server


def test_a_namespaces_roles_cover_our_kinds_and_nothing_else(cluster):
    def rights(role):
        rules = cluster.get("", "clusterrole", role)["rules"]
        ours = [rule for rule in rules if "corral.dev" in rule["apiGroups"]]
        assert all(rule["apiGroups"] == ["corral.dev"] for rule in ours)
        return {(name, verb) for rule in ours for name in rule["resources"] for verb in rule["verbs"]}

    def each(*verbs, suffix=""):
        return {(kind + suffix, verb) for kind in ("ollamaendpoints", "modelroutes") for verb in verbs}

    view = each("get", "list", "watch")
    edit = view | each("create", "update", "patch", "delete", "deletecollection")
    wanted = {"view": view, "edit": edit, "admin": edit | each("patch", suffix="/status")}
    wait_for(lambda: {role: rights(role) for role in wanted} == wanted, "the aggregated rights")
    # An endpoint can send a Secret of its namespace anywhere, which gives `edit` nothing new.
    account(cluster, "first", "edit")
    cluster.kubectl("auth", "can-i", "get", "secrets", "-n=first", "--as=system:serviceaccount:first:edit")


def test_a_namespaces_admin_installs_a_second_pool_and_the_roles_outlive_it(cluster):
    cluster.kubectl("create", "namespace", "tenant")
    admin = account(cluster, "tenant", "admin")
    with pytest.raises(CommandError, match="forbidden"):
        cluster.kubectl(f"--kubeconfig={admin}", "get", "storageclasses")
    helm(cluster, "tenant", "install", "corral", CHART, "--skip-crds", SERVERS, kubeconfig=admin)
    helm(cluster, "tenant", "uninstall", "corral", kubeconfig=admin)
    assert cluster.kubectl("get", "--filename", ROOT / "crds/roles.yaml", "-oname").count("clusterrole") == 3


def storage_class(name, default):
    marks = {"storageclass.kubernetes.io/is-default-class": default}
    head = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass"}
    return {**head, "metadata": {"name": name, "annotations": marks}, "provisioner": "example.com/disks"}


def volume(name, **spec):
    spec |= {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/disk"}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def test_an_install_whose_claim_nothing_would_bind_names_the_cause_at_once(cluster):
    taken = volume("taken", claimRef={"namespace": "other", "name": "data"})
    cluster.apply(
        "default", storage_class("slow", "false"), taken, volume("classed", storageClassName="slow")
    )
    with pytest.raises(
        CommandError, match=r"no default StorageClass.*storageClass \(the cluster has: slow\)"
    ):
        helm(cluster, "bare", "install", "corral", CHART, "--create-namespace", "--wait", "--timeout=20s")
    assert cluster.kubectl("get", "namespace", "bare", "--ignore-not-found") == ""


def dry_run(cluster, *options):
    return helm(cluster, "bare", "install", "corral", CHART, "--dry-run=server", "--skip-crds", *options)


@pytest.mark.parametrize("value", ["storageClass=later", "check=false"])
def test_values_pass_the_storage_check(cluster, value):
    assert "kind: PersistentVolumeClaim" in dry_run(cluster, f"--set=sessions.storage.{value}")


@pytest.mark.parametrize(
    "storage",
    [
        storage_class("usual", "true"),
        volume("free"),
        volume("reserved", claimRef={"namespace": "bare", "name": "corral-sessions"}),
    ],
    ids=lambda storage: storage["metadata"]["name"],
)
def test_a_default_class_or_a_ready_made_volume_passes_it(cluster, storage):
    with offered(cluster, storage):
        assert "kind: PersistentVolumeClaim" in dry_run(cluster)


@contextmanager
def offered(cluster, storage):
    kind, name = storage["kind"], storage["metadata"]["name"]
    cluster.apply("default", storage)
    try:
        yield
    finally:
        cluster.kubectl("patch", kind, name, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
        cluster.kubectl("delete", kind, name)


@pytest.fixture(scope="module")
def upgrade_with_servers(cluster):
    """For a release whose namespace has no RoleBinding but the chart's."""
    helm(cluster, "plain", "install", "corral", CHART, "--create-namespace", "--skip-crds", NO_CHATS)
    return lambda *options: helm(cluster, "plain", "upgrade", "corral", CHART, SERVERS, NO_CHATS, *options)


def test_the_servers_volumes_are_checked_also_in_an_upgrade(cluster, upgrade_with_servers):
    cause = r"no default StorageClass.*For models, set ollama.storage.storageClass.*emptyDir=true"
    with pytest.raises(CommandError, match=cause):
        dry_run(cluster, SERVERS, NO_CHATS)
    with pytest.raises(CommandError, match=cause):
        upgrade_with_servers()
    for value in ("storageClass=later", "check=false", "emptyDir=true"):
        assert "kind: OllamaEndpoint" in dry_run(cluster, SERVERS, NO_CHATS, f"--set=ollama.storage.{value}")


def test_a_volume_for_usage_alone_is_checked_also_in_an_upgrade(upgrade_with_servers):
    with pytest.raises(
        CommandError, match=r"For usage, set sessions.storage.storageClass.*usage.enabled=false"
    ):
        upgrade_with_servers("--set=usage.enabled=true,ollama.enabled=false")


def test_one_free_volume_is_not_enough_for_chats_and_models(cluster):
    with offered(cluster, volume("only")):
        assert "kind: OllamaEndpoint" in dry_run(cluster, SERVERS, NO_CHATS)
        with pytest.raises(CommandError, match=r"too few free volumes.*For chats.*For models"):
            dry_run(cluster, SERVERS)


def test_upgrades_leave_the_replicas_to_the_operator_and_explain_a_change_of_volumes(cluster):
    def upgrade(*values):
        options = ["--install", "--create-namespace", "--skip-crds", "--set=ollama.storage.check=false"]
        helm(cluster, "scaled", "upgrade", "corral", CHART, SERVERS, NO_CHATS, *options, *values)
        return cluster.get("scaled", "statefulset", "corral-ollama")["spec"]["replicas"]

    assert upgrade() == 1
    operator = f"--kubeconfig={cluster.kubeconfig_for('scaled', 'corral-operator')}"
    scale = ["--subresource=scale", "--type=merge", '--patch={"spec": {"replicas": 3}}']
    cluster.kubectl(operator, "-n=scaled", "patch", "statefulset/corral-ollama", *scale)
    assert upgrade("--set=ollama.scale.min=0,ollama.scale.max=4") == 3
    assert upgrade("--set=ollama.scale.min=2") == 3

    with pytest.raises(CommandError, match=r"from 50Gi of the default class to 80Gi .* delete statefulset"):
        upgrade("--set=ollama.storage.size=80Gi")
    cluster.kubectl("-n=scaled", "delete", "statefulset", "corral-ollama")
    assert upgrade("--set=ollama.storage.size=80Gi") == 1

    helm(cluster, "scaled", "uninstall", "corral")
    assert cluster.kubectl("-n=scaled", "get", "ollamaendpoints,statefulsets,roles", "-oname") == ""


def test_crds_that_are_too_old_are_named_before_anything_changes(cluster, upgrade_with_servers):
    scale = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/scale"
    rules = scale.replace("properties/scale", "x-kubernetes-validations")
    older = json.dumps([{"op": "remove", "path": path} for path in (scale, rules)])
    cluster.kubectl("patch", "crd", "ollamaendpoints.corral.dev", "--type=json", "--patch", older)
    try:
        with pytest.raises(CommandError, match=r"CRDs are older than this chart.*kubectl apply"):
            upgrade_with_servers("--set=ollama.storage.emptyDir=true")
        assert cluster.kubectl("-n=plain", "get", "statefulset/corral-ollama", "--ignore-not-found") == ""
    finally:
        cluster.install_crds()


def test_an_upgrade_is_not_checked_for_the_chats_volume(cluster):
    helm(cluster, "first", "upgrade", "corral", CHART, "--reset-values")
    assert cluster.get("first", "pvc", "corral-sessions")["status"]["phase"] == "Pending"


def test_turning_the_sidecar_on_waits_for_an_operator_that_takes_no_lease(cluster, tmp_path):
    def kubectl(*args):
        return cluster.kubectl("--namespace=upgraded", *args)

    def pods(*, new):
        found = json.loads(kubectl("get", "pods", "-l=app.kubernetes.io/component=operator", "-ojson"))
        return [pod for pod in found["items"] if ("--leader-elect" in arguments(pod)) == new]

    def arguments(pod):
        return pod["spec"]["containers"][0]["args"]

    def start(pod, *flags):
        flags = [*arguments(pod), "--metrics-host=127.0.0.1", *flags]
        process = Operator(
            tmp_path, cluster.kubeconfig_for("upgraded", "corral-operator"), "upgraded", *flags
        )
        running.callback(process.kill)
        process.start().wait_for(lambda: answers(f"{process.admin_url}/readyz"), "readiness", 60)
        return process

    def roll():
        status = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        for pod in pods(new=True):
            kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", status)
        return not pods(new=False)

    def workloads():
        return stored_snapshot(cluster.get("upgraded", "secret", "corral-snapshot")).workloads

    with ExitStack() as running:
        helm(cluster, "upgraded", "install", "corral", ROOT / "tests/chart/earlier", "--create-namespace")
        old = start(wait_for(lambda: pods(new=False), "the old Pod")[0], "--no-leader-elect")
        helm(cluster, "upgraded", "upgrade", "corral", CHART, "--set=sidecar.namespaces={apps}")

        # It is ready while it waits, or the rollout would never remove the old Pod.
        new = start(wait_for(lambda: pods(new=True), "a new Pod")[0], f"--webhook-port={free_port()}")
        new.wait_for(lambda: "Standing by for Pods that run without" in new.log(), "it to stand by")
        assert [each.metric("corral_operator_leader") for each in (old, new)] == [1, 0]
        assert (kubectl("get", "leases", "-oname"), workloads()) == ("", None)

        old.stop()
        wait_for(roll, "the rollout")
        assert new.wait_for(workloads, "tokens to be admitted").namespaces == ("apps",)
        assert "Traceback" not in new.log()
