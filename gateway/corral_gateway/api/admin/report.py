"""Builds the report that the operator reads: the state of each server and route."""

from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inventory.catalog import ServedModel, mixed_digests
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.scheduler import Scheduler
from corral_pool.names import model_key
from corral_pool.report import Report, RouteReport, ServerReport
from corral_pool.snapshot import Route, Snapshot


def build_report(inventory: Inventory, dispatcher: Dispatcher, digest: str) -> Report:
    if (snapshot := inventory.snapshot) is None:
        return Report()
    up = {server for server in inventory.servers if server.health == "up"}
    return Report(
        revision=snapshot.revision,
        digest=digest,
        servers=[_server(server, dispatcher.degraded(server)) for server in inventory.servers],
        routes=[_route(route, inventory.catalog[model_key(route.names[0])], up) for route in snapshot.routes],
        mixed_digests=mixed_digests((s, model) for s in inventory.servers for model in s.models.values()),
        drained=_drained(inventory, dispatcher.scheduler, snapshot),
    )


def _drained(inventory: Inventory, scheduler: Scheduler, snapshot: Snapshot) -> list[str]:
    # The scheduler knows of background loads and of Pods that have left; the inventory, of admins' pulls.
    busy = {title.partition("/")[0] for title, host in scheduler.hosts.items() if host.running}
    busy.update(server.endpoint.name for server in inventory.servers if server.inflight)
    return [endpoint.name for endpoint in snapshot.endpoints if endpoint.drain and endpoint.name not in busy]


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


def _route(route: Route, served_model: ServedModel, up: set[LiveServer]) -> RouteReport:
    found = served_model.model_keys
    return RouteReport(
        name=route.name,
        servers=len(served_model.servers & up),
        missing=sorted({b.model for b in route.backends if b.weight and model_key(b.model) not in found}),
        mixed_digests=served_model.mixed_digests,
    )
