"""Workloads on the real API server, which has no controllers: the tests play their part."""

import json

from tests.operator.harness import endpoint
from tests.pool.builders import manifest

RBAC = "rbac.authorization.k8s.io"


def workload(kind="StatefulSet", replicas=1):
    labels = {"app": "ollama"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "o", "image": "o"}]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return manifest("apps/v1", kind, "ollama", spec=spec)


def rights(kind="StatefulSet", verbs=("get", "patch"), autoscalers=True):
    scale = {"apiGroups": ["apps"], "resources": [f"{kind.lower()}s/scale"], "resourceNames": ["ollama"]}
    listing = {"apiGroups": ["autoscaling"], "resources": ["horizontalpodautoscalers"], "verbs": ["list"]}
    role = {"apiGroup": RBAC, "kind": "Role", "name": "scale"}
    subject = {"kind": "ServiceAccount", "name": "corral-operator"}
    return [
        manifest(f"{RBAC}/v1", "Role", "scale", rules=[scale | {"verbs": verbs}, *[listing] * autoscalers]),
        manifest(f"{RBAC}/v1", "RoleBinding", "scale", roleRef=role, subjects=[subject]),
    ]


def autoscaler(kind="StatefulSet"):
    spec = {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": kind, "name": "ollama"}, "maxReplicas": 3}
    return manifest("autoscaling/v2", "HorizontalPodAutoscaler", "keda-hpa", spec=spec)


def scaling_endpoint(**scale):
    scale = {"targetRef": {"kind": "StatefulSet", "name": "ollama"}, "max": 2, "downAfter": 1} | scale
    return endpoint("gpu", service={"name": "ollama"}, parallel=1, models=[{"name": "m"}], scale=scale)


def replicas(pool, kind="StatefulSet"):
    return pool.find(kind, "ollama")["spec"]["replicas"]


def set_replicas(pool, count, kind="StatefulSet"):
    pool.kubectl("patch", kind, "ollama", "--type=merge", "-p", json.dumps({"spec": {"replicas": count}}))
