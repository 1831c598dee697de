"""The loop that carries out the decisions for one endpoint.

All that it must know after a restart is in the workload's replicas. A drain is never taken over: it is
left out of the next snapshot, and decided again.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from corral_operator.conditions import ConditionState, Reason
from corral_operator.events import Event, post_event
from corral_operator.kube import Kube, KubeError, Manifest
from corral_operator.model_status import Pulls
from corral_operator.reports import Reading
from corral_operator.scale_status import ScaleState
from corral_operator.scaling.decision import Decision, History, Hold, decide
from corral_operator.scaling.observation import StoredModels, observe, removal_order, up_servers
from corral_operator.scaling.workload import Refused, Replicas, Workload
from corral_operator.trigger import Trigger
from corral_operator.wording import clauses, counted
from corral_pool.snapshot import Endpoint, Scale, Server, Snapshot

_READ_SECONDS = 2.0  # the subresource cannot be watched
_AUTOSCALER_SECONDS = 10.0
_PAUSE_SECONDS = 0.05
# Requests that wait are left out, as they come and go too fast for status.
_HOLDS = {
    Hold.MISSING_REPORT: "none goes until every gateway reports",
    Hold.PULLING: "none goes while a model is pulled",
    Hold.OTHERS_NOT_SERVING: "none goes until the others serve",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Links:
    """The parts of the operator that a worker reads from and reports to."""

    kube: Kube
    readings: Callable[[], Sequence[Reading]]
    pulls: Pulls
    on_plan: Callable[[], None]
    on_state: Callable[[str, ScaleState | None], None]


@dataclass(frozen=True)
class Plan:
    """What a worker changes in the snapshot."""

    refused: bool = False
    victim: Server | None = None
    surplus: tuple[Server, ...] = ()


@dataclass(frozen=True)
class Subject:
    """An endpoint that scales, as last compiled."""

    endpoint: Endpoint
    scale: Scale
    snapshot: Snapshot
    resource: Manifest


class ScaleWorker:
    def __init__(self, links: Links, subject: Subject) -> None:
        self._links = links
        self._subject = subject
        self._workload = Workload(links.kube, subject.scale)
        self._history = History()
        self._stored = StoredModels()
        self._state: ScaleState | None = None
        self._replicas = Replicas(0, "")
        self._read_at = self._checked_at = -math.inf
        self._may_write = False
        self._refused_count: int | None = None  # a policy may refuse only some counts
        self.trigger = Trigger()
        self.started = asyncio.Event()
        self.plan = Plan()
        self.delivered: Plan | None = None  # the one in the gateways' current snapshot

    def update(self, subject: Subject) -> None:
        if subject.endpoint != self._subject.endpoint:
            self._read_at = -math.inf  # a Pod may be new because someone has set the replicas
        if subject.scale != self._subject.scale:
            self._refused_count = None
        self._subject = subject
        self.trigger.fire()

    async def run(self) -> None:
        while True:
            pause = _PAUSE_SECONDS
            try:
                await self._step(self._subject)
            except Refused as refusal:
                self._history, self._may_write = History(), False
                self._publish(Plan(refused=True), ScaleState(refusal.condition))
                self._checked_at, pause = -math.inf, _READ_SECONDS
            except Exception as error:
                self._read_at = -math.inf
                if isinstance(error, KubeError) and error.status == 409:
                    self.trigger.fire()
                else:
                    self._failed(error)
                    pause = _READ_SECONDS
            await asyncio.sleep(pause)
            await self.trigger.wait(_READ_SECONDS - pause)

    async def _step(self, subject: Subject) -> None:
        await self._refresh()
        endpoint, before, now = subject.endpoint, self._replicas.count, monotonic()
        readings, victim = self._links.readings(), self.plan.victim
        unstored = self._stored.any_unstored(endpoint, subject.snapshot, up_servers(endpoint, readings), now)
        # By identity: a confirmation of an earlier drain of the same Pod does not count.
        drained = victim if self.delivered is self.plan else None
        seen = observe(endpoint, before, readings, self._links.pulls, drained, unstored)
        decision = decide(subject.scale, self._history, seen, now)
        self._history = decision.history
        if decision.replicas != before:
            await self._write(decision.replicas)

        order = removal_order(endpoint, decision.replicas)
        plan = Plan(victim=order.victim if decision.drain else None, surplus=order.surplus)
        self._publish(plan, self._describe(subject.scale, decision, plan))
        for event in self._events(before, decision.replicas, victim, plan.victim):
            await post_event(self._links.kube, subject.resource, event)
        if decision.replicas != before:
            self.trigger.fire()

    async def _refresh(self) -> None:
        now = monotonic()
        if not self._may_write or now - self._read_at >= _READ_SECONDS:
            self._read_at = now
            self._replicas = await self._workload.read()
        if now - self._checked_at >= _AUTOSCALER_SECONDS:
            await self._workload.refuse_autoscalers()
            self._checked_at = now
        if not self._may_write:  # so that status tells of a missing right before a request needs it
            count = self._replicas.count if self._refused_count is None else self._refused_count
            await self._workload.write(replace(self._replicas, count=count), dry_run=True)
            self._may_write, self._refused_count = True, None

    async def _write(self, count: int) -> None:
        try:
            self._replicas = await self._workload.write(replace(self._replicas, count=count))
        except Refused:
            self._refused_count = count
            raise

    def _failed(self, error: Exception) -> None:
        """An outage ends the drain, which could not be finished. Requests go on waiting for their server."""
        message = f"Cannot scale {self._workload.title} just now; the operator's log says why"
        condition = ConditionState("Unknown", Reason.SCALE_FAILED, message)
        if not self._state or self._state.condition != condition:
            trace = not isinstance(error, KubeError)
            logger.error("Cannot scale %s: %s", self._workload.title, error, exc_info=trace)
        state = ScaleState(condition, self._state.desired if self._state else None)
        self._publish(replace(self.plan, victim=None), state)

    def _publish(self, plan: Plan, state: ScaleState) -> None:
        if plan != self.plan:
            self.plan = plan
            self._links.on_plan()
        if state != self._state:
            self._state = state
            self._links.on_state(self._subject.endpoint.name, state)
        self.started.set()

    def _describe(self, scale: Scale, decision: Decision, plan: Plan) -> ScaleState:
        message = clauses(
            f"{self._workload.title} is set to {counted(decision.replicas, 'replica')},"
            f" of {scale.min} to {scale.max}",
            f"draining {plan.victim.name}" if plan.victim else "",
            _HOLDS.get(decision.hold, "") if decision.hold else "",
        )
        return ScaleState(ConditionState("True", Reason.SCALING, message), decision.desired)

    def _events(
        self, before: int, after: int, drained: Server | None, draining: Server | None
    ) -> list[Event]:
        events, old, new = [], drained and drained.name, draining and draining.name
        if old and old != new and after >= before:
            events.append(Event("Normal", "DrainCancelled", f"Server {old} is no longer drained"))
        if after != before:
            message = f"Scaled {self._workload.title} from {before} to {after}"
            events.append(Event("Normal", "ScaledUp" if after > before else "ScaledDown", message))
        if new and new != old:
            events.append(Event("Normal", "DrainStarted", f"Draining server {new}, which is not needed"))
        return events
