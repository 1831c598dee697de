"""What compiling says about each resource."""

from dataclasses import dataclass
from typing import Literal

from corral_pool.snapshot import Snapshot


@dataclass(frozen=True)
class Problem:
    """One fault of one resource."""

    condition: Literal["Accepted", "ResolvedRefs"]  # the one that this turns false
    reason: str  # CamelCase, for the condition
    field: str  # such as spec.auth.secretRef.name
    message: str  # never holds a Secret's value


@dataclass(frozen=True)
class Verdict:
    """The problems of one resource: none if it is sound."""

    kind: str  # OllamaEndpoint, ModelRoute, or Secret for a key
    name: str
    problems: tuple[Problem, ...] = ()


@dataclass(frozen=True)
class Compiled:
    """The result of compiling a pool."""

    snapshot: Snapshot  # at revision 0
    verdicts: tuple[Verdict, ...]  # one for every endpoint, route and key Secret
