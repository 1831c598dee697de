"""What the operator is told at start, and the names that follow from it."""

from dataclasses import dataclass
from pathlib import Path

from corral_operator.sidecar_settings import SidecarSettings

MANAGED_LABELS = {"app.kubernetes.io/name": "corral", "app.kubernetes.io/managed-by": "corral-operator"}


@dataclass(frozen=True)
class Settings:
    namespace: str
    name: str
    gateway_urls: tuple[str, ...]  # admin URLs of the gateways that are not Pods
    kubeconfig: Path | None  # None: the Pod's ServiceAccount
    metrics_host: str
    metrics_port: int
    service_namespaces: tuple[str, ...] = ()  # others whose Services may be used
    sidecar: SidecarSettings | None = None  # None: no webhook
    leader_elect: bool = True
    valkey_secret: str | None = None
    has_ledger: bool = True

    @property
    def snapshot_secret(self) -> str:
        return f"{self.name}-snapshot"

    @property
    def first_key_secret(self) -> str:
        return f"{self.name}-default-key"

    @property
    def state_config_map(self) -> str:
        return f"{self.name}-state"

    @property
    def lease(self) -> str:
        return f"{self.name}-operator"
