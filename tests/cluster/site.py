"""A pool as a platform team would run it: sidecars in one more namespace, the example Ollama in another."""

import yaml

from tests.cluster import manifests
from tests.cluster.client import Client
from tests.cluster.kube import PATIENCE
from tests.cluster.ollama_pods import PORT
from tests.cluster.pool import Pool
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT


def example_ollama(image, models=()):
    """Changed only where the node differs: its image, its models, and how much room it has."""
    declared, stateful_set, *others = yaml.safe_load_all(
        (ROOT / "examples/in-cluster/ollama.yaml").read_text()
    )
    declared["data"]["models"] = "\n".join(models)
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    container |= {"image": image, "resources": {}}
    stateful_set["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] = "1Gi"
    return [declared, stateful_set, *others]


class Site(Pool):
    """Routes `chat` and `embed` lead to declared models. `app` is a client Pod with the sidecar."""

    def __init__(self, namespace, apps, servers, registry):
        self.namespace, self.apps, self.servers, self.registry = namespace, apps, servers, registry
        self.label = {"corral.dev/inject": namespace.name}
        self.values = {"sidecar": {"namespaces": [apps.name]}, "serviceNamespaces": [servers.name]}
        namespace.cluster.apply_crds()
        models = map(registry.name, ("minilm", "smol"))
        servers.apply(*example_ollama(namespace.cluster.target.ollama_image, models))
        self.client = Client(namespace)
        namespace.install_chart(self.values)
        self.key = self.read_secret("corral-default-key", "key").decode()
        self.declare()
        namespace.apply(
            manifests.route("chat", registry.name("smol")), manifests.route("embed", registry.name("minilm"))
        )
        self.app = Client(apps, labels=self.label)
        self.client.wait_until_ready()
        self.app.wait_until_ready()
        self.scale_ollama(1)

    def declare(self, *more):
        models = [
            {"name": self.registry.name(name), "insecure": True, "warm": name == "minilm"}
            for name in (*more, "minilm", "smol")
        ]
        service = {"name": "ollama", "namespace": self.servers.name, "port": PORT}
        self.namespace.apply(manifests.endpoint("ollama", service=service, models=models))

    def scale_ollama(self, count):
        """Returns once every server has the models, and every gateway lists them."""
        self.servers.kubectl("scale", "statefulset/ollama", f"--replicas={count}")
        self.servers.wait_for_rollout("statefulset/ollama")
        self.namespace.wait(f"jsonpath={{.status.readyServers}}={count}/{count}", "ollamaendpoint/ollama")
        self.namespace.wait_for_condition("ollamaendpoint", "ollama", "ModelsPulled")
        self.wait_for_metric(count, "corral_endpoint_up", ollama_endpoint="ollama")
        for model in ("chat:latest", "embed:latest"):
            self.wait_until_listed(model)

    def wait_until_programmed(self, name):
        """Shows that some operator is at work."""
        with self.applied(manifests.route(name, self.registry.name("minilm"))):
            self.namespace.wait_for_condition("modelroute", name, "Programmed")

    def leader(self):
        def holder():
            identity = self.namespace.get("lease", "corral-operator")["spec"].get("holderIdentity", "")
            return next(
                (p for p in self.pods("operator") if identity.startswith(p["metadata"]["name"])), None
            )

        return wait_for(holder, "an operator to hold the Lease", PATIENCE)
