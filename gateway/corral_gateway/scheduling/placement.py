"""Choosing the server for a request."""

from collections.abc import Container, Iterable

from corral_gateway.inventory.catalog import Target


def choose(tiers: Iterable[Iterable[Target]], tried: Container[Target]) -> Target | None:
    """From the first tier with a healthy server: one with the model loaded, then the least busy."""
    for tier in tiers:
        if usable := [target for target in tier if target.server.health == "up" and target not in tried]:
            return min(usable, key=lambda t: (t.key not in t.server.loaded, t.server.inflight))
    return None
