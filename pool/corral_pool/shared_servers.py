"""Finds the servers that several endpoints name. Pure."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from urllib.parse import urlsplit

from corral_pool.snapshot import Endpoint, Server


def shared_servers(endpoints: Iterable[Endpoint]) -> list[dict[str, str]]:
    """For each such server: its name in each of those endpoints, in the endpoints' order."""
    found: dict[Hashable, dict[str, str]] = defaultdict(dict)
    for endpoint in endpoints:
        for server in endpoint.servers:
            if not server.terminating:  # a new Pod may already have its address
                found[_identity(endpoint, server)].setdefault(endpoint.name, server.name)
    return [names for names in found.values() if len(names) > 1]


def _identity(endpoint: Endpoint, server: Server) -> Hashable:
    # Behind one URL, another credential may have other models and limits, as with two accounts at a provider.
    access = endpoint.protocol, *endpoint.auth_header().items(), endpoint.forward_client, endpoint.ca
    url = urlsplit(server.url)
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80), url.path, access
