"""Which servers a change to a model concerns. Pure. Names are in normal form."""

from collections.abc import Iterable, Sequence

from corral_gateway.inventory.servers import LiveServer
from corral_pool.names import model_key
from corral_pool.snapshot import Route


def route_named(name: str, routes: Iterable[Route]) -> Route | None:
    """None also for a route that runs a model of its own name: that name is a stored model's."""
    for route in routes:
        if name in map(model_key, route.names):
            return None if any(model_key(backend.model) == name for backend in route.backends) else route
    return None


def receivers(name: str, servers: Sequence[LiveServer], routes: Iterable[Route]) -> list[LiveServer]:
    """Where a pull goes: to every Ollama that could then serve the model, and to those that have it."""
    backends = [backend for route in routes for backend in route.backends if model_key(backend.model) == name]
    able = [
        server
        for server in _ollamas(servers)
        if name in server.models
        or not server.endpoint.routes_only
        or any(backend.selects(server.endpoint) for backend in backends)
    ]
    return _own_first(name, able)


def holders(name: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
    """Those that have the model, and those that may, as they are down and have never told us."""
    found = [server for server in _ollamas(servers) if name in server.models or _never_listed(server)]
    return found or [
        server for server in _ollamas(servers) if server.unlisted and not server.endpoint.routes_only
    ]


def left_behind(name: str, servers: Sequence[LiveServer], changed: Sequence[LiveServer]) -> list[LiveServer]:
    """Those that would keep another model under the name that `changed` are about to write."""
    return [server for server in _ollamas(servers) if name in server.models and server not in changed]


def _ollamas(servers: Sequence[LiveServer]) -> list[LiveServer]:
    return [server for server in servers if server.endpoint.protocol == "Ollama"]


def _own_first(name: str, servers: list[LiveServer]) -> list[LiveServer]:
    """A remote that takes the client's credential is someone else's disk: it is the last resort."""
    if all(server.endpoint.forward_client for server in servers):
        return servers
    return [server for server in servers if not server.endpoint.forward_client or name in server.models]


def _never_listed(server: LiveServer) -> bool:
    return server.health != "up" and not server.version and not server.endpoint.forward_client
