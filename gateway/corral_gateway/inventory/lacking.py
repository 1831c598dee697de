"""Which servers lack a model. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from corral_gateway.inventory.servers import LiveServer
from corral_pool.names import model_key
from corral_pool.snapshot import Backend, Requirement, Route


@dataclass(frozen=True)
class BackendGap:
    """The servers that a backend selects, by whether they have its model."""

    model: str  # as the backend spells it
    having: list[LiveServer]
    lacking: list[LiveServer]

    @property
    def listed(self) -> str:
        """The model as the first server that has it lists it."""
        return self.having[0].models[model_key(self.model)].listed


def comparable(servers: Iterable[LiveServer]) -> list[LiveServer]:
    """The Ollama servers that are up and not draining, by title.

    No other can be filled by a pull, and what a server that is down has is not known.
    """
    found = (server for server in servers if server.is_ollama and server.takes_requests)
    return sorted(found, key=lambda server: server.title)


def lacking_servers(servers: Iterable[LiveServer]) -> dict[str, list[LiveServer]]:
    """For each model that only some comparable servers have, by listed name: those that lack it. Sorted."""
    peers = once_each(comparable(servers))
    if len(peers) < 2:
        return {}
    # The first server's spelling wins.
    models = {key: model for server in reversed(peers) for key, model in server.models.items()}
    lacking = {models[key].listed: [s for s in peers if key not in s.models] for key in sorted(models)}
    return {model: found for model, found in lacking.items() if found}


def backend_gaps(routes: Iterable[Route], servers: Sequence[LiveServer]) -> dict[str, list[BackendGap]]:
    """For each route, by name: its backends whose model some of these servers lack, by priority."""

    @cache  # many routes have the same backend
    def gap(model: str, selector: tuple[Requirement, ...]) -> BackendGap:
        key, found = model_key(model), BackendGap(model, [], [])
        selects = Backend(model=model, selector=selector).selects
        for server in servers:
            if not selector or selects(server.endpoint):
                (found.having if key in server.models else found.lacking).append(server)
        return found

    return {
        route.name: [
            found
            for backend in sorted(route.backends, key=lambda backend: backend.priority)
            if backend.weight and (found := gap(backend.model, backend.selector)).lacking
        ]
        for route in routes
    }


def once_each(servers: Iterable[LiveServer]) -> list[LiveServer]:
    """A server that several endpoints have stays only as the first of them."""
    by_host: dict[str, LiveServer] = {}
    for server in servers:
        by_host.setdefault(server.host_name, server)
    return [*by_host.values()]
