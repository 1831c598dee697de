"""Kubernetes Events: one for each transition, worked out from the status before and after."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from corral_operator.conditions import Reason, find_condition, shorten
from corral_operator.kube import EVENTS, Kube, KubeError, Manifest
from corral_operator.status import NOT_PROBED, Status

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def transitions(before: Status, after: Status, *, optional: bool = False) -> Iterator[Event]:
    """The Events for a change of status. For an `optional` endpoint, being down is no Warning."""
    were_down = {server["name"] for server in _servers(before) if _is_down(server)}
    were_degraded = {server["name"] for server in _servers(before) if _is_degraded(server)}
    for server in _servers(after):
        name = server["name"]
        if _is_down(server) and name not in were_down:
            yield Event(
                "Normal" if optional else "Warning",
                "ServerDown",
                f"Server {name} is down: {server['message']}",
            )
        elif server["ready"] and name in were_down:
            yield Event("Normal", "ServerUp", f"Server {name} is up")
        if _is_degraded(server) and name not in were_degraded:
            yield Event("Warning", "ServerDegraded", f"Server {name} is degraded: {server['degraded']}")
        elif server["ready"] and "degraded" not in server and name in were_degraded:
            yield Event("Normal", "ServerRecovered", f"Server {name} is no longer degraded")

    # One for each model, however many servers fail to pull it.
    failed_before = _failed_pulls(before)
    for model, why in _failed_pulls(after).items():
        if model not in failed_before:
            yield Event("Warning", Reason.PULL_FAILED, f"Cannot pull {model}: {why}")

    scaling, was = find_condition(after, "Scaling"), find_condition(before, "Scaling")
    if scaling.get("status") == "False" and scaling["reason"] != was.get("reason"):
        yield Event("Warning", scaling["reason"], scaling["message"])
    elif scaling.get("status") == "True" and was.get("status") == "False":
        yield Event("Normal", scaling["reason"], scaling["message"])

    # Ready repeats the first condition that is false, so it tells of them all.
    ready = find_condition(after, "Ready")
    if ready["reason"] not in (find_condition(before, "Ready").get("reason"), Reason.PROBING):
        is_expected = optional and ready["reason"] in (Reason.SERVERS_DOWN, Reason.NO_SERVERS)
        is_normal = ready["status"] == "True" or is_expected or ready["reason"] == Reason.STARTING
        yield Event("Normal" if is_normal else "Warning", ready["reason"], ready["message"])


def _servers(status: Status) -> list[Status]:
    servers = status.get("servers")
    return servers if isinstance(servers, list) else []  # a route only counts them


def _failed_pulls(status: Status) -> dict[str, str]:
    pulls = (pull for server in _servers(status) for pull in server.get("pulls", ()))
    return {pull["model"]: pull.get("message", "") for pull in pulls if pull["state"] == "Failed"}


def _is_down(server: Status) -> bool:
    return not server["ready"] and "phase" not in server and server.get("message", NOT_PROBED) != NOT_PROBED


def _is_degraded(server: Status) -> bool:
    return "degraded" in server and "phase" not in server


async def post_event(kube: Kube, about: Manifest, event: Event) -> None:
    """Posts and logs an Event. A failure is only logged: an Event must not hold up the pool."""
    name, uid = about["metadata"]["name"], about["metadata"]["uid"]
    logger.info("%s/%s: %s: %s", about["kind"], name, event.reason, event.message)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    manifest = {
        "metadata": {"name": f"{name[:200].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": about["apiVersion"],
            "kind": about["kind"],
            "namespace": kube.namespace,
            "name": name,
            "uid": uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": shorten(event.message),
        "source": {"component": "corral-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.save(EVENTS, manifest)
    except KubeError as error:
        logger.warning("Cannot post an Event: %s", error)
