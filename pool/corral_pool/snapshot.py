"""The whole config of a pool, with every reference resolved.

Snapshots are stored in a Secret and must open in every later release: a new field needs a default.
"""

import hashlib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_THINK_LEVEL = "medium"
DEFAULT_QUEUE_LENGTH = 10_000

Protocol = Literal["Ollama", "OpenAI"]
Options = dict[str, bool | int | float | list[str]]  # as Ollama names them


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class Server(_Frozen):
    """One process behind an endpoint: its URL, or one Pod."""

    name: str  # the Pod's name, or host:port; unique within the endpoint
    url: str  # no trailing slash, no credentials, and without the /v1 of an OpenAI server
    ready: bool = True  # false: Kubernetes says the Pod is not ready, or terminating
    parallel: int | None = None  # the Pod's OLLAMA_NUM_PARALLEL
    terminating: bool = False
    versioned: bool = False  # an OpenAI server's URL ends in another version than /v1, such as /v3
    drain: bool = False  # the operator is about to scale it away


class DeclaredModel(_Frozen):
    name: str  # listed form
    warm: bool = False
    insecure: bool = False  # its registry may speak plain HTTP
    problem: str = ""  # why a pull of it fails, on a server that lacks it


class ModelDetails(_Frozen):
    """What a server last said about a declared model, so that it can be listed while no server has it."""

    name: str  # normal form
    entry: str  # its object in /api/tags, as JSON
    show: str  # its answer to /api/show, as JSON


class Scale(_Frozen):
    """The workload whose replicas the operator sets for an endpoint."""

    kind: Literal["StatefulSet", "Deployment"]
    name: str
    namespace: str = ""  # empty for the pool's own
    min: int = 1
    max: int
    down_after: float = 600  # seconds


class Endpoint(_Frozen):
    name: str
    labels: dict[str, str] = {}
    servers: tuple[Server, ...] = ()
    protocol: Protocol = "Ollama"
    routes_only: bool = False
    token: str | None = Field(default=None, repr=False)  # as it is sent, so in base64 for Basic
    token_header: str = "authorization"  # in lower case
    token_scheme: str = "Bearer"  # empty for a bare token
    forward_client: bool = False
    ca: str | None = None  # PEM, trusted in place of the system's roots
    parallel: int | None = None
    max_loaded_models: int | None = None
    max_context: int | None = None
    priority: int = 0
    drain: bool = False
    optional: bool = False
    models: tuple[DeclaredModel, ...] = ()
    scale: Scale | None = None  # left out while the operator refuses it, so that no request waits in vain

    @property
    def scales_to_zero(self) -> bool:
        return self.scale is not None and self.scale.min == 0

    def counts_as_ready(self, server: Server) -> bool:
        """Whether a Pod is ready, or a failed pull explains why not: it then serves the other models."""
        return server.ready or any(model.problem for model in self.models)

    def auth_header(self, clients_authorization: str | None = None) -> dict[str, str]:
        """The header with the credential for a server: the client's if it is to be forwarded, else ours."""
        if self.forward_client and clients_authorization is not None:
            return {"authorization": clients_authorization}
        return {self.token_header: f"{self.token_scheme} {self.token}".lstrip()} if self.token else {}

    def parallel_on(self, server: Server) -> int | None:
        """How many requests for one model the server takes at once. None if that must be learned."""
        return self.parallel or (32 if self.protocol == "OpenAI" else server.parallel)


class Requirement(_Frozen):
    """One term of a label selector."""

    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = self.key in labels and (
            self.operator.endswith(("Exists", "Exist")) or labels[self.key] in self.values
        )
        return found == (self.operator in ("In", "Exists"))


class Backend(_Frozen):
    model: str  # listed form
    weight: int = 1
    priority: int = 0
    selector: tuple[Requirement, ...] = ()
    options: Options = {}  # the route's, with the backend's own over them

    def selects(self, endpoint: Endpoint) -> bool:
        return all(requirement.holds(endpoint.labels) for requirement in self.selector)


class Timeouts(_Frozen):
    """How long a request may wait at each stage, in seconds."""

    queue: float = 300
    first_byte: float = 900
    idle: float = 300
    plain_reply: float = 3600
    unavailable: float = 30


class Queue(_Frozen):
    # A snapshot leaves defaults out, and releases differ in this one. So a stated length is never a default.
    max_length: int | None = None
    overflow_after: float = 10  # seconds

    @property
    def limit(self) -> int:
        return DEFAULT_QUEUE_LENGTH if self.max_length is None else self.max_length


class McpServer(_Frozen):
    name: str
    url: str  # empty if its Secret cannot be read
    tools: tuple[str, ...] | None = None  # the allowed ones; None allows all
    token: str | None = Field(default=None, repr=False)


class Agent(_Frozen):
    system_prompt: str = ""
    max_steps: int = 8
    mcp_servers: tuple[McpServer, ...] = ()


class Route(_Frozen):
    name: str  # of the resource
    names: tuple[str, ...]  # listed form: the model name, then its aliases, which may end in *
    backends: tuple[Backend, ...]
    keep_alive: float | None = None  # seconds; negative is for ever
    think_level: str = DEFAULT_THINK_LEVEL
    capabilities: tuple[str, ...] = ()
    context_length: int | None = None
    truncate: bool = False
    timeouts: Timeouts = Timeouts()
    queue: Queue = Queue()
    default: bool = False  # true on one route at most
    agent: Agent = Agent()


class Limits(_Frozen):
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


class TokenBudget(_Frozen):
    per_day: int | None = None
    per_month: int | None = None


class Team(_Frozen):
    """The limits that a team's keys share."""

    name: str
    secret: str  # the Secret that holds them
    budget: TokenBudget | None = None
    broken: bool = False  # then none of its keys is admitted


class _Metered(_Frozen):
    """What keys and grants have alike for the ledger and its budgets."""

    team: str = ""
    expires: int | None = None  # seconds since 1970; from then on it admits nobody
    budget: TokenBudget | None = None
    user_header: str = ""  # in lower case
    user_budget: TokenBudget | None = None  # of each person


class Key(_Metered):
    name: str  # the caller's name in metrics
    sha256: str
    admin: bool = False
    models: tuple[str, ...] | None = None  # globs with * and ?; None allows every model
    priority: int = 0
    limits: Limits | None = None
    previous_sha256: str | None = None


class Grant(_Metered):
    """What a key Secret gives to callers that show a ServiceAccount token."""

    name: str  # of the Secret
    service_account: str  # namespace/name or namespace/*
    broken: bool = False  # then it admits nobody
    models: tuple[str, ...] | None = None
    priority: int = 0
    limits: Limits | None = None


class Workloads(_Frozen):
    """Whose ServiceAccount tokens are admitted."""

    audience: str
    issuer: str
    jwks: str  # the cluster's public keys, as JSON
    namespaces: tuple[str, ...]


class Snapshot(_Frozen):
    format: Literal[1] = 1
    revision: int = 0
    endpoints: tuple[Endpoint, ...] = ()
    routes: tuple[Route, ...] = ()
    keys: tuple[Key, ...] = ()
    # True when a key Secret exists, even a broken one: a typo in it must not open the gateway.
    keys_required: bool = False
    workloads: Workloads | None = None
    grants: tuple[Grant, ...] = ()
    model_details: tuple[ModelDetails, ...] = ()
    teams: tuple[Team, ...] = ()

    def digest(self) -> str:
        """A hash of the content, without the revision. It is the same in releases that add defaults."""
        content = self.model_dump_json(exclude={"revision"}, exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()


def hash_key(key: bytes) -> str:
    """The hash that a snapshot holds in place of a client key."""
    return hashlib.sha256(key).hexdigest()
