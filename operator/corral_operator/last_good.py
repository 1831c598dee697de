"""What the pool runs on while its snapshot cannot be stored, and whom that affects. Pure."""

from corral_pool.resources import ENDPOINT_KIND, ROUTE_KIND
from corral_pool.snapshot import Endpoint, Route, Snapshot

_ACCESS = ("keys", "keys_required", "workloads", "grants", "teams")


def with_access_of(wanted: Snapshot, last_good: Snapshot) -> Snapshot:
    """The last good snapshot with the wanted one's keys, grants and teams: a revocation must never wait.

    Its drains are left out, as nothing could end them.
    """
    access = {field: getattr(wanted, field) for field in _ACCESS}
    return last_good.model_copy(update=access | {"endpoints": tuple(map(_undrained, last_good.endpoints))})


def _undrained(endpoint: Endpoint) -> Endpoint:
    servers = tuple(server.model_copy(update={"drain": False}) for server in endpoint.servers)
    return endpoint.model_copy(update={"servers": servers})


def not_served(wanted: Snapshot, served: Snapshot) -> set[tuple[str, str]]:
    """The kind and name of each resource that is not served as it is written."""
    before = _resources(served)
    return {identity for identity, part in _resources(wanted).items() if before.get(identity) != part}


def _resources(snapshot: Snapshot) -> dict[tuple[str, str], Endpoint | Route]:
    return {
        **{(ENDPOINT_KIND, endpoint.name): endpoint for endpoint in snapshot.endpoints},
        **{(ROUTE_KIND, route.name): route for route in snapshot.routes},
    }
