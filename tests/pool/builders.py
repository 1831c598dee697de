"""Manifests in a line each."""

import base64

from corral_pool.compiler import compile_pool


def manifest(version, kind, name, created=None, labels=None, **fields):
    metadata = {"name": name}
    if created:
        metadata["creationTimestamp"] = created
    if labels:
        metadata["labels"] = labels
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def endpoint(name="gpu", **spec):
    return manifest("corral.dev/v1alpha1", "OllamaEndpoint", name, spec=spec)


def route(name="chat", created=None, **spec):
    spec = {"backends": [{"model": "smol"}]} | spec
    return manifest("corral.dev/v1alpha1", "ModelRoute", name, created, spec=spec)


def secret(name, label, created=None, **entries):
    data = {entry: base64.b64encode(value.encode()).decode() for entry, value in entries.items()}
    return manifest("v1", "Secret", name, created, label and {"corral.dev/secret": label}, data=data)


def service(name="ollama", **spec):
    return manifest("v1", "Service", name, spec={"ports": [{"name": "http", "port": 11434}]} | spec)


def endpoint_slice(*pods, name="ollama-1", family="IPv4", ports=None, of="ollama"):
    return manifest(
        "discovery.k8s.io/v1",
        "EndpointSlice",
        name,
        labels={"kubernetes.io/service-name": of},
        addressType=family,
        ports=[{"name": "http", "port": 8080}] if ports is None else ports,
        endpoints=list(pods),
    )


def pod(name, address, **conditions):
    return {"addresses": [address], "conditions": conditions, "targetRef": {"kind": "Pod", "name": name}}


def problems(*manifests):
    return [problem for verdict in compile_pool(manifests).verdicts for problem in verdict.problems]
