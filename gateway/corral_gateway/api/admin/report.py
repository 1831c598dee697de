"""Builds the report that the operator reads: the state of each server and route."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inventory.catalog import ServedModel, mixed_digests
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.lacking import BackendGap, backend_gaps, comparable, lacking_servers, once_each
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.scheduler import Scheduler
from corral_pool.names import model_key
from corral_pool.report import MOST_LISTED, LackingModel, Report, RouteReport, ServerReport
from corral_pool.snapshot import Route, Snapshot


def build_report(inventory: Inventory, dispatcher: Dispatcher, digest: str) -> Report:
    if (snapshot := inventory.snapshot) is None:
        return Report()
    servers = [*inventory.servers]
    gaps = backend_gaps(snapshot.routes, comparable(servers))
    return Report(
        revision=snapshot.revision,
        digest=digest,
        servers=[_server(server, dispatcher) for server in inventory.servers],
        routes=[
            _route(route, inventory.catalog[model_key(route.names[0])], gaps[route.name])
            for route in snapshot.routes
        ],
        mixed_digests=mixed_digests((s, model) for s in inventory.servers for model in s.models.values()),
        lacking_by_endpoint=_lacking_by_endpoint(servers),
        drained=_drained(inventory, dispatcher.scheduler, snapshot),
    )


def _drained(inventory: Inventory, scheduler: Scheduler, snapshot: Snapshot) -> list[str]:
    # The scheduler knows of background loads and of Pods that have left; the inventory, of admins' pulls.
    running = {name for name, host in scheduler.hosts.items() if host.running}
    # What runs on a server that another endpoint still uses may be that endpoint's.
    running -= {server.host_name for server in inventory.servers if not server.endpoint.drain}
    busy = {name.partition("/")[0] for name in running}
    busy.update(s.endpoint.name for s in inventory.servers if s.inflight or s.host_name in running)
    return [endpoint.name for endpoint in snapshot.endpoints if endpoint.drain and endpoint.name not in busy]


def _server(server: LiveServer, dispatcher: Dispatcher) -> ServerReport:
    host = dispatcher.scheduler.hosts.get(server.host_name)
    return ServerReport(
        endpoint=server.endpoint.name,
        name=server.config.name,
        health=server.health,
        problem=server.problem,
        degraded=dispatcher.degraded(server),
        version=server.version,
        models=sorted(model.listed for model in server.models.values()),
        loaded=sorted(entry["name"] for entry in server.loaded.values()),
        same_as=server.same_as,
        drained=server.config.drain and not (server.inflight or (host and host.running)),
    )


def _lacking_by_endpoint(servers: Iterable[LiveServer]) -> dict[str, list[LackingModel]]:
    pods = defaultdict(list)
    for server in servers:
        pods[server.endpoint.name].append(server)
    found = {}
    for name, own in pods.items():
        declared = {model_key(model.name) for model in own[0].endpoint.models}  # their pulls tell of these
        lacking = {
            model: [server.config.name for server in without]
            for model, without in lacking_servers(own).items()
            if model_key(model) not in declared
        }
        if lacking:
            found[name] = _bounded(lacking)
    return found


def _bounded(lacking: Mapping[str, Iterable[str]]) -> list[LackingModel]:
    first = ((model, sorted(lacking[model])) for model in sorted(lacking)[:MOST_LISTED])
    return [
        LackingModel(model=model, servers=names[:MOST_LISTED], count=len(names)) for model, names in first
    ]


def _route(route: Route, served_model: ServedModel, gaps: Iterable[BackendGap]) -> RouteReport:
    found = served_model.model_keys | served_model.on_demand
    without: dict[str, set[str]] = defaultdict(set)
    for gap in gaps:
        if gap.having:
            without[gap.listed].update(server.title for server in once_each(gap.lacking))
    draining = (s for s in served_model.servers if s.endpoint.drain and s.health == "up")
    return RouteReport(
        name=route.name,
        servers=served_model.ready_servers,
        draining=sorted({server.endpoint.name for server in draining}),
        lacking=_bounded(without),
        missing=sorted({b.model for b in route.backends if b.weight and model_key(b.model) not in found}),
        mixed_digests=served_model.mixed_digests,
    )
