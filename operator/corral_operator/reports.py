"""Merges the reports of several gateways into one view of the pool. Pure.

Gateways probe on their own, so they disagree for a moment at every change, or for good when a network
is split. A server is up if any gateway reaches it, and down once all of them say so.
It is degraded while any of them says so.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from corral_operator.conditions import ConditionState, Reason
from corral_pool.report import LackingModel, Report, RouteReport, ServerReport


@dataclass(frozen=True)
class GatewayView:
    """What the operator knows of one gateway: whether it holds the snapshot, and its last report."""

    name: str
    ready: bool  # clients may reach it
    state: Literal["current", "pending", "failed"]  # whether it holds the snapshot, or is being given it
    report: Report | None = None  # only when current, and not while it misses a read; without its demand
    problem: str = ""  # why it failed

    @property
    def probing(self) -> bool:
        return self.report is not None and any(server.health == "unknown" for server in self.report.servers)


@dataclass(frozen=True)
class Reading:
    """A gateway's last report, with its demand, which stays true while a new snapshot is on its way."""

    report: Report | None  # None if the last call failed
    is_current: bool = False  # it is about the current snapshot


class MergedReports:
    """The ready gateways' reports, grouped by server and by route."""

    def __init__(self, views: Sequence[GatewayView]) -> None:
        self.gateways = sorted((view for view in views if view.ready), key=lambda view: view.name)
        # One that is not ready counts here: it may be terminating, with streams open.
        self._drained = {view.name: set(view.report.drained) if view.report else None for view in views}
        self.pending = any(view.state == "pending" for view in self.gateways)
        self.failed = [view for view in self.gateways if view.state == "failed"]
        # Bad news waits for a gateway that has gone quiet or is still probing: it may know better.
        self.report_missing = any(view.state == "current" and view.report is None for view in self.gateways)
        self.incomplete = self.report_missing or any(view.probing for view in self.gateways)
        self.servers: dict[tuple[str, str], list[ServerReport]] = defaultdict(list)
        self.routes: dict[str, list[RouteReport]] = defaultdict(list)
        self.mixed_digests: set[str] = set()
        self._reports = [view.report for view in self.gateways if view.report]
        for report in self._reports:
            self.mixed_digests.update(report.mixed_digests)
            for server in report.servers:
                self.servers[server.endpoint, server.name].append(server)
            for route in report.routes:
                self.routes[route.name].append(route)

    def lacking(self, endpoint: str) -> list[list[LackingModel]]:
        """What each gateway finds lacking among the endpoint's Pods."""
        return [report.lacking_by_endpoint.get(endpoint, []) for report in self._reports]

    def drained(self, endpoint: str) -> ConditionState:
        """The Drained condition. Each gateway must confirm it: a silent one may still use the endpoint."""
        if not self._drained:
            return ConditionState("False", Reason.NO_GATEWAY, "There is no gateway to confirm it")
        waits = [
            f"Gateway {name} {'has not confirmed it' if drained is None else 'still uses it'}"
            for name, drained in sorted(self._drained.items())
            if endpoint not in (drained or ())
        ]
        if waits:
            return ConditionState("False", Reason.DRAINING, "; ".join(waits))
        return ConditionState("True", Reason.DRAINED, "No gateway has a request open on it, or will send one")
