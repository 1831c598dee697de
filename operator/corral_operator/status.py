"""What each resource's status should be. Pure.

The last status is an input: it keeps transition times, and stands in for what no gateway knows just
now. So the same facts give the same status, in this process or the next, and nothing is written.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from corral_operator.conditions import ConditionState, Reason, describe, find_condition, shorten
from corral_operator.model_status import (
    Pulls,
    lacking_clause,
    lacking_models,
    models_pulled,
    pull_clause,
    server_pulls,
)
from corral_operator.reports import MergedReports
from corral_operator.scale_status import (
    UNREAD,
    ScaleState,
    endpoint_ready,
    pulled_at_zero,
    reconciling,
    route_ready,
    starters,
    with_phases,
)
from corral_operator.wording import clauses, counted, named
from corral_pool.names import model_key
from corral_pool.report import MOST_LISTED, ServerReport
from corral_pool.resources import ENDPOINT_KIND
from corral_pool.shared_servers import shared_servers
from corral_pool.snapshot import Endpoint, Route
from corral_pool.verdicts import Compiled, Problem

Status = dict[str, Any]

NOT_PROBED = "not probed yet"

_PROBING = ConditionState("Unknown", Reason.PROBING, "Waiting for the gateways to probe the servers")
_ROUTE_REASONS = (
    Reason.READY,
    Reason.SERVERS_DOWN,
    Reason.SERVERS_DRAINING,
    Reason.MODEL_NOT_FOUND,
    Reason.SCALED_TO_ZERO,
    Reason.STARTING,
)


class StatusDeriver:
    """Works out a resource's status from the compiled pool and the gateways' reports."""

    def __init__(
        self,
        compiled: Compiled,
        merged: MergedReports,
        now: datetime,
        store_errors: Mapping[tuple[str, str], ConditionState] | None = None,
        pulls: Pulls = lambda *_: None,
        scales: Mapping[str, ScaleState] | None = None,
    ) -> None:
        self._pulls = pulls
        self._scales = scales or {}
        self._snapshot = compiled.snapshot
        self._store_errors = store_errors or {}  # by kind and name: why the gateways lack its last change
        self._problems = {(verdict.kind, verdict.name): verdict.problems for verdict in compiled.verdicts}
        self._endpoints = {endpoint.name: endpoint for endpoint in compiled.snapshot.endpoints}
        self._routes = {route.name: route for route in compiled.snapshot.routes}
        self._sharing: dict[str, set[str]] = defaultdict(set)  # the other endpoints with one of its servers
        for names in shared_servers(compiled.snapshot.endpoints):
            for name in names:
                self._sharing[name].update(names.keys() - {name})
        self._merged = merged
        self._now = now.strftime("%Y-%m-%dT%H:%M:%SZ")

    def status(self, resource: dict[str, Any]) -> Status:
        name, generation = resource["metadata"]["name"], resource["metadata"]["generation"]
        last = resource.get("status", {})
        same_spec = last if last.get("observedGeneration") == generation else {}
        further: dict[str, ConditionState] = {}
        if resource["kind"] == ENDPOINT_KIND:
            included = name in self._endpoints
            endpoint = self._endpoints.get(name, Endpoint(name=name))
            fields, pulling = self._endpoint(endpoint, last), ""
            if endpoint.models:
                fields["servers"] = self._with_pulls(endpoint, fields["servers"], same_spec)
                further["ModelsPulled"] = models_pulled(endpoint, fields["servers"])
                pulling = pull_clause(further["ModelsPulled"], fields["servers"])
            if endpoint.drain:
                further["Drained"] = self._drained(name)
            serving = _endpoint_serving(endpoint, fields, pulling, sorted(self._sharing[name]))
            if endpoint.scale:
                scale = self._scales.get(name, UNREAD)
                further["Scaling"] = scale.condition
                fields["servers"] = with_phases(endpoint, fields["servers"], last)
                fields |= {} if scale.desired is None else {"desiredServers": scale.desired}
                if scale.desired == 0 and all(server.terminating for server in endpoint.servers):
                    further["ModelsPulled"] = pulled_at_zero(endpoint)
                serving = endpoint_ready(endpoint, serving, fields["servers"], scale)
                further |= reconciling(endpoint, further.get("ModelsPulled"))
        else:
            included = name in self._routes
            route = self._routes.get(name, Route(name=name, names=(), backends=()))
            fields, serving = self._route(route, same_spec)

        problems = self._problems.get((resource["kind"], name), ())
        states = {
            "Accepted": _from_problems(problems, Reason.ACCEPTED, "The spec is valid"),
            "ResolvedRefs": _from_problems(problems, Reason.RESOLVED_REFS, "No reference is broken"),
            "Programmed": self._store_errors.get((resource["kind"], name)) or self._programmed(included),
        }
        states["Ready"] = next((found for found in states.values() if found.status != "True"), serving)
        states |= further
        conditions = [self._condition(kind, found, generation, last) for kind, found in states.items()]
        return {"observedGeneration": generation, "conditions": conditions, **fields}

    def _condition(self, kind: str, state: ConditionState, generation: int, last: Status) -> Status:
        before = find_condition(last, kind)
        since = before.get("lastTransitionTime") if before.get("status") == state.status else None
        return {
            "type": kind,
            "status": state.status,
            "reason": str(state.reason),
            "message": shorten(state.message),
            "observedGeneration": generation,
            "lastTransitionTime": since or self._now,
        }

    def _programmed(self, included: bool) -> ConditionState:
        if not included:
            return ConditionState("False", Reason.INVALID, "Left out of the gateways' config")
        if not self._merged.gateways:
            return ConditionState("False", Reason.NO_GATEWAY, "No gateway is ready")
        if failed := self._merged.failed:
            message = "; ".join(f"Gateway {view.name} {view.problem}" for view in failed)
            return ConditionState("False", Reason.GATEWAY_BEHIND, message)
        # No count of gateways here, or scaling them would rewrite every resource.
        return ConditionState("True", Reason.PROGRAMMED, "Every ready gateway holds it")

    def _drained(self, name: str) -> ConditionState:
        drained = self._merged.drained(name)
        users = sorted(other for other in self._sharing[name] if not self._endpoints[other].drain)
        note = f"its servers still get requests through {named('endpoint', users)}" if users else ""
        return replace(drained, message=clauses(drained.message, note))

    def _endpoint(self, endpoint: Endpoint, last: Status) -> Status:
        last_servers = {
            server["name"]: {
                field: value for field, value in server.items() if field not in ("pulls", "phase")
            }
            for server in last.get("servers", ())
        }
        servers: list[Status] = []
        models: set[str] = set()
        remembered = False
        for name in sorted(server.name for server in endpoint.servers):
            reports = self._merged.servers.get((endpoint.name, name), [])
            partial = (
                self._merged.report_missing or not reports or any(r.health == "unknown" for r in reports)
            )
            servers.append(_server(name, reports, last_servers.get(name), partial))
            models.update(model for r in reports if r.health == "up" for model in r.models)
            remembered |= partial and name in last_servers and servers[-1]["ready"]
        up = sum(server["ready"] for server in servers)
        # Gateways that started at different times remember different models of a dead server, so only
        # those of live ones count. With none alive, the last list stays.
        if remembered or (not up and any(server["name"] in last_servers for server in servers)):
            models.update(last.get("models", ()))
        differing = set(map(model_key, self._mixed(self._merged.mixed_digests, last)))
        # An OpenAI server has no digests, so it takes no part in the difference.
        mixed = sorted(m for m in models if model_key(m) in differing and endpoint.protocol == "Ollama")
        fields = {
            "readyServers": f"{up}/{len(servers)}",
            "servers": servers,
            "models": sorted(models),
            "mixedDigests": mixed,
        }
        lacking = lacking_models(
            self._merged.lacking(endpoint.name), last.get("lackingModels", []), self._merged.incomplete
        )
        sharing = sorted(self._sharing[endpoint.name])[:MOST_LISTED]
        return fields | _unless_empty(lackingModels=lacking, sharedWith=sharing)

    def _with_pulls(self, endpoint: Endpoint, servers: Sequence[Status], last: Status) -> list[Status]:
        written = {server["name"]: server.get("pulls", []) for server in last.get("servers", ())}
        extended = []
        for server in servers:
            name = server["name"]
            pulls = server_pulls(endpoint, self._pulls(endpoint.name, name), written.get(name))
            extended.append(server | {"pulls": pulls} if pulls else server)
        return extended

    def _mixed(self, reported: Collection[str], last: Status) -> list[str]:
        """The models whose digests differ. One leaves the list only once every gateway has reported."""
        kept = last.get("mixedDigests", ()) if self._merged.incomplete else ()
        return sorted({*reported, *kept})

    def _route(self, route: Route, last: Status) -> tuple[Status, ConditionState]:
        reports = self._merged.routes.get(route.name, [])
        count = max((report.servers for report in reports), default=0)
        missing = sorted(set.intersection(*(set(report.missing) for report in reports))) if reports else []
        scaling = [(b.model, starters(b, self._snapshot, self._scales)) for b in route.backends if b.weight]
        missing = sorted(set(missing) - {model for model, found in scaling if found})
        incomplete = self._merged.incomplete or not reports
        before = find_condition(last, "Ready")
        last_count = last.get("servers", 0)
        mixed = self._mixed({model for report in reports for model in report.mixed_digests}, last)
        wanted = {backend.model for backend in route.backends if backend.weight}
        narrowed = any(backend.selector and backend.model in missing for backend in route.backends)
        absent = f"{'selected ' if narrowed else ''}server has {', '.join(missing)}"
        drains = sorted({name for report in reports for name in report.draining})
        draining = f"{named('endpoint', drains)} {'are' if drains[1:] else 'is'} draining" if drains else ""
        lacking = lacking_models([r.lacking for r in reports], last.get("lackingModels", []), incomplete)
        if not wanted:
            serving = ConditionState("False", Reason.NO_BACKENDS, "Every backend has weight 0")
        elif incomplete and before.get("reason") in _ROUTE_REASONS and count <= last_count:
            serving = ConditionState(before["status"], before["reason"], before["message"])
        elif count:
            notes = draining, f"no {absent}" if missing else "", lacking_clause(lacking), _differing(mixed)
            message = clauses(f"Served by {counted(count, 'server')}", *notes)
            serving = ConditionState("True", Reason.READY, message)
        elif incomplete:
            serving = _PROBING
        elif desired := {name: count for _, found in scaling for name, count in found.items()}:
            serving = route_ready(desired)
        elif draining:
            serving = ConditionState(
                "False", Reason.SERVERS_DRAINING, f"No server takes requests: {draining}"
            )
        elif missing and len(missing) >= len(wanted):
            message = clauses(f"No {absent}", self._declared_by(route))
            serving = ConditionState("False", Reason.MODEL_NOT_FOUND, message)
        else:
            serving = ConditionState("False", Reason.SERVERS_DOWN, "Every server that has its models is down")
        servers = max(count, last_count) if incomplete else count
        fields = {"names": list(route.names), "servers": servers, "mixedDigests": mixed}
        return fields | _unless_empty(lackingModels=lacking), serving

    def _declared_by(self, route: Route) -> str:
        """Points to the endpoints whose status shows the pull of one of the route's models."""
        names = [
            endpoint.name
            for endpoint in self._endpoints.values()
            if any(
                backend.weight
                and model_key(backend.model) == model_key(model.name)
                and backend.selects(endpoint)
                for model in endpoint.models
                for backend in route.backends
            )
        ]
        return f"see the pull on {named('endpoint', names)}" if names else ""


def _unless_empty(**fields: list[Any]) -> Status:
    """Leaves out empty lists, which a CRD of an earlier release would drop, causing a write each time."""
    return {name: value for name, value in fields.items() if value}


def _from_problems(problems: Sequence[Problem], condition: Reason, ok_message: str) -> ConditionState:
    if found := [problem for problem in problems if problem.condition == condition]:
        return ConditionState("False", found[0].reason, describe(found))
    return ConditionState("True", condition, ok_message)


def _server(name: str, reports: Sequence[ServerReport], last: Status | None, partial: bool) -> Status:
    """One server's status. `partial` is true while a gateway has yet to report on it."""
    up = [report for report in reports if report.health == "up"]
    down = [report for report in reports if report.health == "down"]
    if last and partial and not up:
        return last
    last = last or {}
    server: Status = {"name": name, "ready": bool(up)}
    if not up:
        problems = [shorten(report.problem or "down") for report in down]
        server["message"] = _stable_choice(problems, last.get("message")) or NOT_PROBED
    reasons = [shorten(report.degraded) for report in up if report.degraded]
    if partial and "degraded" in last:  # the gateway that said so may be the one not heard from
        reasons.append(last["degraded"])
    if reasons:
        server["degraded"] = _stable_choice(reasons, last.get("degraded"))
    if version := _stable_choice([r.version for r in up if r.version], last.get("version")) or last.get(
        "version"
    ):
        server["version"] = version
    return server


def _stable_choice(offered: Sequence[str], last: str | None) -> str | None:
    """Picks one of several true answers: the one already written, if it is among them."""
    return last if last in offered else min(offered, default=None)


def _endpoint_serving(
    endpoint: Endpoint, fields: Status, pulling: str, sharing: Sequence[str]
) -> ConditionState:
    servers = fields["servers"]
    if not servers:
        return ConditionState("False", Reason.NO_SERVERS, "The Service has no Pods behind it")
    if up := sum(server["ready"] for server in servers):
        message = clauses(
            f"{up} of {counted(len(servers), 'server')} up",
            "draining, so it takes no requests" if endpoint.drain else "",
            pulling,
            *(f"{s['name']} is degraded: {s['degraded']}" for s in servers if "degraded" in s),
            lacking_clause(fields.get("lackingModels", ())),
            f"slots are shared with {named('endpoint', sharing)}" if sharing else "",
            _differing(fields["mixedDigests"]),
        )
        return ConditionState("True", Reason.READY, message)
    if any(server.get("message") == NOT_PROBED for server in servers):
        return _PROBING
    causes = (f"{server['name']}: {server.get('message', 'down')}" for server in servers)
    return ConditionState("False", Reason.SERVERS_DOWN, clauses(pulling, *causes))


def _differing(mixed: Sequence[str]) -> str:
    return f"digests differ between servers for {', '.join(mixed)}" if mixed else ""
