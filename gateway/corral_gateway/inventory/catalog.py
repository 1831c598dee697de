"""The names that clients can ask for, and what stands behind each. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import normal_name
from corral_pool.snapshot import Route


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    """One model on one server."""

    server: LiveServer
    model: StoredModel
    key: str  # the model's normal name


@dataclass(frozen=True, slots=True, eq=False)
class Offer:
    name: str  # as listed
    route: Route | None
    targets: tuple[Target, ...]  # empty for a route whose models no server has


def build_catalog(routes: Sequence[Route], servers: Iterable[LiveServer]) -> dict[str, Offer]:
    """By normal name. A route wins over a model of the same name."""
    holders: dict[str, list[Target]] = defaultdict(list)
    for server in servers:
        for key, model in server.models.items():
            holders[key].append(Target(server, model, key))
    catalog = {key: Offer(found[0].model.name, None, tuple(found)) for key, found in holders.items()}
    for route in routes:
        targets = tuple(
            target for backend in route.backends for target in holders.get(normal_name(backend.model), ())
        )
        for name in route.names:
            catalog[normal_name(name)] = Offer(name, route, targets)
    return catalog
