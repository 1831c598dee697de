"""Which gateways there are, and where their admin ports listen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from corral_operator.kube import Manifest


@dataclass(frozen=True)
class Target:
    """One gateway to push to."""

    name: str
    url: str
    ready: bool | None = None  # what Kubernetes says; None for a gateway that is not a Pod


def find_targets(pods: Iterable[Manifest], urls: Iterable[str]) -> Iterator[Target]:
    """Every gateway, also in Pods that are unready (they await a snapshot) or terminating (they serve)."""
    for url in urls:
        yield Target(url, url)
    for pod in pods:
        status = pod.get("status", {})
        address, port = status.get("podIP"), _admin_port(pod)
        # A finished Pod keeps an address that may be another's by now.
        if not address or not port or status.get("phase") in ("Succeeded", "Failed"):
            continue
        ready = "deletionTimestamp" not in pod["metadata"] and any(
            (condition["type"], condition["status"]) == ("Ready", "True")
            for condition in status.get("conditions", ())
        )
        host = f"[{address}]" if ":" in address else address
        yield Target(pod["metadata"]["name"], f"http://{host}:{port}", ready)


def _admin_port(pod: Manifest) -> int | None:
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", ()))
    return next((port["containerPort"] for port in ports if port.get("name") == "admin"), None)
