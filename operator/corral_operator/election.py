"""Leader election: a Lease picks the one replica that reconciles.

No clocks are compared: a Lease has run out when this process has seen it unchanged for its duration.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from datetime import UTC, datetime

from corral_operator.kube import PODS, Kind, Kube, KubeError, Manifest
from corral_operator.settings import MANAGED_LABELS, Settings

LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases")

_OPERATOR_SELECTOR = "app.kubernetes.io/name=corral,app.kubernetes.io/component=operator"
_DURATION_SECONDS = 15
# Counted from the start of the last renewal, so the holder stops well before another may start.
_RENEW_DEADLINE_SECONDS = 10.0
_RETRY_SECONDS = 2.0
_CALL_SECONDS = 4.0  # so that one lost call does not end the leadership

logger = logging.getLogger(__name__)


class LeaseObserver:
    """Tracks the Lease as this replica has observed it, to tell when it has run out."""

    def __init__(self) -> None:
        self._holder = ""
        self._version: str | None = None
        self._since = 0.0

    def allows(self, identity: str, lease: Manifest | None, now: float) -> bool:
        """Records an observation, and returns whether `identity` may take or renew the Lease."""
        version = lease["metadata"]["resourceVersion"] if lease else None
        if version != self._version:
            self._version, self._since = version, now
        if lease:  # the holder of a deleted Lease is still at work
            self._holder = lease.get("spec", {}).get("holderIdentity", "")
        return self._holder in ("", identity) or now - self._since >= _DURATION_SECONDS


def unelected_pods(operators: Iterable[Manifest], now: datetime) -> list[str]:
    """The names of the operator Pods that may be writing without the Lease."""
    names = []
    for pod in operators:
        metadata = pod["metadata"]
        elects = any("--leader-elect" in each.get("args", ()) for each in pod["spec"]["containers"])
        finished = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        # A Pod on a lost node stays listed after its grace period, which ends at this time.
        killed_at = metadata.get("deletionTimestamp")
        if not (elects or finished or (killed_at and datetime.fromisoformat(killed_at) < now)):
            names.append(metadata["name"])
    return names


class LeaderElector:
    """Acquires, renews and releases the Lease, and runs the leader's work while it is held."""

    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._name = settings.lease
        # Only one process at a time listens there, so a restarted one may take its own Lease at once.
        self._identity = f"{socket.gethostname()}_{settings.metrics_host}:{settings.metrics_port}"
        self._awaited: list[str] = []
        self._observer = LeaseObserver()
        self._last_error = ""

    async def run(
        self, lead: Callable[[], Coroutine[None, None, None]], on_standby: Callable[[], None]
    ) -> None:
        """Runs `lead` whenever this replica holds the Lease, and cancels it when it may not."""
        try:
            while True:
                deadline = asyncio.get_running_loop().time() + _RENEW_DEADLINE_SECONDS
                held = await self._acquire_or_renew(is_leading=False)
                if held:
                    logger.info("Holding Lease %s as %s", self._name, self._identity)
                    await self._lead_while_held(lead, deadline)
                    logger.warning("Could not renew Lease %s; standing by", self._name)
                elif held is False:
                    on_standby()
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self._release()

    async def _lead_while_held(
        self, lead: Callable[[], Coroutine[None, None, None]], deadline: float
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(lead())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline) as renewal:
                    held: bool | None = True
                    while held is not False:
                        await asyncio.sleep(_RETRY_SECONDS)
                        deadline = asyncio.get_running_loop().time() + _RENEW_DEADLINE_SECONDS
                        if held := await self._acquire_or_renew(is_leading=True):
                            renewal.reschedule(deadline)
            working.cancel()

    async def _acquire_or_renew(self, *, is_leading: bool) -> bool | None:
        """Acquires or renews the Lease. False: another operator writes. None: the call failed."""
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                lease = await self._kube.get(LEASES, self._name)
                if not self._observer.allows(self._identity, lease, time.monotonic()):
                    return False
                if not is_leading and await self._another_writes_unelected():
                    return False
                await self._kube.save(LEASES, self._renewed(lease))
        except (KubeError, TimeoutError) as error:
            last_error = str(error) or "no answer from the API server"
            if getattr(error, "status", None) != 409 and last_error != self._last_error:
                logger.error("Cannot claim Lease %s: %s", self._name, last_error)
            self._last_error = last_error
            return None
        self._last_error = ""
        return True

    async def _another_writes_unelected(self) -> bool:
        """Whether an operator that ignores the Lease still runs, as it can during a rolling upgrade."""
        pods = await self._kube.list_all(PODS, _OPERATOR_SELECTOR)
        names = [name for name in unelected_pods(pods, datetime.now(UTC)) if name != socket.gethostname()]
        if names and names != self._awaited:
            logger.warning("Standing by for Pods that run without --leader-elect: %s", ", ".join(names))
        self._awaited = names
        return bool(names)

    def _renewed(self, lease: Manifest | None) -> Manifest:
        lease = lease or {"metadata": {"name": self._name, "labels": MANAGED_LABELS}}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = lease.get("spec", {}) | {"renewTime": now, "leaseDurationSeconds": _DURATION_SECONDS}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", -1) + 1
            spec |= {"holderIdentity": self._identity, "acquireTime": now, "leaseTransitions": transitions}
        return lease | {"spec": spec}

    async def _release(self) -> None:
        with suppress(KubeError, TimeoutError):  # then it runs out
            async with asyncio.timeout(_RETRY_SECONDS):
                lease = await self._kube.get(LEASES, self._name)
                if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                    del lease["spec"]["holderIdentity"]
                    await self._kube.save(LEASES, lease)
