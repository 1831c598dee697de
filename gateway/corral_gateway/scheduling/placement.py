"""Choosing the server for a request."""

from collections.abc import Container, Iterable

from corral_gateway.inventory.catalog import Target


def choose(targets: Iterable[Target], tried: Container[Target]) -> Target | None:
    """A healthy server with the model loaded, else on disk; among those the least busy."""
    usable = [target for target in targets if target.server.health == "up" and target not in tried]
    return min(usable, key=lambda t: (t.key not in t.server.loaded, t.server.inflight), default=None)
