"""The `scale` of an OllamaEndpoint."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from corral_pool.resources.base import ObjectName, Spec, whole
from corral_pool.resources.duration import PositiveDuration

MOST_REPLICAS = 1000
_MIN_ABOVE_MAX = "min may not be above max"


class TargetRef(Spec):
    kind: Literal["StatefulSet", "Deployment"]
    """A StatefulSet's Pod is drained before it goes. A Deployment picks its own, so it needs `preStop`."""
    name: ObjectName
    """Name of the workload, in the Service's namespace. It must be in the chart's `scaleTargets`."""


class ScaleSpec(Spec):
    cel_rules = ({"rule": "self.min <= self.max", "message": _MIN_ABOVE_MAX},)

    target_ref: TargetRef
    """The workload whose Pods are behind the Service. Leave `replicas` out of its manifest."""
    min: Annotated[int, Field(ge=0, le=MOST_REPLICAS), BeforeValidator(whole)] = 1
    """The fewest servers. 0 needs `models`, since only a request for one of those starts a server."""
    max: Annotated[int, Field(ge=1, le=MOST_REPLICAS), BeforeValidator(whole)]
    """The most servers."""
    down_after: PositiveDuration | None = None
    """How long a server stays once it is not needed. Defaults to 10m."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min > self.max:
            raise ValueError(_MIN_ABOVE_MAX)
        return self
