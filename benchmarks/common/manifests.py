"""Corral's resources, as values and as a file's text."""

import json
from collections.abc import Iterable, Mapping


def _resource(kind: str, name: str, labels: Mapping[str, str], spec: object) -> object:
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "corral.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}


def endpoint(name: str, url: str, labels: Mapping[str, str] | None = None, **spec: object) -> object:
    return _resource("OllamaEndpoint", name, labels or {}, {"url": url, **spec})


def route(name: str, **spec: object) -> object:
    return _resource("ModelRoute", name, {}, spec)


def secret_of(name: str) -> str:
    """What the key of this name holds, unless it is given another secret."""
    return f"{name}-0123456789abcdef"


def key(name: str, secret: str = "", **limits: str) -> object:
    metadata = {"name": name, "labels": {"corral.dev/secret": "api-key"}}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"key": secret or secret_of(name), **limits},
    }


def dump(resources: Iterable[object]) -> str:
    return "\n---\n".join(map(json.dumps, resources))
