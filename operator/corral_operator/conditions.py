"""The reasons and helpers for status conditions. The compiler has further reasons of its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from corral_pool.verdicts import Problem

_LONGEST_MESSAGE = 1000  # an Event takes 1,024


class Reason(StrEnum):
    ACCEPTED = "Accepted"
    RESOLVED_REFS = "ResolvedRefs"
    PROGRAMMED = "Programmed"
    READY = "Ready"
    INVALID = "Invalid"  # left out of the snapshot; an earlier condition says why
    NO_GATEWAY = "NoGateway"
    GATEWAY_BEHIND = "GatewayBehind"
    SNAPSHOT_TOO_LARGE = "SnapshotTooLarge"
    STORE_REFUSED = "StoreRefused"
    PROBING = "Probing"
    NO_SERVERS = "NoServers"
    SERVERS_DOWN = "ServersDown"
    SERVERS_DRAINING = "ServersDraining"
    NO_BACKENDS = "NoBackends"
    MODEL_NOT_FOUND = "ModelNotFound"
    MODELS_PULLED = "ModelsPulled"
    PULLING = "Pulling"
    PULL_FAILED = "PullFailed"
    DRAINED = "Drained"
    DRAINING = "Draining"
    SCALED_TO_ZERO = "ScaledToZero"
    STARTING = "Starting"
    SCALING = "Scaling"
    SCALE_NOT_ALLOWED = "ScaleNotAllowed"
    WORKLOAD_NOT_FOUND = "WorkloadNotFound"
    AUTOSCALER_CONFLICT = "AutoscalerConflict"
    SCALE_FAILED = "ScaleFailed"


@dataclass(frozen=True)
class ConditionState:
    """A condition's status, reason and message, without its type, generation and time."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


def find_condition(status: dict[str, Any], kind: str) -> dict[str, Any]:
    return next((found for found in status.get("conditions", ()) if found.get("type") == kind), {})


def describe(problems: Iterable[Problem]) -> str:
    return shorten("; ".join(f"{p.field}: {p.message}" if p.field else p.message for p in problems))


def shorten(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else message[: _LONGEST_MESSAGE - 3] + "..."
