"""Watches with kopf, and triggers a reconcile when something that the pool depends on may have changed.

Only `on.event` handlers are used. Every other sort adds finalizers or annotations, and would copy a
Secret's data into one. Only names are read from events, since a watch can miss a delete.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import kopf
from kopf._core.engines.peering import Identity

from corral_operator.kube import ENDPOINTS, PODS, ROUTES, SECRETS, SERVICES, SLICES, Kind, load_credentials
from corral_operator.listing import GATEWAY_SELECTOR, Lister
from corral_operator.service_namespaces import SERVICE_NAME_LABEL
from corral_operator.settings import Settings
from corral_pool.resources import SECRET_LABEL

_SELECTORS = {SECRETS: SECRET_LABEL, PODS: GATEWAY_SELECTOR, SLICES: SERVICE_NAME_LABEL}


class ChangeFilter:
    """Drops the events that cannot change the pool: status writes, and other people's Services."""

    def __init__(self, is_referenced: Callable[[str], bool]) -> None:
        self._is_referenced = is_referenced
        self._seen: dict[tuple[Kind, str], object] = {}

    def matters(self, kind: Kind, event_type: str | None, metadata: Mapping[str, Any]) -> bool:
        if kind == SERVICES:
            return self._is_referenced(metadata["name"])
        if kind == SLICES:
            return self._is_referenced(metadata.get("labels", {}).get(SERVICE_NAME_LABEL, ""))
        if kind not in (ENDPOINTS, ROUTES):
            return True
        before = self._seen.pop((kind, metadata["name"]), None)
        if event_type == "DELETED":
            return True
        now = self._seen[kind, metadata["name"]] = (metadata["generation"], metadata.get("labels"))
        return event_type != "MODIFIED" or now != before


async def watch(
    settings: Settings, lister: Lister, on_change: Callable[[], None], stop: asyncio.Event
) -> None:
    """Watches until a signal or a fatal error, then sets `stop`. The CRDs must exist by now."""
    registry = kopf.OperatorRegistry()
    changes = ChangeFilter(lambda name: name in lister.referenced_services)

    def subscribe(kind: Kind) -> None:
        @kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)
        async def on_event(event: kopf.RawEvent, **_: Any) -> None:
            metadata = event["object"]["metadata"]
            matters = changes.matters(kind, event["type"], metadata)
            lister.cache.on_event(kind, metadata["name"], event["type"], wakes=matters)
            if matters:
                on_change()

    for kind in (ENDPOINTS, ROUTES, SECRETS, SERVICES, SLICES, PODS):
        subscribe(kind)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        # Without this, kopf would look for a kubeconfig by itself. It calls again after a 401.
        credentials = await load_credentials(settings.kubeconfig)
        scheme, _space, token = (await credentials.get_api_key_with_prefix("BearerToken") or "").partition(
            " "
        )
        return kopf.ConnectionInfo(
            server=credentials.host,
            ca_path=credentials.ssl_ca_cert,
            insecure=not credentials.verify_ssl,
            scheme=scheme or None,
            token=token.strip() or None,
            certificate_path=credentials.cert_file,
            private_key_path=credentials.key_file,
            proxy_url=credentials.proxy,
            trust_env=True,  # as the client that lists does
        )

    @kopf.on.cleanup(registry=registry)
    async def cleanup(**_: Any) -> None:
        stop.set()  # kopf takes over the signals, and then waits for our tasks too

    async with asyncio.TaskGroup() as tasks:
        elsewhere = [
            tasks.create_task(namespace.watch(kind, on_change))
            for namespace in lister.other_namespaces
            for kind in (SERVICES, SLICES)
        ]
        await kopf.operator(
            registry=registry,
            settings=_kopf_settings(),
            namespaces=[settings.namespace],
            standalone=True,
            identity=Identity(settings.name),  # the default needs a passwd entry
        )
        for task in elsewhere:
            task.cancel()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # a Role cannot list namespaces or CRDs
    settings.posting.enabled = False
    settings.watching.server_timeout = 300  # an int: the API server refuses "300.0"
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 5
    settings.watching.chunk_size = 500
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 20
    # Short steps, so that watches resume soon after an outage, and no last one: there kopf would give up.
    settings.networking.error_backoffs = itertools.repeat(2)
    for kind, selector in _SELECTORS.items():
        settings.watching.label_selectors[kind.api_version, kind.plural] = selector
    return settings
