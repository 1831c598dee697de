"""The answers of the discovery routes, merged from what the probes found. Pure."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.inventory.servers import LiveServer
from corral_pool.probe import bare_show

# The version to report for a pool in which no Ollama has answered.
DEFAULT_OLLAMA_VERSION = "0.24.0"
_VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)")


def lowest_version(servers: Iterable[LiveServer]) -> str:
    """The pool's lowest Ollama version: clients choose features by it, so it must hold on any server."""
    versions = [tuple(map(int, parts.groups())) for s in servers if (parts := _VERSION.match(s.version))]
    # A build from source calls itself 0.0.0.
    known = [version for version in versions if any(version)]
    return ".".join(map(str, min(known))) if known else DEFAULT_OLLAMA_VERSION


def representative(served_model: ServedModel) -> Target:
    """The target that describes a served model: of its first backend, if possible up and with details."""
    return min(
        served_model.choices[0], key=lambda target: (target.model.show is None, target.server.health != "up")
    )


def tags(served_models: Iterable[ServedModel]) -> list[dict[str, Any]]:
    return [
        _named(representative(served_model).model.entry, served_model)
        for served_model in newest_first(served_models)
    ]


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


def show(served_model: ServedModel, target: Target, answer: dict[str, Raw]) -> dict[str, Any]:
    """A server's /api/show answer, with what the route changes."""
    route, model = served_model.route, target.model
    if route is None:
        return answer
    if not target.server.is_ollama:
        return bare_show(route.context_length or model.longest_context, route.capabilities)
    info: dict[str, Any] = msgspec.json.decode(answer.get("model_info", b"{}")) or {}
    info["general.basename"] = served_model.name.removesuffix(":latest")
    fixed = target.backend.options.get("num_ctx")
    # Ollama caps num_ctx at the trained length.
    length = min(fixed, model.longest_context or fixed) if isinstance(fixed, int) else route.context_length
    if length:
        info[model.context_field] = length
    return {**answer, "model_info": info}


def _named(entry: dict[str, Any], served_model: ServedModel) -> dict[str, Any]:
    return entry | {"name": served_model.name, "model": served_model.name}
