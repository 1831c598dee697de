"""Which servers a change to a model concerns. Pure. Names are in normal form."""

from collections.abc import Iterable, Sequence

from corral_gateway.inventory.lacking import backend_gaps
from corral_gateway.inventory.servers import LiveServer
from corral_pool.names import model_key
from corral_pool.snapshot import Route


def route_named(name: str, routes: Iterable[Route]) -> Route | None:
    """The route with this name, if any. A name that a route also runs is a stored model's, so gives None."""
    route = route_with_name(name, routes)
    return None if route and any(model_key(backend.model) == name for backend in route.backends) else route


def route_with_name(name: str, routes: Iterable[Route]) -> Route | None:
    """The route with this name, even if it runs a stored model of the same name."""
    return next((route for route in routes if name in map(model_key, route.names)), None)


def routes_using(name: str, servers: Sequence[LiveServer], routes: Iterable[Route]) -> list[str]:
    """The names of the routes that have a backend for the model on one of these servers."""
    return sorted(
        route.name
        for route in routes
        if any(
            model_key(backend.model) == name and backend.selects(server.endpoint)
            for backend in route.backends
            for server in servers
        )
    )


def route_pull_targets(route: Route, servers: Sequence[LiveServer]) -> dict[str, list[LiveServer]]:
    """For each model of the route, by priority: the servers that would run it, but lack it."""
    gaps: dict[str, dict[LiveServer, None]] = {}
    spellings: dict[str, str] = {}
    for gap in backend_gaps([route], servers)[route.name]:
        name = model_key(gap.model)
        if not only_on_openai(name, gap.having):
            for server in _prefer_own(name, _ollamas([*gap.having, *gap.lacking])):
                if name not in server.models and not server.unlisted:
                    gaps.setdefault(spellings.setdefault(name, gap.model), {})[server] = None
    return {model: [*lacking] for model, lacking in gaps.items()}


def upload_targets(servers: Sequence[LiveServer]) -> list[LiveServer]:
    """The servers that get files. A file names no model, so these are all but another party's."""
    ollamas = _ollamas(servers)
    return [server for server in ollamas if not _may_be_hosted(server)] or ollamas


def distinct(servers: Iterable[LiveServer]) -> list[LiveServer]:
    """Each server once, however many endpoints have it: as the first of them that does not find it down."""
    found: dict[str, LiveServer] = {}
    for server in servers:
        if found.setdefault(server.host_name, server).health == "down" and server.health != "down":
            found[server.host_name] = server
    return [*found.values()]


def only_on_openai(name: str, servers: Sequence[LiveServer]) -> bool:
    return {server.endpoint.protocol for server in servers if name in server.models} == {"OpenAI"}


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


def _may_be_hosted(server: LiveServer) -> bool:
    endpoint = server.endpoint
    return endpoint.forward_client or (endpoint.routes_only and endpoint.token is not None)


def _never_listed(server: LiveServer) -> bool:
    return server.health != "up" and not server.version and not server.endpoint.forward_client
