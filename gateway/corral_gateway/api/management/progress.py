"""The progress of several servers, merged into that of one. Pure."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from corral_pool.store import Progress


@dataclass
class _Layer:
    status: str
    total: int
    completed: dict[Hashable, int] = field(default_factory=dict)
    sent: int = -1


class MergedProgress:
    """A layer keeps its true size, and its bar is the mean over the servers that have not failed.

    A step is sent once, when every server that is still at work has reached it. The CLI would draw
    a new line each time the step changed.
    """

    def __init__(self, servers: Iterable[Hashable]) -> None:
        self._working = set(servers)
        self._succeeded = 0
        self._layers: dict[str, _Layer] = {}
        self._waiting: dict[str, set[Hashable]] = {}  # steps, and who has reached each
        self._sent: set[str] = set()

    def update(self, server: Hashable, progress: Progress) -> list[Progress]:
        if progress.digest:
            layer = self._layers.setdefault(progress.digest, _Layer(progress.status, progress.total))
            layer.status, layer.total = progress.status, max(layer.total, progress.total)
            layer.completed[server] = progress.completed
            # The first step comes before any bar, however late some server is.
            return self._steps(force=not self._sent) + self._bars([progress.digest])
        if progress.status not in self._sent:
            self._waiting.setdefault(progress.status, set()).add(server)
        return self._steps()

    def finish(self, server: Hashable, *, succeeded: bool) -> list[Progress]:
        self._working.remove(server)
        self._succeeded += succeeded
        return self._bars(self._layers) + self._steps()

    def _bars(self, digests: Iterable[str]) -> list[Progress]:
        lines = []
        if servers := len(self._working) + self._succeeded:
            for digest in digests:
                layer = self._layers[digest]
                partial = sum(layer.completed.get(server, 0) for server in self._working)
                mean = (partial + self._succeeded * layer.total) // servers
                if mean > layer.sent:
                    layer.sent = mean
                    lines.append(Progress(layer.status, digest, layer.total, mean))
        return lines

    def _steps(self, *, force: bool = False) -> list[Progress]:
        steps = [step for step, reached in self._waiting.items() if force or reached >= self._working]
        for step in steps:
            del self._waiting[step]
        self._sent.update(steps)
        return [Progress(step) for step in steps]
