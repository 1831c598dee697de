"""What status says of an endpoint that scales, and of the routes that it backs. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from corral_operator.conditions import ConditionState, Reason
from corral_operator.wording import clauses, counted, named
from corral_pool.names import model_key
from corral_pool.snapshot import Backend, Endpoint, Snapshot

Entry = dict[str, Any]

STARTING, TERMINATING = "Starting", "Terminating"


@dataclass(frozen=True)
class ScaleState:
    """How the scaling of one endpoint stands."""

    condition: ConditionState
    desired: int | None = None  # None while the operator does not set the replicas


UNREAD = ScaleState(ConditionState("Unknown", Reason.PROBING, "Reading the workload"))


def with_phases(endpoint: Endpoint, servers: Sequence[Entry], last: Entry) -> list[Entry]:
    """Marks the servers that come or go, as it is no fault that those are down."""
    before = {server["name"]: server.get("phase") for server in last.get("servers", ())}
    pods = {pod.name: pod for pod in endpoint.servers}
    marked = []
    for server in servers:
        pod = pods[server["name"]]
        serves = server["ready"] and (pod.ready or "degraded" not in server)
        if pod.terminating:
            server = server | {"phase": TERMINATING}
        elif before.get(pod.name, STARTING) and not serves:
            server = server | {"phase": STARTING}
        marked.append(server)
    return marked


def pulled_at_zero(endpoint: Endpoint) -> ConditionState:
    """`ModelsPulled` while no server is desired and none is left to ask."""
    if failures := [f"Cannot pull {each.name}: {each.problem}" for each in endpoint.models if each.problem]:
        return ConditionState("False", Reason.PULL_FAILED, clauses(*failures))
    return ConditionState("True", Reason.SCALED_TO_ZERO, "A server that starts gets any model that it lacks")


def reconciling(endpoint: Endpoint, pulled: ConditionState | None) -> dict[str, ConditionState]:
    """`Reconciling`, while a pull is due. Helm's `--wait` goes on waiting for it, and prints its message."""
    if endpoint.drain or not pulled or pulled.reason not in (Reason.PULLING, Reason.PULL_FAILED):
        return {}
    return {"Reconciling": ConditionState("True", pulled.reason, pulled.message)}


def endpoint_ready(
    endpoint: Endpoint, serving: ConditionState, servers: Sequence[Entry], state: ScaleState
) -> ConditionState:
    """`Ready` for an endpoint that scales, given what it would be for one that does not."""
    if state.condition.status == "False":
        message = clauses(serving.message, f"not scaling: {state.condition.message}")
        return ConditionState(serving.status, serving.reason, message)
    if serving.status == "True" or state.desired is None:
        return serving
    if not state.desired:
        message = clauses(
            "Scaled to zero",
            "draining, so it takes no requests" if endpoint.drain else "a request starts a server",
            *(f"cannot pull {model.name}: {model.problem}" for model in endpoint.models if model.problem),
        )
        return ConditionState("True", Reason.SCALED_TO_ZERO, message)
    if all("phase" in server for server in servers):
        causes = serving.message if serving.reason == Reason.SERVERS_DOWN else ""
        message = clauses(f"Starting {counted(state.desired, 'server')}", causes)
        return ConditionState("False", Reason.STARTING, message)
    return serving


def starters(backend: Backend, snapshot: Snapshot, scales: Mapping[str, ScaleState]) -> dict[str, int]:
    """The desired servers of each endpoint that would start one for this backend."""
    key, found = model_key(backend.model), {}
    for endpoint in snapshot.endpoints if scales else ():
        desired = scales.get(endpoint.name, UNREAD).desired
        if desired is None or endpoint.drain or not backend.selects(endpoint):
            continue
        is_described = any(details.name == key for details in snapshot.model_details)
        if any(
            model_key(each.name) == key and (is_described or not each.problem) for each in endpoint.models
        ):
            found[endpoint.name] = desired
    return found


def route_ready(desired: Mapping[str, int]) -> ConditionState:
    """`Ready` for a route with no server, given the servers desired by the endpoints that can start one."""
    if starting := [name for name, count in desired.items() if count]:
        message = f"Waiting for a server of {named('endpoint', starting)}"
        return ConditionState("False", Reason.STARTING, message)
    message = f"Scaled to zero; a request starts a server of {named('endpoint', [*desired])}"
    return ConditionState("True", Reason.SCALED_TO_ZERO, message)
