"""Reads everything that a pool is made of. Watches only say when to look; this is the truth."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from corral_operator.cache import ResourceCache
from corral_operator.kube import PODS, SECRETS, Kube, KubeError, Manifest
from corral_operator.service_namespaces import NotAllowed, ServiceNamespace, not_allowed
from corral_pool.resources import KEY_SECRET, SECRET_LABEL

GATEWAY_SELECTOR = "app.kubernetes.io/name=corral,app.kubernetes.io/component=gateway"


@dataclass(frozen=True)
class Listing:
    """All that one reconcile reads from the API server."""

    endpoints: list[Manifest]
    routes: list[Manifest]
    secrets: list[Manifest]
    servers: list[Manifest]  # Services, EndpointSlices and Pods
    gateway_pods: list[Manifest]
    unreadable: dict[str, str]  # why not, by namespace

    def manifests(self) -> Iterator[Manifest]:
        for items in (self.endpoints, self.routes, self.secrets, self.servers):
            yield from items


class Lister:
    """Lists the pool's resources, and the Secrets, Services and Pods that they need."""

    def __init__(self, kube: Kube, service_namespaces: Iterable[str] = ()) -> None:
        self._kube = kube
        self.cache = ResourceCache(kube)
        self._namespaces = {
            name: ServiceNamespace(kube.in_namespace(name)) for name in (kube.namespace, *service_namespaces)
        }
        self._own, *self.other_namespaces = self._namespaces.values()

    @property
    def referenced_services(self) -> frozenset[str]:
        """The names of the Services that endpoints refer to in the pool's own namespace."""
        return self._own.referenced

    async def read(self) -> Listing:
        kube = self._kube
        try:
            endpoints, routes = await self.cache.read()
        except KubeError as error:
            if error.status == 404:
                raise KubeError("the CRDs are not installed: run `kubectl apply -f crds/`", 404) from None
            raise
        secrets, pods, (servers, unreadable) = await asyncio.gather(
            kube.list_all(SECRETS, SECRET_LABEL),
            kube.list_all(PODS, GATEWAY_SELECTOR),
            self._read_servers(endpoints),
        )
        secrets = [secret for secret in secrets if not _is_deleted_key(secret)]
        return Listing(endpoints, routes, secrets, servers, pods, unreadable)

    async def _read_servers(self, endpoints: list[Manifest]) -> tuple[list[Manifest], dict[str, str]]:
        specs: dict[str, list[Manifest]] = defaultdict(list)
        for endpoint in endpoints:
            if service := endpoint.get("spec", {}).get("service"):
                specs[service.get("namespace", self._kube.namespace)].append(endpoint["spec"])
        servers: list[Manifest] = []
        unreadable = {name: not_allowed(name) for name in specs if name not in self._namespaces}

        async def read(name: str, namespace: ServiceNamespace) -> None:
            # Set before the Services are read, so that a change to one is either listed or wakes the loop.
            namespace.referenced = frozenset(spec["service"]["name"] for spec in specs[name])
            with_pods = {spec["service"]["name"] for spec in specs[name] if _takes_parallel_from_pods(spec)}
            try:
                servers.extend(await namespace.read(with_pods))
            except NotAllowed as refusal:
                if namespace is self._own:  # the operator's own Role is broken: the last snapshot stays
                    raise KubeError(f"may not list services or endpointslices in {name}", 403) from None
                unreadable[name] = str(refusal)

        await asyncio.gather(*(read(*each) for each in self._namespaces.items()))
        return servers, unreadable


def _takes_parallel_from_pods(spec: Manifest) -> bool:
    return "parallel" not in spec and spec.get("protocol") != "OpenAI"


def _is_deleted_key(secret: Manifest) -> bool:
    """Whether this is a key that only a finalizer keeps listed, which must not delay its revocation."""
    metadata = secret["metadata"]
    return "deletionTimestamp" in metadata and metadata["labels"][SECRET_LABEL] == KEY_SECRET
