"""The answers of the discovery routes, merged from what the probes found. Pure."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.inventory.catalog import Offer, Target
from corral_gateway.inventory.servers import LiveServer
from corral_pool.probe import bare_show

# For a pool in which no Ollama has answered.
DEFAULT_OLLAMA_VERSION = "0.24.0"
_VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)")


def lowest_version(servers: Iterable[LiveServer]) -> str:
    """Clients choose features by this, so it must hold for whichever server answers them."""
    versions = [tuple(map(int, parts.groups())) for s in servers if (parts := _VERSION.match(s.version))]
    # A build from source calls itself 0.0.0.
    known = [version for version in versions if any(version)]
    return ".".join(map(str, min(known))) if known else DEFAULT_OLLAMA_VERSION


def representative(offer: Offer) -> Target:
    """The target that describes an offer: of its first backend, and if possible shown and up."""
    return min(offer.choices[0], key=lambda target: (target.model.show is None, target.server.health != "up"))


def tags(offers: Iterable[Offer]) -> list[dict[str, Any]]:
    return [_named(representative(offer).model.entry, offer) for offer in newest_first(offers)]


def newest_first(offers: Iterable[Offer]) -> list[Offer]:
    return sorted(offers, key=lambda offer: (-representative(offer).model.modified, offer.name))


def running(offers: Iterable[Offer]) -> list[dict[str, Any]]:
    entries = []
    for offer in offers:
        loaded = (target.server.loaded.get(target.key) for target in offer.targets)
        if entry := next(filter(None, loaded), None):
            entries.append(_named(entry, offer))
    return entries


def openai_model(offer: Offer, name: str) -> dict[str, Any]:
    parts = name.split("/")
    owner = parts[-2] if len(parts) > 1 else "library"
    return {"id": name, "object": "model", "created": representative(offer).model.modified, "owned_by": owner}


def show(offer: Offer, target: Target, answer: dict[str, Raw]) -> dict[str, Any]:
    """A server's /api/show answer, with what the route changes."""
    route, model = offer.route, target.model
    if route is None:
        return answer
    if not target.server.is_ollama:
        return bare_show(route.context_length or model.longest_context, route.capabilities)
    info: dict[str, Any] = msgspec.json.decode(answer.get("model_info", b"{}")) or {}
    info["general.basename"] = offer.name.removesuffix(":latest")
    fixed = target.backend.options.get("num_ctx")
    # Ollama caps num_ctx at the trained length.
    length = min(fixed, model.longest_context or fixed) if isinstance(fixed, int) else route.context_length
    if length:
        info[model.context_field] = length
    return {**answer, "model_info": info}


def _named(entry: dict[str, Any], offer: Offer) -> dict[str, Any]:
    return entry | {"name": offer.name, "model": offer.name}
