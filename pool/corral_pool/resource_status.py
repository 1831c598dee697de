"""What the operator writes in `status`. Dump these with `by_alias=True, exclude_none=True`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class _Status(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True)


class Condition(_Status):
    type: str = Field(max_length=316)
    """Accepted, ResolvedRefs, Programmed, Ready, ModelsPulled, Drained or Scaling. True is good.

    Reconciling is there, and True, only while an endpoint that scales waits for a model.
    """
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str = Field(min_length=1, max_length=1024)
    """The cause, as one CamelCase word."""
    message: str = Field(max_length=32768)
    """The cause, for people."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When the status last changed."""
    observed_generation: int | None = Field(default=None, ge=0)
    """The generation of the resource that this condition is about."""


class LackingStatus(_Status):
    model: str
    """A model that only some of the servers have."""
    servers: list[str]
    """The first 10 of those that lack it."""
    count: int = Field(ge=1)
    """How many lack it."""


class _ResourceStatus(_Status):
    observed_generation: int | None = Field(default=None, ge=0)
    """The generation of the resource that the operator last saw."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Whether the resource works and, if not, why."""


class PullStatus(_Status):
    model: str
    """A model of `spec.models` that the server lacks."""
    state: Literal["Waiting", "Pulling", "Failed"]
    """Failed lasts until a later attempt gets further."""
    percent: int | None = Field(default=None, ge=0, le=100)
    """How much has been downloaded, in steps of 10."""
    message: str | None = None
    """Why it failed."""


class ServerStatus(_Status):
    name: str
    """The Pod's name, or host:port."""
    ready: bool
    """Whether the server is up. It takes requests unless the endpoint drains."""
    message: str | None = None
    """Why it is not ready."""
    phase: Literal["Starting", "Terminating"] | None = None
    """With `scale`: the Pod has not served yet, or is going. Being down is then no fault."""
    degraded: str | None = None
    """Why a gateway avoids the server, or a model on it, although it is ready."""
    version: str | None = None
    """The version that the server reports."""
    pulls: list[PullStatus] = Field(default_factory=list)
    """The declared models that it does not have yet."""


class EndpointStatus(_ResourceStatus):
    """What the operator and the gateways see of this endpoint."""

    ready_servers: str | None = None
    """Ready servers out of all, such as `1/2`."""
    desired_servers: int | None = Field(default=None, ge=0)
    """With `scale`: how many servers the operator is heading for."""
    servers: list[ServerStatus] = Field(default_factory=list)
    """Every server behind the endpoint."""
    models: list[str] = Field(default_factory=list)
    """The models that the servers have."""
    mixed_digests: list[str] = Field(default_factory=list)
    """Those of the models whose content differs between servers of the pool."""
    lacking_models: list[LackingStatus] = Field(default_factory=list)
    """The first 10 models that only some of its Pods have. Declared ones are in `pulls` instead."""
    shared_with: list[str] = Field(default_factory=list)
    """The first 10 other endpoints that have one of its servers. Such a server's slots count once."""


class RouteStatus(_ResourceStatus):
    """What the operator and the gateways see of this route."""

    names: list[str] = Field(default_factory=list)
    """The names that the route serves, as `/api/tags` lists them."""
    servers: int | None = Field(default=None, ge=0)
    """How many servers are up, not draining, and have a backend's model."""
    mixed_digests: list[str] = Field(default_factory=list)
    """The backends' models whose content differs between the route's servers."""
    lacking_models: list[LackingStatus] = Field(default_factory=list)
    """The first 10 backends' models that only some of the selected servers have."""
