"""Runs a worker for each endpoint that scales, and puts their plans into the snapshot."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from corral_operator.kube import Manifest
from corral_operator.scaling.worker import Links, Plan, ScaleWorker, Subject
from corral_pool.snapshot import Endpoint, Snapshot

_FIRST_STEP_SECONDS = 2.0

_Key = tuple[str, str, str, str]  # the endpoint, and its workload's kind, namespace and name


class Scaler:
    """Each reconcile calls `follow`, `added_to` and, once the result is being pushed, `delivered`."""

    def __init__(self, tasks: asyncio.TaskGroup, links: Links) -> None:
        self._tasks = tasks
        self._links = links
        self._workers: dict[_Key, tuple[ScaleWorker, asyncio.Task[None]]] = {}
        self._offered: dict[_Key, Plan] = {}

    def wake(self) -> None:
        for worker, _ in self._workers.values():
            worker.trigger.fire()

    async def follow(self, snapshot: Snapshot, resources: Iterable[Manifest]) -> None:
        """Waits briefly for a new worker's first plan, so that a restart changes no snapshot or status."""
        by_name = {resource["metadata"]["name"]: resource for resource in resources}
        subjects = {
            (each.name, scale.kind, scale.namespace, scale.name): Subject(
                each, scale, snapshot, by_name[each.name]
            )
            for each in snapshot.endpoints
            if (scale := each.scale)
        }
        for gone in self._workers.keys() - subjects.keys():
            self._workers.pop(gone)[1].cancel()
            self._links.on_state(gone[0], None)
        new = []
        for key, subject in subjects.items():
            if key in self._workers:
                self._workers[key][0].update(subject)
            else:
                new.append(worker := ScaleWorker(self._links, subject))
                self._workers[key] = worker, self._tasks.create_task(worker.run())
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_STEP_SECONDS):
                for worker in new:
                    await worker.started.wait()

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        self._offered = {key: worker.plan for key, (worker, _) in self._workers.items()}
        return with_plans(snapshot, {key[0]: plan for key, plan in self._offered.items()})

    def delivered(self) -> None:
        for key, plan in self._offered.items():
            self._workers[key][0].delivered = plan


def with_plans(snapshot: Snapshot, plans: dict[str, Plan]) -> Snapshot:
    """The snapshot with its drains, and without the `scale` that is refused."""
    # In every endpoint that has the Pod, or its work would never end.
    drains = {
        (each.name, each.url) for plan in plans.values() for each in (plan.victim, *plan.surplus) if each
    }
    refused = {name for name, plan in plans.items() if plan.refused}
    if not drains and not refused:
        return snapshot

    def changed(endpoint: Endpoint) -> Endpoint:
        servers = tuple(
            server.model_copy(
                update={"drain": (server.name, server.url) in drains and not server.terminating}
            )
            for server in endpoint.servers
        )
        scale = None if endpoint.name in refused else endpoint.scale
        return endpoint.model_copy(update={"servers": servers, "scale": scale})

    return snapshot.model_copy(update={"endpoints": tuple(map(changed, snapshot.endpoints))})
