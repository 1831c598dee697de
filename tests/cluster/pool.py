"""A working pool as a user would set it up, and what tests ask of it."""

import base64
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import manifests
from tests.cluster.client import Client
from tests.cluster.kube import CHART, PATIENCE
from tests.cluster.ollama_pods import PORT, OllamaPods
from tests.lab.processes import run, wait_for

URL = "http://corral:11434"
LOCALHOST = "http://localhost:11434"  # a sidecar
CLIENT_PORT = 2330
ADMIN_PORT = 2331
SERVES = "corral.dev/serves"


def chat(model="chat", tokens=4, prompt="Tell a very long story about a horse.", **fields):
    """The body of an /api/chat request whose answer is the same every time."""
    options = {"num_predict": tokens, "temperature": 0}
    return {"model": model, "messages": [{"role": "user", "content": prompt}], "options": options, **fields}


def _digests(tags):
    return {model["name"]: model["digest"] for model in tags.json()["models"]}


class Pool:
    """The chart, two Ollama Pods as endpoint `ollama`, route `chat` to the model smol, and a client Pod."""

    def __init__(self, namespace, values=None, chart=CHART):
        self.namespace = namespace
        namespace.cluster.apply_crds(chart / "crds")
        self.ollama = OllamaPods(namespace)
        self.client = Client(namespace)
        namespace.install_chart(values, chart=chart)
        self.key = self.read_secret("corral-default-key", "key").decode()
        namespace.apply(
            manifests.endpoint("ollama", service={"name": "ollama", "port": PORT}),
            manifests.route("chat", "smol"),
        )
        self.client.wait_until_ready()
        self.wait_until_whole()
        self.wait_for_service()

    def wait_for_service(self):
        """kube-proxy learns of a ready Pod a moment after kubectl does."""
        wait_for(lambda: self.request("/api/version").ok, "the Service to answer", PATIENCE)

    def wait_until_whole(self):
        """Waits until the status, and every gateway, has both servers up."""
        self.ollama.wait_until_ready()
        self.namespace.wait("jsonpath={.status.readyServers}=2/2", "ollamaendpoint/ollama")
        self.namespace.wait_for_condition("modelroute", "chat", "Ready")
        self.wait_for_metric(2, "corral_endpoint_up", ollama_endpoint="ollama")

    def read_secret(self, name, key):
        return base64.b64decode(self.namespace.get("secret", name)["data"][key])

    def request(self, path, body=None, **options):
        """Through the Service, with the default key."""
        return self.client.request(URL + path, body, **{"key": self.key, **options})

    def calling(self, path, body=None, **options):
        return self.client.calling(URL + path, body, **{"key": self.key, **options})

    def models(self):
        return {model["name"] for model in self.request("/api/tags").json()["models"]}

    def wait_for_tags(self, is_right, what, **options):
        """Waits until each gateway's reply to /api/tags is right. The Service would ask only one."""

        def agrees(pod):
            url = f"http://{pod['status']['podIP']}:{CLIENT_PORT}/api/tags"
            return is_right(self.client.request(url, **{"key": self.key, **options}))

        wait_for(lambda: all(map(agrees, self.pods("gateway"))), what, PATIENCE)

    def wait_until_listed(self, model):
        """Waits until every gateway has found the model."""
        self.wait_for_tags(lambda tags: model in _digests(tags), f"the model {model}")

    def create(self, model, base, **recipe):
        """Creates or changes a model on each server, and waits until every gateway lists the new content."""
        name, digests = f"{model}:latest", set()
        for url in map(self.ollama.url, self.ollama.pods):
            body = {"model": model, "from": base, "stream": False, **recipe}
            assert self.client.request(f"{url}/api/create", body).ok
            digests.add(_digests(self.client.request(f"{url}/api/tags"))[name])
        self.wait_for_tags(lambda tags: _digests(tags).get(name) in digests, f"the new {model}")

    def pods(self, component):
        """The chart's Pods of one component, less those that are terminating."""
        selector = f"--selector=app.kubernetes.io/name=corral,app.kubernetes.io/component={component}"
        pods = self.namespace.list("pods", selector)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def wait_until_closed(self, gateways):
        """Waits until these terminating Pods are past their shutdown delay, and take no more connections."""

        def is_closed(pod):
            # A Pod that is gone refuses nothing, so a call to its address would only time out.
            now = self.namespace.find("pod", pod["metadata"]["name"])
            if now is None or now["metadata"]["uid"] != pod["metadata"]["uid"]:
                return True
            url = f"http://{pod['status']['podIP']}:{CLIENT_PORT}/"
            return "ConnectionRefused" in (self.client.request(url, timeout=1).error or "")

        wait_for(lambda: all(map(is_closed, gateways)), "the old gateways to close their ports", PATIENCE)

    def url_of(self, gateway):
        return f"http://{gateway['status']['podIP']}:{CLIENT_PORT}"

    def kill(self, pod):
        """SIGKILL for the Pod's container, once it runs. The kubelet starts it again."""

        def running():
            [status] = self.namespace.get("pod", pod["metadata"]["name"])["status"]["containerStatuses"]
            return status["ready"] and status["containerID"].rpartition("/")[2]

        container = wait_for(running, "the container to run", PATIENCE)
        run(["ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", container])

    def admin_urls(self):
        return [f"http://{pod['status']['podIP']}:{ADMIN_PORT}" for pod in self.pods("gateway")]

    def wait_for_usage(self, caller, **counts):
        """Waits until a replica, which has to ask the Pod with the ledger, reports these counts."""
        replica = next(p for p in self.pods("gateway") if p["metadata"]["labels"][SERVES] == "clients")
        url, seen = f"http://{replica['status']['podIP']}:{ADMIN_PORT}/usage?by=key", []

        def has_arrived():
            seen[:] = [reply := self.client.request(url, key=self.key)]
            rows = reply.json()["rows"] if reply.ok else []
            return any({"key": caller, **counts}.items() <= row.items() for row in rows)

        try:
            wait_for(has_arrived, f"{counts} in the usage of {caller}", PATIENCE)
        except TimeoutError as error:
            error.add_note(f"The last reply: {seen}")
            raise

    def scrape(self, pod):
        """A Pod's samples, found as Prometheus would find them: by its annotations."""
        annotations = pod["metadata"]["annotations"]
        address = f"{pod['status']['podIP']}:{annotations['prometheus.io/port']}"
        reply = self.client.request(f"http://{address}{annotations['prometheus.io/path']}")
        assert reply.ok, reply
        families = text_string_to_metric_families(reply.body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, /, **labels):
        """For each gateway, the sum of the samples with this name and these labels, or None for no sample."""
        sums = []
        for pod in self.pods("gateway"):
            values = [
                s.value for s in self.scrape(pod) if s.name == name and labels.items() <= s.labels.items()
            ]
            sums.append(sum(values) if values else None)
        return sums

    def total(self, name, /, **labels):
        return sum(value or 0 for value in self.metric(name, **labels))

    def wait_for_metric(self, value, name, /, **labels):
        """Waits until it has this value on every gateway."""
        wait_for(lambda: set(self.metric(name, **labels)) == {value}, f"{name}{labels} = {value}", PATIENCE)

    @contextmanager
    def operator_stopped(self):
        [pod] = self.pods("operator")
        self.namespace.kubectl("scale", "deployment/corral-operator", "--replicas=0")
        try:
            self.namespace.wait("delete", f"pod/{pod['metadata']['name']}")
            yield
        finally:
            self.namespace.kubectl("scale", "deployment/corral-operator", "--replicas=1")
            self.namespace.wait_for_rollout("deployment/corral-operator")

    @contextmanager
    def applied(self, *resources):
        """Resources that exist only for the block."""
        self.namespace.apply(*resources)
        try:
            yield
        finally:
            self.namespace.kubectl("delete", *(f"{r['kind']}/{r['metadata']['name']}" for r in resources))
