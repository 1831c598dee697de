"""The answers of the discovery routes, merged from what the probes found. Pure."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.inventory.servers import LiveServer, context_field
from corral_pool.probe import bare_show

# The version to report for a pool in which no Ollama has answered.
DEFAULT_OLLAMA_VERSION = "0.24.0"


def lowest_version(servers: Iterable[LiveServer]) -> str:
    """The pool's lowest Ollama version: clients choose features by it, so it must hold on any server."""
    known = [release for server in servers if (release := server.release)]
    return ".".join(map(str, min(known))) if known else DEFAULT_OLLAMA_VERSION


def representative(served_model: ServedModel) -> Target:
    """The target that describes a served model: of its first backend, if possible up and with details."""
    targets = served_model.choices[0] if served_model.choices else served_model.described_by[:1]
    if not targets[0].model.lacks_details and targets[0].server.health == "up":
        return targets[0]  # which spares a look at each server of a large pool
    return min(targets, key=lambda target: (target.model.lacks_details, target.server.health != "up"))


def tag(served_model: ServedModel, context_of: Callable[[str], int | None]) -> dict[str, Any]:
    """A model's entry in /api/tags."""
    entry = _named(representative(served_model).model.entry, served_model)
    details = entry.get("details")
    if (
        isinstance(details, dict)
        and "context_length" in details
        and (context := context_of(served_model.name))
    ):
        entry["details"] = details | {"context_length": context}
    return entry


def newest_first(served_models: Iterable[ServedModel]) -> list[ServedModel]:
    return sorted(
        served_models,
        key=lambda served_model: (-representative(served_model).model.modified, served_model.name),
    )


def running(served_models: Iterable[ServedModel]) -> list[dict[str, Any]]:
    entries = []
    for served_model in served_models:
        loaded = (target.server.loaded.get(target.key) for target in served_model.targets)
        if entry := next(filter(None, loaded), None):
            entries.append(_named(entry, served_model))
    return entries


def openai_model(served_model: ServedModel, name: str) -> dict[str, Any]:
    parts = name.split("/")
    owner = parts[-2] if len(parts) > 1 else "library"
    return {
        "id": name,
        "object": "model",
        "created": representative(served_model).model.modified,
        "owned_by": owner,
    }


def show(
    served_model: ServedModel, target: Target, answer: dict[str, Raw], context: int | None
) -> dict[str, Any]:
    """A server's /api/show answer, with the context that a client can have and what the route changes."""
    route, model = served_model.route, target.model
    if route is None and context in (None, model.longest_context):
        return answer
    if not target.server.is_ollama:
        return bare_show(context, route.capabilities if route else ())
    info: dict[str, Any] = msgspec.json.decode(answer.get("model_info", b"{}")) or {}
    if route:
        info["general.basename"] = served_model.name.removesuffix(":latest")
    if context:
        info[context_field(info)] = context
    return {**answer, "model_info": info}


def _named(entry: dict[str, Any], served_model: ServedModel) -> dict[str, Any]:
    return entry | {"name": served_model.name, "model": served_model.name}
