"""What the operator is told about sidecars."""

import json
import re
from dataclasses import dataclass
from typing import Any

WEBHOOK_SERVICE = "corral-webhook"
CERTIFICATE_SECRET = "corral-webhook-tls"

_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?")


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    pool: str  # the pool's namespace
    namespaces: tuple[str, ...]  # whose Pods are admitted
    image: str
    pull_policy: str
    pull_secrets: tuple[str, ...]
    resources: dict[str, Any]
    webhook_port: int
    webhook_configuration: str

    @property
    def audience(self) -> str:
        return f"corral.dev/{self.pool}"

    @property
    def forward_url(self) -> str:
        return f"http://corral.{self.pool}.svc:11434"


def read_resources(text: str) -> dict[str, Any]:
    """Checked at start, since a mistake here would have the API server refuse every labelled Pod."""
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
