"""A pool in one namespace of the real API server. The operator has the chart's Role and nothing more."""

import base64
import json
from contextlib import ExitStack
from functools import cache

import httpx
import yaml

from corral_pool.sealing import Seal
from tests.lab.corral import Gateway, Operator
from tests.lab.processes import run, wait_for
from tests.lab.tools import ROOT, program

QUESTION = [{"role": "user", "content": "Count from 1 to 500, with commas."}]


def resource(kind, name, spec):
    return {"apiVersion": "corral.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def endpoint(name, **spec):
    return resource("OllamaEndpoint", name, spec)


def route(name, backend, **spec):
    return resource("ModelRoute", name, {"backends": [{"model": backend}], **spec})


def secret(name, role, **data):
    metadata = {"name": name, "labels": {"corral.dev/secret": role} if role else {}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}


def condition(status, kind):
    return next((found for found in status.get("conditions", []) if found["type"] == kind), {})


@cache
def chart_rbac(namespace):
    chart = [ROOT / "charts/corral", "--namespace", namespace, "--show-only", "templates/rbac.yaml"]
    return [
        found for found in yaml.safe_load_all(run([program("helm"), "template", "corral", *chart])) if found
    ]


class Pool(ExitStack):
    def __init__(self, apiserver, namespace, workdir):
        super().__init__()
        self.apiserver, self.namespace, self.workdir = apiserver, namespace, workdir
        self.http = self.enter_context(httpx.Client(trust_env=False, timeout=120))
        self.operators = []
        self.apply(*chart_rbac(namespace))
        self.kubeconfig = apiserver.kubeconfig_for(namespace, "corral-operator")

    def kubectl(self, *args, **options):
        return self.apiserver.kubectl("-n", self.namespace, *args, **options)

    def apply(self, *manifests):
        self.apiserver.apply(self.namespace, *manifests)

    def find(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-o", "json") or "null")

    def secret_data(self, name):
        data = (self.find("secret", name) or {}).get("data", {})
        return {key: base64.b64decode(value) for key, value in data.items()}

    def stored(self):
        return wait_for(lambda: self.secret_data("corral-snapshot"), "the snapshot Secret")

    def snapshot(self):
        data = self.stored()
        return Seal(data["seal-key"]).open_snapshot(data["snapshot"])

    def operator(self, *gateways):
        """Not started yet. A gateway is a `Gateway` or a URL."""
        flags = [word for each in gateways for word in ("--gateway", getattr(each, "admin_url", each))]
        operator = Operator(self.workdir, self.kubeconfig, self.namespace, *flags)
        self.callback(operator.kill)
        self.operators.append(operator)
        return operator

    def gateway(self):
        """Not started yet. It reads the files that `mount` writes."""
        files = ["--seal-key-file", self.workdir / "seal-key", "--snapshot-file", self.workdir / "snapshot"]
        gateway = Gateway(self.workdir, *files)
        self.callback(gateway.kill)
        return gateway

    def mount(self):
        """What the kubelet does for a gateway Pod, now and then."""
        for name, content in self.stored().items():
            (self.workdir / "next").write_bytes(content)
            (self.workdir / "next").replace(self.workdir / name)

    def start(self, gateways=1, also=()):
        made = [self.gateway() for _ in range(gateways)]
        operator = self.operator(*also, *made).start()
        self.synced(operator)
        self.mount()
        self.key = self.secret_data("corral-default-key")["key"].decode()
        return operator, *(gateway.start() for gateway in made)

    def synced(self, operator):
        operator.wait_for(lambda: self.http.get(f"{operator.admin_url}/readyz").is_success, "a first sync")

    def status(self, kind, name):
        return self.find(kind, name).get("status", {})

    def wait_status(self, kind, name, check, timeout=20):
        """The timeout is below the operator's timer, so a change that no watch saw fails the test."""
        seen = {}

        def passes():
            found = self.find(kind, name)
            seen["status"] = status = found.get("status", {})
            return status.get("observedGeneration") == found["metadata"]["generation"] and check(status)

        try:
            wait_for(passes, f"the status of {kind}/{name}", timeout)
        except TimeoutError as error:
            error.add_note(f"{seen}\n{self.operators[-1].log()[-3000:]}")
            raise
        return seen["status"]

    def wait_reason(self, kind, name, reason="Ready"):
        return self.wait_status(kind, name, lambda status: condition(status, "Ready")["reason"] == reason)

    def events(self, name):
        found = self.kubectl("get", "events", f"--field-selector=involvedObject.name={name}", "-o", "json")
        return json.loads(found)["items"]

    def reasons(self, name):
        return [event["reason"] for event in self.events(name)]

    def chat_request(self, gateway, model, tokens=2, key=None, stream=False):
        options = {"num_predict": tokens, "temperature": 0, "num_thread": 1}
        body = {"model": model, "messages": QUESTION, "stream": stream, "options": options}
        headers = {"Authorization": f"Bearer {key or self.key}"}
        return self.http.build_request("POST", f"{gateway.url}/api/chat", json=body, headers=headers)

    def chat(self, gateway, model, **options):
        return self.http.send(self.chat_request(gateway, model, **options))

    def tags(self, gateway, key=None):
        return self.http.get(
            f"{gateway.url}/api/tags", headers={"Authorization": f"Bearer {key or self.key}"}
        )

    def names(self, gateway):
        reply = self.tags(gateway)
        return {model["name"] for model in reply.json()["models"]} if reply.is_success else set()
