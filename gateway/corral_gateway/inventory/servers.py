"""What the gateway knows about one server. It outlives config changes."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from corral_pool.report import Health
from corral_pool.snapshot import Endpoint, Server


@dataclass(frozen=True)
class StoredModel:
    """A model on a server's disk."""

    name: str  # as the server lists it
    digest: str
    entry: dict[str, Any]  # from /api/tags
    show: dict[str, Raw] | None  # None until the server has answered /api/show


@dataclass(eq=False)
class LiveServer:
    endpoint: Endpoint
    config: Server
    probed: Health = "unknown"
    probe_problem: str = ""
    silent: bool = False  # down without a refusal or a reset, so open calls to it would hang
    inflight: int = 0
    version: str = ""
    # Both by normal name. A server that is down keeps `models`.
    models: dict[str, StoredModel] = field(default_factory=dict)
    loaded: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def health(self) -> Health:
        return self.probed if self.config.ready else "down"

    @property
    def problem(self) -> str:
        return self.probe_problem if self.config.ready else "its Pod is not ready"

    @property
    def title(self) -> str:
        return f"{self.endpoint.name}/{self.config.name}"
