"""Reads everything that a pool is made of. Watches only say when to look; this is the truth."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from corral_operator.kube import ENDPOINTS, PODS, ROUTES, SECRETS, SERVICES, SLICES, Kube, KubeError, Manifest
from corral_operator.server_pods import ServerPods
from corral_pool.resources import KEY_SECRET, SECRET_LABEL

GATEWAY_SELECTOR = "app.kubernetes.io/name=corral,app.kubernetes.io/component=gateway"
SERVICE_NAME_LABEL = "kubernetes.io/service-name"


@dataclass(frozen=True)
class Listing:
    endpoints: list[Manifest]
    routes: list[Manifest]
    secrets: list[Manifest]
    services: list[Manifest]
    slices: list[Manifest]
    server_pods: list[Manifest]
    gateway_pods: list[Manifest]

    def manifests(self) -> Iterator[Manifest]:
        for items in (
            self.endpoints,
            self.routes,
            self.secrets,
            self.services,
            self.slices,
            self.server_pods,
        ):
            yield from items


class Lister:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._server_pods = ServerPods(kube)
        self.referenced_services: frozenset[str] = frozenset()

    async def read(self) -> Listing:
        kube = self._kube
        try:
            endpoints, routes = await asyncio.gather(kube.list_all(ENDPOINTS), kube.list_all(ROUTES))
        except KubeError as error:
            if error.status == 404:
                raise KubeError("the CRDs are not installed: run `kubectl apply -f crds/`", 404) from None
            raise
        # Set before the Services are read, so that a change to one is either listed or wakes the loop.
        self.referenced_services = frozenset(
            service["name"] for endpoint in endpoints if (service := endpoint.get("spec", {}).get("service"))
        )
        secrets, services, slices, pods = await asyncio.gather(
            kube.list_all(SECRETS, SECRET_LABEL),
            kube.list_all(SERVICES),
            kube.list_all(SLICES, SERVICE_NAME_LABEL),
            kube.list_all(PODS, GATEWAY_SELECTOR),
        )
        secrets = [secret for secret in secrets if not _is_deleted_key(secret)]
        asked = _services_without_parallel(endpoints)
        server_pods = await self._server_pods.read(
            part for part in slices if part["metadata"]["labels"][SERVICE_NAME_LABEL] in asked
        )
        return Listing(endpoints, routes, secrets, services, slices, server_pods, pods)


def _services_without_parallel(endpoints: list[Manifest]) -> set[str]:
    specs = (endpoint.get("spec", {}) for endpoint in endpoints)
    return {
        spec["service"]["name"]
        for spec in specs
        if "service" in spec and "parallel" not in spec and spec.get("protocol") != "OpenAI"
    }


def _is_deleted_key(secret: Manifest) -> bool:
    """Someone's finalizer can keep a deleted Secret listed for good. That must not delay a revocation."""
    metadata = secret["metadata"]
    return "deletionTimestamp" in metadata and metadata["labels"][SECRET_LABEL] == KEY_SECRET
