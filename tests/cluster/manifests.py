"""Manifests that the tests apply."""


def manifest(api_version, kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def endpoint(name, **spec):
    return manifest("corral.dev/v1alpha1", "OllamaEndpoint", name, spec=spec)


def route(name, backend, **spec):
    spec = {"backends": [{"model": backend}], **spec}
    return manifest("corral.dev/v1alpha1", "ModelRoute", name, spec=spec)


def secret(name, purpose, **data):
    return manifest("v1", "Secret", name, {"corral.dev/secret": purpose}, stringData=data)


def service(name, selector, port):
    return manifest("v1", "Service", name, spec={"selector": selector, "ports": [{"port": port}]})


def restricted_pod_spec(container):
    """One container, in a Pod that the `restricted` level admits and that ends at once when deleted."""
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {
        "containers": [{"securityContext": security, **container}],
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
    }
