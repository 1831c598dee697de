"""Which servers a change to a model concerns. Pure. Names are in normal form."""

from collections.abc import Iterable, Sequence

from corral_gateway.inventory.servers import LiveServer
from corral_pool.names import model_key
from corral_pool.snapshot import Route


def route_named(name: str, routes: Iterable[Route]) -> Route | None:
    """The route with this name, if any. A name that a route also runs is a stored model's, so gives None."""
    for route in routes:
        if name in map(model_key, route.names):
            return None if any(model_key(backend.model) == name for backend in route.backends) else route
    return None


def pull_targets(name: str, servers: Sequence[LiveServer], routes: Iterable[Route]) -> list[LiveServer]:
    """The servers that a pull goes to: every Ollama that could then serve the model, or that has it."""
    backends = [backend for route in routes for backend in route.backends if model_key(backend.model) == name]
    able = [
        server
        for server in _ollamas(servers)
        if name in server.models
        or not server.endpoint.routes_only
        or any(backend.selects(server.endpoint) for backend in backends)
    ]
    return _prefer_own(name, able)


def holders(name: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
    """The servers that have the model, and those that may, as they are down and have never been listed."""
    found = [server for server in _ollamas(servers) if name in server.models or _never_listed(server)]
    return found or [
        server for server in _ollamas(servers) if server.unlisted and not server.endpoint.routes_only
    ]


def stale_holders(
    name: str, servers: Sequence[LiveServer], changed: Sequence[LiveServer]
) -> list[LiveServer]:
    """The servers that would keep another model under the name that `changed` are about to write."""
    return [server for server in _ollamas(servers) if name in server.models and server not in changed]


def _ollamas(servers: Sequence[LiveServer]) -> list[LiveServer]:
    return [server for server in servers if server.endpoint.protocol == "Ollama"]


def _prefer_own(name: str, servers: list[LiveServer]) -> list[LiveServer]:
    """Drops remotes that take the client's credential, unless they have the model or are all there is."""
    if all(server.endpoint.forward_client for server in servers):
        return servers
    return [server for server in servers if not server.endpoint.forward_client or name in server.models]


def _never_listed(server: LiveServer) -> bool:
    return server.health != "up" and not server.version and not server.endpoint.forward_client
