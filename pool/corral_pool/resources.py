"""What users write in the `spec` of an OllamaEndpoint and a ModelRoute.

The CRDs are generated from these models: a docstring is the description, and a check that the
schema cannot express has a CEL twin in `cel_rules`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

from corral_pool.resources_url import LONGEST_URL, URL_RULES, check_url

GROUP = "corral.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
ENDPOINT_KIND, ENDPOINT_PLURAL = "OllamaEndpoint", "ollamaendpoints"
ROUTE_KIND, ROUTE_PLURAL = "ModelRoute", "modelroutes"

SECRET_LABEL = f"{GROUP}/secret"
UPSTREAM_SECRET = "upstream"
KEY_SECRET = "api-key"

OLLAMA_PORT = 11434
LONGEST_MODEL_PART = 80
LONG_ROUTE_NAME = f"set spec.model: a name over {LONGEST_MODEL_PART} characters cannot be a model name"

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "A-Za-z0-9_"
_MODEL_PART = f"[{_WORD}][{_WORD}.-]{{0,79}}"


@dataclass(frozen=True)
class _Matches:
    """A string check that the API server makes too, so the pattern must mean the same in RE2."""

    pattern: str
    longest: int
    advice: str

    def check(self, text: str) -> str:
        if len(text) > self.longest:
            raise ValueError(f"may have at most {self.longest} characters")
        if not re.fullmatch(self.pattern, text):
            raise ValueError(self.advice)
        return text

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": f"^{self.pattern}$", "maxLength": self.longest}


ObjectName = Annotated[
    str,
    _Matches(
        rf"{_DNS_LABEL}(\.{_DNS_LABEL})*",
        253,
        "must be lower-case letters, digits, '-' and '.', with a letter or digit at each end",
    ),
]
ServiceName = Annotated[
    str, _Matches(_DNS_LABEL, 63, "must be a Service's bare name: lower-case letters, digits and '-'")
]
SecretKey = Annotated[str, _Matches(f"[{_WORD}.-]+", 253, "must be letters, digits, '_', '-' and '.'")]
ModelName = Annotated[
    str,
    _Matches(
        f"(([{_WORD}][{_WORD}.:-]{{0,349}}/)?[{_WORD}][{_WORD}-]{{0,79}}/)?{_MODEL_PART}(:{_MODEL_PART})?",
        600,
        "not a model name: write [host/][namespace/]model[:tag] with letters, digits, '_', '-' and '.'",
    ),
]
Url = Annotated[str, AfterValidator(check_url), WithJsonSchema({"type": "string", "maxLength": LONGEST_URL})]

_PORT_ADVICE = "must be a number from 1 to 65535, without quotes, or the name of a Service port"


def _check_port(port: object) -> int | str:
    if type(port) is int and 1 <= port <= 65535:
        return port
    if isinstance(port, str) and len(port) <= 63 and re.fullmatch(_DNS_LABEL, port) and not port.isdigit():
        return port
    raise ValueError(_PORT_ADVICE)


Port = Annotated[
    int | str,
    PlainValidator(_check_port),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "maxLength": 63,
            "pattern": f"^{_DNS_LABEL}$",
            "x-kubernetes-validations": [
                {
                    "rule": "type(self) == int ? self >= 1 && self <= 65535 : self.matches('[^0-9]')",
                    "message": _PORT_ADVICE,
                }
            ],
        }
    ),
]


class Spec(BaseModel):
    """Reads values as the API server does: no coercion, no unknown field, and null means absent."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        strict=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )
    cel_rules: ClassVar[tuple[Mapping[str, str], ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, written: object) -> object:
        if not isinstance(written, Mapping):
            return written
        known = {field.alias for field in cls.model_fields.values()}
        return {name: value for name, value in written.items() if value is not None or name not in known}


class ServiceRef(Spec):
    name: ServiceName
    """Name of a Service in this namespace."""
    port: Port = OLLAMA_PORT
    """Number or name of one of the Service's ports."""


class SecretRef(Spec):
    name: ObjectName
    """Name of a Secret in this namespace, labelled `corral.dev/secret: upstream`."""
    key: SecretKey = "token"
    """The entry of the Secret that holds the value."""


class Auth(Spec):
    secret_ref: SecretRef
    """A token, sent to the servers as `Authorization: Bearer`."""


_ONE_TARGET = "set exactly one of url and service"


class EndpointSpec(Spec):
    """Where the servers are, and how to call them."""

    cel_rules = ({"rule": "has(self.url) != has(self.service)", "message": _ONE_TARGET}, *URL_RULES)

    url: Url | None = None
    """One server, as `http(s)://host[:port][/prefix]`. Set either this or `service`."""
    service: ServiceRef | None = None
    """A Service: every Pod behind it is one server. Set either this or `url`."""
    auth: Auth | None = None
    """The credential that the servers ask for, if any."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.url is None) == (self.service is None):
            raise ValueError(_ONE_TARGET)
        return self


class BackendSpec(Spec):
    model: ModelName
    """A model as the servers list it, such as `llama3.2` or `qwen3:8b`."""


class RouteSpec(Spec):
    """The names that clients use, and the models that answer."""

    model: ModelName | None = None
    """The name that clients use. Defaults to the name of this resource."""
    aliases: list[ModelName] = Field(default=[], max_length=64)
    """More names for the same route, such as `gpt-4o-mini`."""
    backends: list[BackendSpec] = Field(min_length=1, max_length=16)
    """The models that may answer."""
