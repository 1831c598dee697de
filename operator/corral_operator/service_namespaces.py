"""Reads and watches the Services that endpoints name. A missing right in one namespace stops no other."""

import asyncio
import logging
from collections.abc import Callable, Collection

from corral_operator.kube import SERVICES, SLICES, Kind, Kube, KubeError, Manifest
from corral_operator.server_pods import ServerPods

SERVICE_NAME_LABEL = "kubernetes.io/service-name"
_RETRY_SECONDS = 2.0

logger = logging.getLogger(__name__)


def not_allowed(namespace: str) -> str:
    return (
        f"the operator may not list and watch services and endpointslices in namespace {namespace};"
        " add it to the chart value serviceNamespaces (the operator's --service-namespace)"
    )


class NotAllowed(Exception):
    """The operator may not read a namespace. The text goes into status."""


class ServiceNamespace:
    """The Services that endpoints name in one namespace, with their slices and Pods."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._pods = ServerPods(kube)
        self.referenced: frozenset[str] = frozenset()

    async def read(self, with_pods: Collection[str]) -> list[Manifest]:
        if not self.referenced:
            return []
        # In turn, so that a refusal always names the same right.
        services, slices = await self._list(SERVICES), await self._list(SLICES)
        pods = await self._pods.read(part for part in slices if _service_of(SLICES, part) in with_pods)
        return [*services, *slices, *pods]

    async def _list(self, kind: Kind) -> list[Manifest]:
        try:
            found = await self._kube.list_all(kind, _selector(kind))
        except KubeError as error:
            if error.status != 403:
                raise
            raise NotAllowed(
                f"the operator may not list {kind.plural} in namespace {self._kube.namespace};"
                " the chart value serviceNamespaces makes the Role and RoleBinding for that"
            ) from None
        return [each for each in found if _service_of(kind, each) in self.referenced]

    async def watch(self, kind: Kind, on_change: Callable[[], None]) -> None:
        """Watches one kind here. kopf cannot: it watches every kind in every namespace, and ends on a 403."""
        refused = False
        while True:
            try:
                async for changed in self._kube.watch(kind, _selector(kind)):
                    refused = False
                    if changed is None or _service_of(kind, changed) in self.referenced:
                        on_change()
            except KubeError as error:
                if error.status == 403 and not refused:
                    refused = True
                    logger.warning("Cannot watch namespace %s: %s", self._kube.namespace, error)
                    on_change()
            await asyncio.sleep(_RETRY_SECONDS)


def _selector(kind: Kind) -> str:
    return SERVICE_NAME_LABEL if kind == SLICES else ""


def _service_of(kind: Kind, manifest: Manifest) -> str:
    metadata = manifest["metadata"]
    return str(metadata.get("labels", {}).get(SERVICE_NAME_LABEL) if kind == SLICES else metadata["name"])
