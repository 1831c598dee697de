"""The models that earlier releases made on servers to fix a route's options, and their removal.

One that stays keeps the weights of its base on disk, even after that is deleted.
"""

import logging
import re
from collections.abc import Iterable
from contextlib import aclosing

from corral_gateway.inventory.servers import LiveServer
from corral_pool.probe import server_client
from corral_pool.store import Store, StoreFailed

log = logging.getLogger(__name__)

_NAME = re.compile(r"corral-derived/([0-9a-f]{12}):[0-9a-f]{20}")  # with the start of its base's digest
_FIRST_PAUSE = 30.0
_LONGEST_PAUSE = 3600.0


def is_derived(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def is_derived_from(name: str, digests: Iterable[str]) -> bool:
    found = _NAME.fullmatch(name)
    return found is not None and any(digest.startswith(found[1]) for digest in digests)


class Leftovers:
    """The derived models on one server."""

    def __init__(self, server: LiveServer) -> None:
        self._server = server
        self.stored: set[str] = set()
        self._pause = _FIRST_PAUSE
        self._not_before = 0.0

    def due(self, running: Iterable[str], now: float) -> list[str]:
        """Those to delete, given the names that the server has just said are loaded."""
        endpoint = self._server.endpoint
        has_credential = endpoint.token or not endpoint.forward_client
        if endpoint.protocol != "Ollama" or not has_credential or now < self._not_before:
            return []
        return sorted(self.stored.difference(running))

    async def delete(self, names: Iterable[str], now: float) -> None:
        server = self._server
        async with aclosing(Store(server_client(server.endpoint, server.config))) as store:
            failed = [name for name in names if not await self._delete(store, name)]
        if failed:
            self._not_before, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    async def _delete(self, store: Store, name: str) -> bool:
        try:
            await store.delete(name)
        except StoreFailed as failure:
            if failure.status != 404:  # which means that another gateway came first
                log.warning("Cannot delete %s from %s: status %d", name, self._server.title, failure.status)
                return False
        else:
            log.info("Deleted %s from %s, as it is no longer needed", name, self._server.title)
        self.stored.discard(name)
        return True
