"""The models that some servers have and others lack, with the pull that mends each gap. Pure."""

import shlex
from collections.abc import Iterable, Sequence

from corral_gateway.api.admin.schemas import ModelGap
from corral_gateway.inventory.lacking import backend_gaps, comparable, lacking_servers, once_each
from corral_gateway.inventory.servers import LiveServer
from corral_pool.snapshot import Route


def find_gaps(servers: Iterable[LiveServer], routes: Sequence[Route]) -> list[ModelGap]:
    """Compares the servers that each backend selects, and those that serve models by their own names."""
    own = [server for server in servers if not server.endpoint.forward_client]  # pulls pass the others over
    by_route = backend_gaps(routes, comparable(own))
    found = [
        (gap.listed, once_each(gap.lacking), route.names[0])
        for route in routes
        for gap in by_route[route.name]
        if gap.having and route.names
    ]
    public = [server for server in own if not server.endpoint.routes_only]
    found += [(model, lacking, model) for model, lacking in lacking_servers(public).items()]
    # A route's pull comes first, as it leaves the servers that have the model alone.
    pulls: dict[tuple[str, tuple[str, ...]], str] = {}
    for model, lacking, name in found:
        pulls.setdefault((model, tuple(server.title for server in lacking)), name)
    return [
        ModelGap(model=model, servers=[*titles], command=f"ollama pull {shlex.quote(name)}")
        for (model, titles), name in sorted(pulls.items())
    ]
