"""What users write in the `spec` of an OllamaEndpoint and a ModelRoute.

The CRDs are generated from these models: a docstring is the description, and a check that the
schema cannot express has a CEL twin in `cel_rules`.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from corral_pool.resources.base import DNS_LABEL, Count, Matches, ObjectName, Size, Spec, whole
from corral_pool.resources.duration import Duration, DurationOrForever, PositiveDuration
from corral_pool.resources.labels import LabelSelector
from corral_pool.resources.options import OptionsSpec
from corral_pool.resources.scale import ScaleSpec
from corral_pool.resources.url import LONGEST_URL, URL_RULES, check_url
from corral_pool.snapshot import Protocol

GROUP = "corral.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
ENDPOINT_KIND, ENDPOINT_PLURAL = "OllamaEndpoint", "ollamaendpoints"
ROUTE_KIND, ROUTE_PLURAL = "ModelRoute", "modelroutes"

SECRET_LABEL = f"{GROUP}/secret"
UPSTREAM_SECRET = "upstream"
KEY_SECRET = "api-key"

OLLAMA_PORT = 11434
MOST_PARALLEL = 1024
MOST_MODELS = 64
MOST_STEPS = 64
MOST_TOOLS = 128
LONGEST_MODEL_PART = 80
LONG_ROUTE_NAME = f"set spec.model: a name over {LONGEST_MODEL_PART} characters cannot be a model name"

_WORD = "A-Za-z0-9_"
_MODEL_PART = f"[{_WORD}][{_WORD}.-]{{0,79}}"


ServiceName = Annotated[
    str, Matches(DNS_LABEL, 63, "must be a Service's bare name: lower-case letters, digits and '-'")
]
NamespaceName = Annotated[
    str, Matches(DNS_LABEL, 63, "must be a namespace's name: lower-case letters, digits and '-'")
]
SecretKey = Annotated[str, Matches(f"[{_WORD}.-]+", 253, "must be letters, digits, '_', '-' and '.'")]
_MODEL = f"(([{_WORD}][{_WORD}.:-]{{0,349}}/)?[{_WORD}][{_WORD}-]{{0,79}}/)?{_MODEL_PART}(:{_MODEL_PART})?"
_MODEL_ADVICE = (
    "not a model name: write [host/][namespace/]model[:tag] with letters, digits, '_', '-' and '.'"
)
ModelName = Annotated[str, Matches(_MODEL, 600, _MODEL_ADVICE)]
Alias = Annotated[
    str,
    Matches(f"({_MODEL}|([{_WORD}][{_WORD}.:/-]*)?[*])", 600, f"{_MODEL_ADVICE}; only its end may be '*'"),
]
BackendModel = Annotated[
    str,
    Matches(
        r"[^\x00-\x20\x7f]([^\x00-\x1f\x7f]*[^\x00-\x20\x7f])?",
        600,
        "must be a model as its server lists it: one line, with no space at either end",
    ),
]
Parallel = Annotated[int, Field(ge=1, le=MOST_PARALLEL), BeforeValidator(whole)]
# Servers keep adding capabilities and levels of thinking, so neither is a fixed list.
Word = Annotated[str, Matches(r"[a-z][a-z0-9_-]*", 32, "must be one word in lower case")]
Url = Annotated[str, AfterValidator(check_url), WithJsonSchema({"type": "string", "maxLength": LONGEST_URL})]

_PORT_ADVICE = "must be a number from 1 to 65535, without quotes, or the name of a Service port"


def _check_port(port: object) -> int | str:
    if type(port) is int and 1 <= port <= 65535:
        return port
    if isinstance(port, str) and len(port) <= 63 and re.fullmatch(DNS_LABEL, port) and not port.isdigit():
        return port
    raise ValueError(_PORT_ADVICE)


Port = Annotated[
    int | str,
    PlainValidator(_check_port),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "maxLength": 63,
            "pattern": f"^{DNS_LABEL}$",
            "x-kubernetes-validations": [
                {
                    "rule": "type(self) == int ? self >= 1 && self <= 65535 : self.matches('[^0-9]')",
                    "message": _PORT_ADVICE,
                }
            ],
        }
    ),
]


class ServiceRef(Spec):
    name: ServiceName
    """Name of the Service."""
    namespace: NamespaceName | None = None
    """By default, this namespace. Another must be in the chart's `serviceNamespaces`."""
    port: Port = OLLAMA_PORT
    """Number or name of one of the Service's ports."""


class SecretRef(Spec):
    name: ObjectName
    """Name of a Secret in this namespace, labelled `corral.dev/secret: upstream`."""
    key: SecretKey = "token"
    """The entry of the Secret that holds the value."""


class CaSecretRef(SecretRef):
    key: SecretKey = "ca.crt"
    """The entry of the Secret that holds the certificates, as PEM."""


# These frame a request or its reply, or are passed on from the client.
RESERVED_HEADER = (
    "(?i)^(host|connection|proxy-connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect"
    "|content-.*|accept|accept-encoding|traceparent|anthropic-version|anthropic-beta|openai-beta)$"
)
_HEADER_IS_RESERVED = "header names one that HTTP or the API itself uses"
_NOTHING_TO_SEND = "scheme and header need secretRef"
HeaderName = Annotated[
    str, Matches(f"[{_WORD}-]+", 64, "must be a header's name alone: letters, digits, '_' and '-'")
]


class Auth(Spec):
    cel_rules = (
        {
            "rule": "has(self.secretRef) || !has(self.scheme) && !has(self.header)",
            "message": _NOTHING_TO_SEND,
        },
        {
            "rule": f"!has(self.header) || !self.header.matches('{RESERVED_HEADER}')",
            "message": _HEADER_IS_RESERVED,
        },
    )

    secret_ref: SecretRef | None = None
    """The credential for the servers: a token, or `user:password` with the scheme Basic."""
    scheme: Literal["Bearer", "Basic"] | None = None
    """The word before the credential. By default Bearer, or none if `header` is set."""
    header: HeaderName | None = None
    """The header that carries the credential, such as `api-key`. By default, `Authorization`."""
    forward_client: bool = False
    """Send a client's own `Authorization` to the servers, in place of the token. Never a Corral key."""

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if (self.scheme or self.header) and not self.secret_ref:
            raise ValueError(_NOTHING_TO_SEND)
        if self.header and re.match(RESERVED_HEADER, self.header):
            raise ValueError(_HEADER_IS_RESERVED)
        return self


class Tls(Spec):
    ca_secret_ref: CaSecretRef
    """The certificate authorities to trust for this endpoint, in place of the system's roots."""


class ModelSpec(Spec):
    name: ModelName
    """The model, as `ollama pull` takes it."""
    warm: bool = False
    """Keep it loaded too, where that evicts no live work."""
    insecure: bool = False
    """Let the servers pull it from a registry that speaks plain HTTP."""


_ONLY_OLLAMA_PULLS = "models needs protocol Ollama: an OpenAI server cannot pull"
_ONE_TARGET = "set exactly one of url and service"
_TLS_NEEDS_HTTPS = "tls needs a url that starts with https://"
_ONLY_OLLAMA_LOADS = "maxLoadedModels needs protocol Ollama: an OpenAI server does not load models on demand"
_ONLY_OLLAMA_GROWS = "maxContext needs protocol Ollama: an OpenAI server's context is set when it starts"
_SCALE_NEEDS_SERVICE = "scale needs service: the workload's Pods are found through it"
_ZERO_NEEDS_MODELS = "scale.min 0 needs models: only a request for a declared model starts a server"


class EndpointSpec(Spec):
    """Where the servers are, and how to call them."""

    cel_rules = (
        {"rule": "has(self.url) != has(self.service)", "message": _ONE_TARGET},
        {
            "rule": "!has(self.tls) || has(self.url) && self.url.startsWith('https://')",
            "message": _TLS_NEEDS_HTTPS,
        },
        {"rule": "!has(self.maxLoadedModels) || self.protocol == 'Ollama'", "message": _ONLY_OLLAMA_LOADS},
        {"rule": "!has(self.maxContext) || self.protocol == 'Ollama'", "message": _ONLY_OLLAMA_GROWS},
        {
            "rule": "!has(self.models) || size(self.models) == 0 || self.protocol == 'Ollama'",
            "message": _ONLY_OLLAMA_PULLS,
        },
        {"rule": "!has(self.scale) || has(self.service)", "message": _SCALE_NEEDS_SERVICE},
        {
            "rule": "!has(self.scale) || self.scale.min > 0 || has(self.models) && size(self.models) > 0",
            "message": _ZERO_NEEDS_MODELS,
        },
        *URL_RULES,
    )

    url: Url | None = None
    """One server, as `http(s)://host[:port][/prefix]`. Set either this or `service`."""
    service: ServiceRef | None = None
    """A Service: every Pod behind it is one server. Set either this or `url`."""
    protocol: Protocol = "Ollama"
    """The API that the servers speak. With OpenAI (vLLM, llama.cpp), `url` may end in `/v1` or `/v3`."""
    routes_only: bool = False
    """Serve this endpoint's models through ModelRoutes only, not under their own names."""
    auth: Auth | None = None
    """The credential that the servers ask for, if any."""
    tls: Tls | None = None
    """How to verify an https server whose certificate comes from a private authority."""
    parallel: Parallel | None = None
    """Requests at once for each model. Default: the Pod's OLLAMA_NUM_PARALLEL, else learned; OpenAI 32."""
    max_loaded_models: Size | None = None
    """How many models an Ollama server holds at once. By default, learned from the evictions seen."""
    max_context: Size | None = None
    """The most tokens that Corral grows a model's context to. By default, the model's trained length."""
    priority: Count = 0
    """Lower is preferred. Higher ones take overflow and failover."""
    drain: bool = False
    """Send no new requests to these servers, and let running ones finish."""
    optional: bool = False
    """These servers may sleep, so being down raises no alert and no Warning Event."""
    models: list[ModelSpec] = Field(default=[], max_length=MOST_MODELS)
    """Models that every server must have. Missing ones are pulled, and none is ever deleted."""
    scale: ScaleSpec | None = None
    """Have the operator set the replicas of the workload behind `service`, as requests need them."""

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.url is None) == (self.service is None):
            raise ValueError(_ONE_TARGET)
        if self.tls and not (self.url or "").startswith("https://"):
            raise ValueError(_TLS_NEEDS_HTTPS)
        if self.max_loaded_models and self.protocol != "Ollama":
            raise ValueError(_ONLY_OLLAMA_LOADS)
        if self.max_context and self.protocol != "Ollama":
            raise ValueError(_ONLY_OLLAMA_GROWS)
        if self.models and self.protocol != "Ollama":
            raise ValueError(_ONLY_OLLAMA_PULLS)
        if self.scale and not self.service:
            raise ValueError(_SCALE_NEEDS_SERVICE)
        if self.scale and not self.scale.min and not self.models:
            raise ValueError(_ZERO_NEEDS_MODELS)
        return self


class BackendSpec(Spec):
    model: BackendModel
    """A model as the servers list it, such as `qwen3:8b` or `/models/qwen3.gguf`."""
    weight: Count = 1
    """This backend's share of the conversations within its priority. 0 turns it off."""
    priority: Count = 0
    """Lower is preferred. Higher ones are fallbacks."""
    endpoint_selector: LabelSelector | None = None
    """Use only the OllamaEndpoints whose labels match. By default, all."""
    options: OptionsSpec | None = None
    """Ollama options for this backend. Each wins over the route's option of the same name."""


class TimeoutsSpec(Spec):
    queue: PositiveDuration | None = None
    """The longest wait for the key's turn and for a slot, over all attempts. Defaults to 5m."""
    first_byte: PositiveDuration | None = None
    """The longest wait for the first byte of a streamed reply. Defaults to 15m."""
    idle: PositiveDuration | None = None
    """The longest silence within a stream, and the longest that a reply may lie unread. Defaults to 5m."""
    plain_reply: PositiveDuration | None = None
    """The longest wait for a reply that is not streamed. Defaults to 1h."""
    unavailable: Duration | None = None
    """How long a request waits for a server that is down, if no other can take it. Defaults to 30s."""


class QueueSpec(Spec):
    max_length: Count | None = None
    """How many requests may wait for a slot, and for each key's turn. With 0, none. Defaults to 10000."""
    overflow_after: Duration | None = None
    """The expected wait beyond which the next backend or priority is used too. Defaults to 10s."""


ServerName = Annotated[str, Matches(DNS_LABEL, 32, "must be lower-case letters, digits and '-'")]
ToolName = Annotated[
    str, Matches(f"[{_WORD}./:-]+", 128, "must be a tool's whole name: letters, digits and any of _ . / : -")
]
_SAME_SERVER_NAME = "each of mcpServers needs a name of its own"


class McpServerSpec(Spec):
    cel_rules = URL_RULES

    name: ServerName
    """What errors call this server. It is put before the name of a tool that another server has too."""
    url: Url
    """Where the server speaks streamable HTTP, such as `http://docs/mcp`."""
    tools: list[ToolName] | None = Field(default=None, min_length=1, max_length=MOST_TOOLS)
    """The only tools that the model may see and call. By default, all of the server's."""
    secret_ref: SecretRef | None = None
    """A token, sent to this server as `Authorization: Bearer`."""


class AgentSpec(Spec):
    cel_rules = (
        {
            "rule": "!has(self.mcpServers)"
            " || self.mcpServers.all(a, self.mcpServers.exists_one(b, a.name == b.name))",
            "message": _SAME_SERVER_NAME,
        },
    )

    system_prompt: str = Field(default="", max_length=32768)
    """The system message of chats and agent runs. A chat's own `system` follows it."""
    max_steps: Annotated[int, Field(ge=1, le=MOST_STEPS), BeforeValidator(whole)] = 8
    """How many tool calls one answer may take. A request can only lower it."""
    mcp_servers: list[McpServerSpec] = Field(default=[], max_length=16)
    """The MCP servers whose tools the model may call."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({server.name for server in self.mcp_servers}) < len(self.mcp_servers):
            raise ValueError(_SAME_SERVER_NAME)
        return self


class RouteSpec(Spec):
    """The names that clients use, and the models that answer."""

    model: ModelName | None = None
    """The name that clients use. Defaults to the name of this resource."""
    aliases: list[Alias] = Field(default=[], max_length=64)
    """More names for the same route, such as `gpt-4o-mini`. A `*` at the end matches any rest."""
    default: bool = False
    """Answer `/v1/chat` and `/v1/agent/run` when they name no model. Of two defaults, the older wins."""
    backends: list[BackendSpec] = Field(min_length=1, max_length=16)
    """The models that may answer."""
    options: OptionsSpec | None = None
    """Ollama options that hold for every request, whatever the client sends."""
    keep_alive: DurationOrForever | None = None
    """How long Ollama keeps the model loaded after a request: such as `30m`, 0, or -1 for ever."""
    think_level: Word = "medium"
    """The `reasoning_effort` that `think: true` becomes on an OpenAI backend, such as `low` or `high`."""
    capabilities: list[Word] = Field(default=[], max_length=16)
    """What `/api/show` says the model can do, where the backend cannot tell: such as `tools` or `vision`."""
    context_length: Size | None = None
    """The context length that `/api/show` reports. To change Ollama's own, set `options.num_ctx`."""
    truncate: bool = False
    """Cut a prompt that cannot fit, as Ollama does, in place of refusing it."""
    timeouts: TimeoutsSpec | None = None
    """How long a request may wait at each stage."""
    queue: QueueSpec | None = None
    """How requests wait when every slot is taken."""
    agent: AgentSpec | None = None
    """The system prompt and the tools of `/v1/chat` and `/v1/agent/run` on this route."""
