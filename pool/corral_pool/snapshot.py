"""The whole config of a pool, with every reference resolved.

Snapshots are stored in a Secret and must open in every later release: a new field needs a default.
"""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class Server(_Frozen):
    """One process behind an endpoint: its URL, or one Pod."""

    name: str  # the Pod's name, or host:port; unique within the endpoint
    url: str  # no trailing slash, no credentials
    ready: bool = True  # false: Kubernetes says the Pod is not ready, or terminating


class Endpoint(_Frozen):
    name: str
    servers: tuple[Server, ...] = ()
    token: str | None = Field(default=None, repr=False)  # sent upstream as Bearer


class Backend(_Frozen):
    model: str  # listed form


class Route(_Frozen):
    name: str  # of the resource
    names: tuple[str, ...]  # listed form: the model name, then its aliases
    backends: tuple[Backend, ...]


class Key(_Frozen):
    name: str  # the caller's name in metrics
    sha256: str
    admin: bool = False


class Snapshot(_Frozen):
    format: Literal[1] = 1
    revision: int = 0
    endpoints: tuple[Endpoint, ...] = ()
    routes: tuple[Route, ...] = ()
    keys: tuple[Key, ...] = ()
    # True when a key Secret exists, even a broken one: a typo in it must not open the gateway.
    keys_required: bool = False

    def digest(self) -> str:
        """Equal for equal content, whatever the revision, and across releases that add defaults."""
        content = self.model_dump_json(exclude={"revision"}, exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()


def hash_key(key: bytes) -> str:
    """What a snapshot holds in place of a client key."""
    return hashlib.sha256(key).hexdigest()
