"""What the gateway says about itself."""

from corral_gateway.gateway import Gateway
from corral_gateway.inventory.catalog import Offer, mixed_digests
from corral_gateway.inventory.servers import LiveServer
from corral_pool.names import model_key
from corral_pool.report import Report, RouteReport, ServerReport
from corral_pool.snapshot import Route


def build_report(gateway: Gateway) -> Report:
    inventory = gateway.inventory
    if (snapshot := inventory.snapshot) is None:
        return Report()
    return Report(
        revision=snapshot.revision,
        digest=gateway.digest,
        servers=[_server(server, gateway.dispatcher.degraded(server)) for server in inventory.servers],
        routes=[_route(route, inventory.catalog[model_key(route.names[0])]) for route in snapshot.routes],
        mixed_digests=mixed_digests((s, model) for s in inventory.servers for model in s.models.values()),
    )


def _server(server: LiveServer, degraded: str) -> ServerReport:
    return ServerReport(
        endpoint=server.endpoint.name,
        name=server.config.name,
        health=server.health,
        problem=server.problem,
        degraded=degraded,
        version=server.version,
        models=sorted(model.listed for model in server.models.values()),
        loaded=sorted(entry["name"] for entry in server.loaded.values()),
    )


def _route(route: Route, offer: Offer) -> RouteReport:
    found = {target.key for target in offer.targets}
    return RouteReport(
        name=route.name,
        servers=len({target.server for target in offer.targets if target.server.health == "up"}),
        missing=sorted({b.model for b in route.backends if b.weight and model_key(b.model) not in found}),
        mixed_digests=mixed_digests((target.server, target.model) for target in offer.targets),
    )
