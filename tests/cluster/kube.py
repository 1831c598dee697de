"""kubectl and Helm, bound to the cluster under test and to one namespace in it."""

import json
import secrets
from contextlib import suppress

from tests.lab.processes import CommandError, run, wait_for
from tests.lab.tools import ROOT, program

CHART = ROOT / "charts" / "corral"
CRDS = ROOT / "crds"
# Generous, since the node shares its cores with two model servers. A test that passes never waits it out.
PATIENCE = 120


def image_values(name):
    repository, _, tag = name.rpartition(":")
    return {"repository": repository, "tag": tag}


class Cluster:
    def __init__(self, target):
        self.target = target

    def command(self, *args):
        return [program("kubectl"), f"--kubeconfig={self.target.kubeconfig}", *args]

    def kubectl(self, *args, input=None):
        """Returns the output. A failure raises CommandError, which has kubectl's message."""
        return run(self.command(*args), input=input, timeout=2 * PATIENCE)

    def apply_crds(self, folder=CRDS):
        self.kubectl("apply", "--filename", folder)
        self.kubectl(
            "wait",
            "--for=condition=Established",
            "crd/ollamaendpoints.corral.dev",
            "crd/modelroutes.corral.dev",
        )

    def create_namespace(self):
        """A namespace that refuses Pods below the `restricted` Pod Security level."""
        name = f"corral-test-{secrets.token_hex(3)}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "--filename=-", input=json.dumps(manifest))
        namespace = Namespace(self, name)
        wait_for(lambda: namespace.find("serviceaccount", "default"), "the default account", PATIENCE)
        return namespace


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def command(self, *args):
        return self.cluster.command(f"--namespace={self.name}", *args)

    def kubectl(self, *args, input=None):
        return self.cluster.kubectl(f"--namespace={self.name}", *args, input=input)

    def helm(self, *args, input=None):
        place = [f"--kubeconfig={self.cluster.target.kubeconfig}", f"--namespace={self.name}"]
        return run([program("helm"), *place, *args], input=input, timeout=2 * PATIENCE)

    def install_chart(self, values=None, timeout=PATIENCE, chart=CHART):
        """Installs or upgrades the release `corral` with the image under test."""
        scrapers = {"monitoring": [{"podSelector": {}}]}  # the tests scrape from a Pod of the namespace
        values = {
            "image": image_values(self.cluster.target.image),
            "valkey": {"image": image_values(self.cluster.target.valkey_image)},
            "networkPolicy": scrapers,
            **(values or {}),
        }
        options = ["--install", "--wait", f"--timeout={timeout}s", "--values=-"]
        self.helm("upgrade", "corral", chart, *options, input=json.dumps(values))

    def uninstall_chart(self):
        self.helm("uninstall", "corral", "--wait", "--cascade=foreground")
        # Helm can return sooner, and a new install would then take over a workload that is about to go.
        kinds, ours = "deployments,statefulsets,pods,services", "--selector=app.kubernetes.io/name=corral"
        wait_for(lambda: not self.list(kinds, ours), "the workloads to go", PATIENCE)

    def apply(self, *manifests):
        items = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "--filename=-", input=json.dumps(items))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def find(self, kind, name):
        """The object, or None."""
        return json.loads(self.kubectl("get", kind, name, "--output=json", "--ignore-not-found") or "null")

    def list(self, kind, *options):
        return json.loads(self.kubectl("get", kind, *options, "--output=json"))["items"]

    def exec(self, pod, *command):
        return self.kubectl("exec", pod, "--", *command)

    def wait(self, condition, *objects):
        """`kubectl wait --for=CONDITION`."""
        self.kubectl("wait", f"--for={condition}", f"--timeout={PATIENCE}s", *objects)

    def wait_for_rollout(self, workload):
        self.kubectl("rollout", "status", f"--timeout={PATIENCE}s", workload)

    def wait_for_condition(self, kind, name, condition, status="True"):
        """Waits until the condition has this status for the current spec, and returns the condition."""

        def current():
            resource = self.get(kind, name)
            wanted = (condition, status, resource["metadata"]["generation"])
            for found in resource.get("status", {}).get("conditions", []):
                if (found["type"], found["status"], found["observedGeneration"]) == wanted:
                    return found
            return None

        return wait_for(current, f"{kind}/{name} to have {condition}={status}", PATIENCE)

    def events(self, kind, name):
        return self.list("events", f"--field-selector=involvedObject.kind={kind},involvedObject.name={name}")

    def describe(self):
        """What one wants to see after a failure."""
        views = [
            ["get", "pods,services", "--output=wide"],
            ["get", "ollamaendpoints,modelroutes", "--output=yaml"],
            ["events", "--types=Warning"],
            ["logs", "--selector=app.kubernetes.io/name=corral", "--prefix", "--tail=40", "--ignore-errors"],
        ]
        parts = []
        for view in views:
            with suppress(CommandError):
                parts.append(self.kubectl(*view))
        return "\n".join(parts)

    def delete(self):
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")
        # The namespace controller takes its time, and the next test needs the cores.
        self.kubectl(
            "delete", "deployments,statefulsets,replicasets,jobs,pods", "--all", "--now", "--wait=false"
        )
