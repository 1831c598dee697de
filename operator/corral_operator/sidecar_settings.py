"""What the operator is told about sidecars."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral_pool.certificates import read_certificates
from corral_pool.reloading import Reloader

WEBHOOK_SERVICE = "corral-webhook"
CERTIFICATE_SECRET = "corral-webhook-tls"
# A ResourceQuota may ask for any of the four.
DEFAULT_RESOURCES = {
    "requests": {"cpu": "10m", "memory": "64Mi"},
    "limits": {"cpu": "500m", "memory": "512Mi"},
}

_LARGEST_CA = 64 * 1024  # it goes into each Pod's annotations, which hold 256 KiB in all
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?")


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    pool: str  # the pool's namespace
    namespaces: tuple[str, ...]  # whose Pods are admitted
    image: str
    pull_policy: str
    pull_secrets: tuple[str, ...]
    resources: dict[str, Any] | None  # None: the default
    webhook_port: int
    webhook_configuration: str
    tls: bool = False  # whether the pool's client port has it
    tls_name: str | None = None  # in its certificate; None: the Service's
    ca: Reloader[str] | None = None  # None: the system's roots

    @property
    def audience(self) -> str:
        return f"corral.dev/{self.pool}"

    @property
    def forward_url(self) -> str:
        return f"{'https' if self.tls else 'http'}://corral.{self.pool}.svc:11434"


def read_ca(path: Path) -> str:
    pem = read_certificates(path)
    if len(pem) > _LARGEST_CA:
        raise ValueError(f"{path} is over {_LARGEST_CA // 1024} KiB: keep only the pool's own authorities")
    return pem


def read_resources(text: str) -> dict[str, Any]:
    """Parses --sidecar-resources. A mistake would have the API server refuse every labelled Pod."""
    try:
        resources = json.loads(text)
    except (ValueError, RecursionError):
        resources = None
    if not isinstance(resources, dict) or resources.keys() - {"requests", "limits"}:
        raise ValueError('write requests and limits as JSON, such as {"limits": {"memory": "128Mi"}}')
    for part, amounts in resources.items():
        if not isinstance(amounts, dict):
            raise ValueError(f'{part} must be an object, such as {{"memory": "128Mi"}}')
        for name, amount in amounts.items():
            if not _QUANTITY.fullmatch(str(amount)):
                raise ValueError(f"{part}.{name} must be a quantity, such as 50m or 128Mi")
    return resources
