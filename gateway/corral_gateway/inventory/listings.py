"""The answers of the discovery routes, merged from what the probes found. Pure."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from corral_gateway.inventory.catalog import Offer, Target
from corral_gateway.inventory.servers import LiveServer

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
    """The target that describes an offer: the first one that is up and has been shown."""
    return min(offer.targets, key=lambda target: (target.model.show is None, target.server.health != "up"))


def tags(offers: Iterable[Offer]) -> list[dict[str, Any]]:
    entries = [_named(representative(offer).model.entry, offer) for offer in offers if offer.targets]
    return sorted(entries, key=lambda entry: (-_modified(entry), entry["name"]))


def running(offers: Iterable[Offer]) -> list[dict[str, Any]]:
    entries = []
    for offer in offers:
        loaded = (target.server.loaded.get(target.key) for target in offer.targets)
        if entry := next(filter(None, loaded), None):
            entries.append(_named(entry, offer))
    return entries


def openai_model(entry: dict[str, Any]) -> dict[str, Any]:
    parts = entry["name"].split("/")
    owner = parts[-2] if len(parts) > 1 else "library"
    return {"id": entry["name"], "object": "model", "created": _modified(entry), "owned_by": owner}


def _named(entry: dict[str, Any], offer: Offer) -> dict[str, Any]:
    return entry | {"name": offer.name, "model": offer.name}


def _modified(entry: dict[str, Any]) -> int:
    try:
        return int(datetime.fromisoformat(str(entry.get("modified_at"))).timestamp())
    except ValueError:
        return 0
