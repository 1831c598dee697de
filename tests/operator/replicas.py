"""Operators with the webhook and the Lease on, which the real API server calls on 127.0.0.1."""

import base64
import json

from tests.lab.corral import Operator
from tests.lab.processes import free_port


def pod(pool, **spec):
    metadata = {"generateName": "app-", "labels": {"corral.dev/inject": pool}}
    spec = {"serviceAccountName": "app", "containers": [{"name": "app", "image": "app"}], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _rights(kind, name, namespace, rule):
    group = "rbac.authorization.k8s.io"
    common = {"apiVersion": f"{group}/v1", "metadata": {"name": name}}
    subject = {"kind": "ServiceAccount", "name": "corral-operator", "namespace": namespace}
    role = {"apiGroup": group, "kind": kind, "name": name}
    return [
        {**common, "kind": kind, "rules": [rule]},
        {**common, "kind": f"{kind}Binding", "roleRef": role, "subjects": [subject]},
    ]


class Replicas:
    """Replica N is asked about the Pods labelled `replica: N`, in place of a Service's choice."""

    def __init__(self, pool, count):
        self.pool, self.name = pool, f"corral-{pool.namespace}"
        ports = [free_port() for _ in range(count)]
        one_configuration = {
            "apiGroups": ["admissionregistration.k8s.io"],
            "resources": ["mutatingwebhookconfigurations"],
            "resourceNames": [self.name],
            "verbs": ["get", "patch"],
        }
        pool.apply(
            *_rights("ClusterRole", self.name, pool.namespace, one_configuration),
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "MutatingWebhookConfiguration",
                "metadata": {"name": self.name},
                "webhooks": [self._webhook(number, port) for number, port in enumerate(ports)],
            },
        )
        self.operators = [self._operator(port) for port in ports]

    def _webhook(self, number, port):
        labels = {"corral.dev/inject": self.pool.namespace, "replica": str(number)}
        return {
            "name": f"replica-{number}.corral.dev",
            "clientConfig": {"url": f"https://127.0.0.1:{port}/inject"},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "objectSelector": {"matchLabels": labels},
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }

    def _operator(self, port):
        pool = self.pool
        flags = [
            f"--webhook-port={port}",
            f"--sidecar-namespace={pool.namespace}",
            "--sidecar-image=corral:test",
            "--sidecar-pull-secret=registry",
            '--sidecar-resources={"limits": {"memory": "128Mi"}}',
        ]
        operator = Operator(pool.workdir, pool.kubeconfig, pool.namespace, *flags)
        pool.callback(operator.kill)
        pool.operators.append(operator)
        return operator

    def start(self):
        for operator in self.operators:
            operator.start()
        for operator in self.operators:
            self.pool.synced(operator)
        return self

    def admit(self, replica=0, namespace=None, **spec):
        """The Pod as the API server would store it."""
        manifest = pod(self.pool.namespace, **spec)
        manifest["metadata"]["labels"]["replica"] = str(replica)
        create = ["create", "-n", namespace or self.pool.namespace, "--dry-run=server", "--validate=false"]
        return json.loads(self.pool.apiserver.kubectl(*create, "-o=json", "-f-", input=json.dumps(manifest)))

    def bundles(self):
        webhooks = self.pool.find("mutatingwebhookconfiguration", self.name)["webhooks"]
        return [base64.b64decode(webhook["clientConfig"].get("caBundle", "")) for webhook in webhooks]

    def leaders(self):
        return [each for each in self.operators if each.metric("corral_operator_leader")]
