"""The servers of the current snapshot, their watchers, and the catalog made from them."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from corral_gateway.access.keys import Caller
from corral_gateway.errors import GatewayError, UnknownModel
from corral_gateway.inventory.catalog import ServedModel, build_catalog, guessed_model
from corral_gateway.inventory.expected import placeholders
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_gateway.inventory.watcher import Watcher
from corral_pool.names import InvalidModelName, best_wildcard, is_wildcard, model_key, normal_name
from corral_pool.probe import TIMEOUT, Probe
from corral_pool.shared_servers import shared_servers
from corral_pool.snapshot import Endpoint, Server, Snapshot


class Inventory:
    """The pool's servers as last probed, and the models that they serve."""

    def __init__(self, probe_for: Callable[[Endpoint, Server], Probe]) -> None:
        self._probe_for = probe_for
        self.snapshot: Snapshot | None = None
        # Called after each probe with whether the models changed, and with no server for a new snapshot.
        self.on_change: Callable[[LiveServer | None, bool], None] = lambda server, models_changed: None
        self._watchers: dict[tuple[str, str], Watcher] = {}
        self._shared: dict[LiveServer, tuple[LiveServer, ...]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._catalog: dict[str, ServedModel] | None = None
        self._placeholders: list[LiveServer] = []
        # By endpoint: the models of its Pods that have left, until one of its servers is up.
        self._departed: dict[str, dict[str, StoredModel]] = {}
        self._wildcards: set[str] = set()  # the aliases that end in *, as the catalog's keys

    @property
    def servers(self) -> Iterator[LiveServer]:
        return (watcher.server for watcher in self._watchers.values())

    @property
    def catalog(self) -> dict[str, ServedModel]:
        if self._catalog is None:
            routes = self.snapshot.routes if self.snapshot else ()
            self._catalog = build_catalog(routes, [*self.servers], None, self._placeholders)
        return self._catalog

    def servers_of(self, endpoint: Endpoint) -> tuple[LiveServer, ...]:
        watchers = (self._watchers.get((endpoint.name, server.name)) for server in endpoint.servers)
        return tuple(watcher.server for watcher in watchers if watcher)

    def apply(self, snapshot: Snapshot) -> None:
        """Swaps the config. A server that keeps its name or its URL keeps what is known about it."""
        old, self._watchers = self._watchers, {}
        by_url = {watcher.server.config.url: watcher.server for watcher in old.values()}
        for endpoint in snapshot.endpoints:
            for config in endpoint.servers:
                place = endpoint.name, config.name
                known = old[place].server if place in old else by_url.get(config.url)
                if (
                    place in old
                    and known
                    and _access(known.endpoint, known.config) == _access(endpoint, config)
                ):
                    watcher = old.pop(place)
                    if config.ready and not known.config.ready:
                        watcher.probe_now()
                    known.endpoint, known.config = endpoint, config
                else:
                    watcher = self._watch(_successor(known, endpoint, config))
                self._watchers[place] = watcher
        for watcher in old.values():
            watcher.retire()
        self._link_shared(snapshot)
        before, self.snapshot, earlier = self.snapshot or Snapshot(), snapshot, self._catalog
        if (before.endpoints, before.model_details) != (snapshot.endpoints, snapshot.model_details):
            self._note_departed(snapshot, [watcher.server for watcher in old.values()])
            self._placeholders, earlier = placeholders(snapshot, self._departed), None
        self._wildcards = {model_key(name) for r in snapshot.routes for name in r.names if is_wildcard(name)}
        self._catalog = (
            build_catalog(snapshot.routes, [*self.servers], earlier, self._placeholders) if earlier else None
        )
        self.on_change(None, True)

    def listings_of(self, server: LiveServer) -> tuple[LiveServer, ...]:
        """The server as each endpoint that has it sees it."""
        return self._shared.get(server) or (server,)

    def served_models_for(self, caller: Caller) -> list[ServedModel]:
        return [
            served_model
            for name, served_model in self.catalog.items()
            if served_model.described_by and name not in self._wildcards and caller.may_use(name)
        ]

    def lookup(self, model: str) -> ServedModel | None:
        """What a name stands for now: an exact name wins, then the longest wildcard."""
        name = model_key(model)
        if (served_model := self.catalog.get(name)) is not None:
            return served_model
        wildcard = best_wildcard(name, self._wildcards)
        return self.catalog[wildcard] if wildcard else None

    async def find(self, model: str, caller: Caller) -> ServedModel:
        """Looks up a model. One that the caller may not use gets the answer of one that does not exist."""
        name = model_key(model)
        if caller.may_use(name):
            served_model = self.catalog.get(name)
            if (
                served_model is None
                or not served_model.choices
                or served_model.choices[0][0].server.health == "unknown"
            ):
                await self.first_probes()  # a server that has just joined may have it
                served_model = self.lookup(model) or guessed_model(model, self.servers)
            if served_model is not None and served_model.undescribed and await self.details([served_model]):
                served_model = self.lookup(model)
            if served_model is not None:
                return served_model
        try:
            normal_name(model)
        except InvalidModelName:
            raise GatewayError(400, "invalid model name") from None
        if self.snapshot is None:
            raise GatewayError(503, "the gateway has no config yet", retry_after=2)
        # Until some server has answered, "not found" would be a guess, and makes the CLI pull.
        if self._watchers and not any(server.health == "up" or server.models for server in self.servers):
            raise GatewayError(503, "no server of the pool can be reached", retry_after=2)
        raise UnknownModel(model)

    def watcher_of(self, server: LiveServer) -> Watcher | None:
        """A server's watcher, or None once it has left the pool."""
        return self._watchers.get((server.endpoint.name, server.config.name))

    async def is_still_up(self, server: LiveServer) -> bool:
        """Probes a server anew, for every endpoint that has it: it counts as up while any of them says so."""
        listings = self.listings_of(server)
        watchers = [w for each in listings if (w := self.watcher_of(each)) and w.server is each]
        if watchers:
            await asyncio.wait([watcher.probe_now(listing=False) for watcher in watchers], timeout=TIMEOUT)
        return any(watcher.server.health == "up" for watcher in watchers)

    async def first_probes(self) -> None:
        rounds = [
            watcher.first_round for watcher in self._watchers.values() if not watcher.first_round.done()
        ]
        if rounds:
            await asyncio.wait(rounds)

    async def details(self, served_models: Iterable[ServedModel]) -> bool:
        """Waits briefly for the details that are being read. If it did wait, it returns True."""
        reads = [
            read
            for served_model in served_models
            for target in served_model.undescribed
            if target.server.health != "down"
            and (watcher := self.watcher_of(target.server))
            and not (read := watcher.details_of(target.key)).done()
        ]
        if reads:
            await asyncio.wait(reads)
        return bool(reads)

    async def list_again(self, servers: Iterable[LiveServer]) -> None:
        """Brings the stored models up to date, on those of these servers that are up and tell digests."""
        watchers = [self.watcher_of(s) for s in servers if s.is_ollama and s.health == "up"]
        await asyncio.gather(*(watcher.list_now() for watcher in watchers if watcher))

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _link_shared(self, snapshot: Snapshot) -> None:
        self._shared = {}
        for names in shared_servers(snapshot.endpoints):
            same = tuple(self._watchers[place].server for place in names.items())
            self._shared |= dict.fromkeys(same, same)
        for server in self.servers:
            first = self.listings_of(server)[0]
            server.same_as = "" if first is server else first.title

    def _note_departed(self, snapshot: Snapshot, gone: Iterable[LiveServer]) -> None:
        """Keeps the models of a Pod that is being replaced, as those of a server that is down are kept."""
        unserved = {each.name: each for each in snapshot.endpoints if not self._is_served(each)}
        self._departed = {name: models for name, models in self._departed.items() if name in unserved}
        for server in gone:
            endpoint = unserved.get(server.endpoint.name)
            if endpoint and not (server.config.ready and endpoint.servers):
                self._departed.setdefault(endpoint.name, {}).update(server.models)

    def _is_served(self, endpoint: Endpoint) -> bool:
        return any(server.health == "up" for server in self.servers_of(endpoint))

    def _watch(self, server: LiveServer) -> Watcher:
        watcher = Watcher(server, self._probe_for(server.endpoint, server.config), self._probed)
        self._tasks.add(watcher.task)
        watcher.task.add_done_callback(self._tasks.discard)
        return watcher

    def _probed(self, server: LiveServer, models_changed: bool) -> None:
        endpoint = server.endpoint
        # A server that has left is probed until its last answer ends, and is no successor.
        is_successor = server.health == "up" and endpoint.name in self._departed and self._is_served(endpoint)
        if self.snapshot and is_successor:
            del self._departed[endpoint.name]
            self._placeholders = placeholders(self.snapshot, self._departed)
            self._probed(server, True)
        if models_changed:
            self._catalog = None
        self.on_change(server, models_changed)


def _access(endpoint: Endpoint, config: Server) -> tuple[object, ...]:
    credentials = endpoint.auth_header(), endpoint.forward_client, endpoint.ca
    return config.url, config.versioned, endpoint.protocol, credentials


def _successor(known: LiveServer | None, endpoint: Endpoint, config: Server) -> LiveServer:
    server = LiveServer(endpoint, config)
    if known is not None and known.endpoint.protocol == endpoint.protocol:
        server.version, server.models = known.version, known.models
        if known.config.url == config.url:
            server.api_root, server.has_answered = known.api_root, known.has_answered
            server.probed, server.probe_problem, server.loaded = (
                known.probed,
                known.probe_problem,
                known.loaded,
            )
    return server
