"""What gateways need to verify ServiceAccount tokens: the cluster's issuer and public keys."""

import asyncio
import json
import logging
from collections.abc import Callable

from corral_operator.kube import Kube, KubeError, Manifest
from corral_operator.sidecar_settings import SidecarSettings
from corral_operator.store import stored_snapshot
from corral_pool.snapshot import Snapshot, Workloads

_REFRESH_SECONDS = 10.0  # the longest that tokens of a new signing key are refused

logger = logging.getLogger(__name__)


class WorkloadSource:
    """Polls the issuer and keys, in a task of its own, so that a failure delays nothing else."""

    def __init__(self, kube: Kube, settings: SidecarSettings | None) -> None:
        self._kube = kube
        self._settings = settings
        self._known: tuple[str, str] | None = None  # issuer and keys

    def added_to(self, snapshot: Snapshot, secret: Manifest | None) -> Snapshot:
        """The snapshot with the issuer and keys. Until a read succeeds, they are those stored in `secret`."""
        if self._settings is None:
            return snapshot
        self._known = self._known or _stored(secret)
        if self._known is None:
            return snapshot
        issuer, jwks = self._known
        workloads = Workloads(
            audience=self._settings.audience, issuer=issuer, jwks=jwks, namespaces=self._settings.namespaces
        )
        return snapshot.model_copy(update={"workloads": workloads})

    async def run(self, on_change: Callable[[], None]) -> None:
        while self._settings:
            try:
                found = await self._read()
            except (KubeError, ValueError) as error:
                logger.error("Cannot read the cluster's token keys; any known ones stay in use: %s", error)
            else:
                if found != self._known:
                    self._known = found
                    on_change()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _read(self) -> tuple[str, str]:
        discovery = await self._kube.request("GET", "/.well-known/openid-configuration")
        # Not its jwks_uri, which may be outside the cluster and must not get our credentials.
        key_set = await self._kube.request("GET", "/openid/v1/jwks", accept="application/jwk-set+json")
        match discovery, key_set:
            case {"issuer": str(issuer)}, {"keys": [_, *_] as keys}:
                # Sorted, so that API servers that list them in another order cause no new revision.
                ordered = sorted(keys, key=lambda key: json.dumps(key, sort_keys=True))
                return issuer, json.dumps({"keys": ordered}, sort_keys=True)
        raise ValueError("the API server names no issuer or no key")


def _stored(secret: Manifest | None) -> tuple[str, str] | None:
    snapshot = stored_snapshot(secret)
    workloads = snapshot.workloads if snapshot else None
    return (workloads.issuer, workloads.jwks) if workloads else None
