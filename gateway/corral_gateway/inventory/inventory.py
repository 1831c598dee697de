"""The servers of the current snapshot, their watchers, and the catalog made from them."""

import asyncio
from collections.abc import Iterator

from corral_gateway.errors import Refusal
from corral_gateway.inventory.catalog import Offer, build_catalog
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.inventory.watcher import Watcher
from corral_pool.names import InvalidModelName, normal_name
from corral_pool.snapshot import Endpoint, Snapshot


class Inventory:
    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self._watchers: dict[tuple[str, str], Watcher] = {}
        self._catalog: dict[str, Offer] | None = None

    @property
    def servers(self) -> Iterator[LiveServer]:
        return (watcher.server for watcher in self._watchers.values())

    @property
    def catalog(self) -> dict[str, Offer]:
        if self._catalog is None:
            self._catalog = build_catalog(self.snapshot.routes if self.snapshot else (), self.servers)
        return self._catalog

    def apply(self, snapshot: Snapshot) -> None:
        """Swaps the config. A server that keeps its name keeps what is known about it."""
        old, self._watchers = self._watchers, {}
        for endpoint in snapshot.endpoints:
            for config in endpoint.servers:
                watcher = old.pop((endpoint.name, config.name), None)
                if watcher is None:
                    watcher = Watcher(LiveServer(endpoint, config), self._probed)
                server = watcher.server
                moved = server.config.url != config.url
                if moved or _access(server.endpoint) != _access(endpoint):
                    watcher.stop()
                    watcher = Watcher(server, self._probed)
                elif config.ready and not server.config.ready:
                    watcher.probe_now()
                if moved:
                    server.probed, server.loaded = "unknown", {}
                server.endpoint, server.config = endpoint, config
                self._watchers[endpoint.name, config.name] = watcher
        for watcher in old.values():
            watcher.stop()
        self.snapshot, self._catalog = snapshot, None

    def find(self, model: str) -> Offer:
        try:
            offer = self.catalog.get(normal_name(model))
        except InvalidModelName:
            raise Refusal(400, "invalid model name") from None
        if offer is not None:
            return offer
        if self.snapshot is None:
            raise Refusal(503, "the gateway has no config yet", retry_after=2)
        # Until some server has answered, "not found" would be a guess, and makes the CLI pull.
        if self._watchers and not any(server.health == "up" or server.models for server in self.servers):
            raise Refusal(503, "no server of the pool can be reached", retry_after=2)
        raise not_found(model)

    def probe_now(self, server: LiveServer) -> None:
        if watcher := self._watchers.get((server.endpoint.name, server.config.name)):
            watcher.probe_now()

    async def first_probes(self) -> None:
        if rounds := [watcher.first_round for watcher in self._watchers.values()]:
            await asyncio.wait(rounds)

    async def aclose(self) -> None:
        await asyncio.gather(*(watcher.stop() for watcher in self._watchers.values()), return_exceptions=True)

    def _probed(self, server: LiveServer, models_changed: bool) -> None:
        if models_changed:
            self._catalog = None


def not_found(model: str) -> Refusal:
    return Refusal(404, f"model '{model}' not found")


def _access(endpoint: Endpoint) -> tuple[object, ...]:
    return (endpoint.token,)
