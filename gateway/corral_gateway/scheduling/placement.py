"""Choosing the server for a request."""

from collections import Counter
from collections.abc import Container, Iterable

from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.servers import LiveServer


class Placement:
    def __init__(self) -> None:
        self.inflight: Counter[LiveServer] = Counter()

    def take(self, targets: Iterable[Target], tried: Container[Target]) -> Target | None:
        """A healthy server with the model loaded, else on disk; among those the least busy."""
        usable = [target for target in targets if target.server.health == "up" and target not in tried]
        if not usable:
            return None
        best = min(usable, key=lambda t: (t.key not in t.server.loaded, self.inflight[t.server]))
        self.inflight[best.server] += 1
        return best

    def give_back(self, target: Target) -> None:
        self.inflight[target.server] -= 1
        if not self.inflight[target.server]:
            del self.inflight[target.server]
