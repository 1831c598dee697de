"""Writes each resource's status when it differs from what is there, and posts the Events of the change."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime

from corral_operator.conditions import ConditionState, Reason
from corral_operator.events import post_event, transitions
from corral_operator.gateways import SnapshotPusher
from corral_operator.kube import ENDPOINTS, ROUTES, Kube, KubeError, Manifest
from corral_operator.metrics import Metrics
from corral_operator.reports import MergedReports
from corral_operator.scale_status import ScaleState
from corral_operator.status import StatusDeriver
from corral_operator.trigger import Trigger
from corral_pool.puller import ModelPuller
from corral_pool.verdicts import Compiled

_WRITERS = 8
_RETRY_SECONDS = 2.0
_POOL_WIDE = (Reason.SNAPSHOT_TOO_LARGE, Reason.STORE_REFUSED)  # one Event, on the Secret, tells of these
_KINDS = {kind.name: kind for kind in (ENDPOINTS, ROUTES)}

logger = logging.getLogger(__name__)


class StatusWriter:
    """Keeps statuses current. It calls `on_stale` when a resource or the puller's notes have changed."""

    def __init__(
        self,
        kube: Kube,
        pusher: SnapshotPusher,
        metrics: Metrics,
        trigger: Trigger,
        on_stale: Callable[[], None],
    ) -> None:
        self._kube = kube
        self._pusher = pusher
        self._metrics = metrics
        self._trigger = trigger
        self._on_stale = on_stale
        self.puller = ModelPuller(trigger.fire, on_notes=on_stale)
        self._resources: dict[str, Manifest] = {}  # by uid
        self._compiled: Compiled | None = None
        self._store_errors: Mapping[tuple[str, str], ConditionState] = {}
        self._scales: dict[str, ScaleState] = {}  # by endpoint

    def set_scale(self, endpoint: str, state: ScaleState | None) -> None:
        """Takes the state of an endpoint's scaling, or None once it has none."""
        if state:
            self._scales[endpoint] = state
        else:
            self._scales.pop(endpoint, None)
        if state and state.desired is not None:
            self._metrics.desired_servers.labels(endpoint).set(state.desired)
        else:
            with suppress(KeyError):
                self._metrics.desired_servers.remove(endpoint)
        self._trigger.fire()

    def update(
        self,
        resources: Iterable[Manifest],
        compiled: Compiled,
        store_errors: Mapping[tuple[str, str], ConditionState],
    ) -> None:
        self._resources = {resource["metadata"]["uid"]: self._later(resource) for resource in resources}
        self._compiled, self._store_errors = compiled, store_errors
        self.puller.follow(compiled.snapshot)
        self._trigger.fire()

    async def run(self) -> None:
        failed = False
        async with aclosing(self.puller):
            while True:
                await self._trigger.wait(_RETRY_SECONDS if failed else None)
                failed = not await self._write_all()

    async def _write_all(self) -> bool:
        merged = MergedReports(self._pusher.views())
        # A push takes moments. Waiting it out keeps every condition from blinking at each change.
        if self._compiled is None or merged.pending:
            return True
        compiled = replace(self._compiled, snapshot=self.puller.added_to(self._compiled.snapshot))
        deriver = StatusDeriver(
            compiled, merged, datetime.now(UTC), self._store_errors, self.puller.pulls, dict(self._scales)
        )
        queue = iter(list(self._resources.values()))
        errors: list[Exception] = []

        async def work() -> None:
            for resource in queue:
                try:
                    await self._write(resource, deriver.status(resource))
                except Exception as error:  # one resource must not stop the rest
                    errors.append(error)

        await asyncio.gather(*(work() for _ in range(_WRITERS)))
        if errors:
            self._metrics.status_failures.inc(len(errors))
            trace = None if isinstance(errors[0], KubeError) else errors[0]
            logger.error(
                "Cannot write the status of %d resources: %s", len(errors), errors[0], exc_info=trace
            )
        return not errors

    async def _write(self, resource: Manifest, status: Manifest) -> None:
        before = resource.get("status", {})
        if status == before:
            return
        try:
            patched = await self._kube.patch_status(_KINDS[resource["kind"]], resource, status)
        except KubeError as error:
            if error.status not in (404, 409):
                raise
            self._on_stale()
            return
        self._metrics.status_writes.inc()
        if (uid := patched["metadata"]["uid"]) in self._resources:
            self._resources[uid] = self._later(patched)
        for event in transitions(before, status, optional=resource.get("spec", {}).get("optional") is True):
            if event.reason not in _POOL_WIDE:
                await post_event(self._kube, resource, event)

    def _later(self, resource: Manifest) -> Manifest:
        """The newer of this resource and the known one, by resourceVersion: a list and a patch can cross."""
        known = self._resources.get(resource["metadata"]["uid"], resource)
        return max(resource, known, key=lambda version: int(version["metadata"]["resourceVersion"]))
