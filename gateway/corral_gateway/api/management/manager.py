"""Reading a request to change the model stores, and checking the names in it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from corral_gateway.api.management import blobs, scope
from corral_gateway.api.management.audit import record_of
from corral_gateway.api.management.change import Change, ChangeResponse, OnProgress, refresh
from corral_gateway.errors import GatewayError, UnknownModel
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inventory.catalog import UNLISTED
from corral_gateway.inventory.derived import is_derived
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.body import Fields, get, named_model
from corral_pool.names import InvalidModelName, listed_name, model_key, normal_name
from corral_pool.snapshot import Route
from corral_pool.store import Progress, Store, StoreFailed

_INVALID = "invalid model name"
_FILES = ("files", "adapters")
_NOT_RECIPE = frozenset({"model", "name", "from", "stream", *_FILES})


class ModelManager:
    """Checks each pull, upload, create, copy or delete, and chooses the servers to make it on."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    async def pull(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        record_of(exchange).model = model = named_model(fields)
        stream = get(fields, "stream", bool) is not False
        # The shared reader folds only the keys that it knows.
        folded = {key.casefold(): value for key, value in fields.items()}
        insecure = bool(get(folded, "insecure", bool))
        if exchange.caller.admin:
            downloads = await self._downloads_for(exchange, model)
        elif await self._is_served(exchange, model):
            downloads = {}  # apps pull before use, with whatever key they have
        else:
            raise admin_needed()

        async def action(wanted: str, store: Store, server: LiveServer, report: OnProgress) -> None:
            await _forward_progress(store.pull(_name_on(wanted, server), insecure=insecure), report)

        changes = [
            Change(wanted, servers, partial(action, wanted), "" if wanted == model else f"pulling '{wanted}'")
            for wanted, servers in downloads.items()
        ]
        return ChangeResponse(exchange, self._inventory, changes, stream)

    async def create(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        record_of(exchange).model = model = named_model(fields)
        record_of(exchange).source = base = get(fields, "from", str) or ""
        stream = get(fields, "stream", bool) is not False
        uploads = {field: files for field in _FILES if (files := get(fields, field, dict[str, str]))}
        digests = {digest: file for files in uploads.values() for file, digest in files.items()}
        for digest in digests:
            blobs.check_digest(digest)
        name = self._writable(exchange, model, _INVALID)
        if base:
            chosen = await self._targets_from_model(exchange, model, name, base)
        elif "files" in uploads:
            chosen = await self._targets_from_files(model, name)
        else:
            raise GatewayError(400, "neither 'from' or 'files' was specified")
        recipe = {key: value for key, value in fields.items() if key not in _NOT_RECIPE} | uploads

        async def action(store: Store, server: LiveServer, report: OnProgress) -> None:
            for digest, file in digests.items():
                if not await store.has_blob(digest):  # Ollama's own error would not say so
                    raise StoreFailed(400, f"it lacks the file '{file}': upload it again")
            source = {"from": _name_on(base, server)} if base else {}
            await _forward_progress(store.create(_name_on(model, server), recipe | source), report)

        return ChangeResponse(exchange, self._inventory, [Change(model, chosen, action)], stream)

    async def servers_without_blob(self, exchange: HttpExchange, digest: str) -> list[LiveServer]:
        """Where an upload must go. A server that is down is left for the create to report."""
        blobs.check_digest(digest)
        if not (targets := scope.upload_targets(await self._servers())):
            raise GatewayError(400, "the pool has no Ollama server that could take the file")
        reachable = [server for server in targets if server.health != "down"]
        return await blobs.servers_without(exchange, scope.distinct(reachable or targets), digest)

    async def copy(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        record_of(exchange).source = source = get(fields, "source", str) or ""
        record_of(exchange).model = destination = get(fields, "destination", str) or ""
        missing = GatewayError(404, f'model "{source}" not found')
        source_name = _visible(exchange, source, f'source "{source}" is invalid', missing)
        name = self._writable(exchange, destination, f'destination "{destination}" is invalid')
        servers = await self._servers()
        if not (chosen := self._holders(source, source_name, servers)):
            raise missing
        _check_no_stale_holders(destination, name, f"pull '{source}' there", servers, chosen)

        async def action(store: Store, server: LiveServer, _: OnProgress) -> None:
            await store.copy(_name_on(source, server), _name_on(destination, server))

        return ChangeResponse(exchange, self._inventory, [Change(destination, chosen, action)])

    async def delete(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        record_of(exchange).model = model = named_model(fields)
        name = _visible(exchange, model, f'name "{model}" is invalid', UnknownModel(model))
        if not (chosen := self._holders(model, name, await self._servers())):
            raise UnknownModel(model)
        if routes := scope.routes_using(name, chosen, self._routes):
            users = f"ModelRoute{'s' * (len(routes) > 1)} " + ", ".join(f"'{route}'" for route in routes)
            raise GatewayError(409, f"'{model}' is used by the {users}: take it out of the backends first")

        async def action(store: Store, server: LiveServer, _: OnProgress) -> None:
            await store.delete(_name_on(model, server))

        return ChangeResponse(exchange, self._inventory, [Change(model, chosen, action)])

    @property
    def _routes(self) -> Sequence[Route]:
        return self._inventory.snapshot.routes if self._inventory.snapshot else ()

    async def _downloads_for(self, exchange: HttpExchange, model: str) -> dict[str, list[LiveServer]]:
        """What an admin's pull fetches, and where. No wildcard counts, or `gpt-*` would bar `gpt-oss`."""
        name = _visible(exchange, model, _INVALID, UnknownModel(model))
        servers = await self._servers()
        # A route's models are not updated: one that was created here may be another in a registry.
        route = scope.route_with_name(name, self._routes)
        gaps = scope.route_pull_targets(route, servers) if route else {}
        if route and scope.route_named(name, self._routes):
            wanted = [backend.model for backend in route.backends if backend.weight]
            if wanted and not gaps and not self._inventory.catalog[name].choices:
                raise _no_server_for(wanted[0])
            return gaps
        if name in self._inventory.catalog and scope.only_on_openai(name, servers):
            return gaps  # it is there, and no registry need know its name
        others = {other: lacking for other, lacking in gaps.items() if model_key(other) != name}
        return {model: self._pull_targets(model, servers)} | others

    async def _targets_from_model(
        self, exchange: HttpExchange, model: str, name: str, base: str
    ) -> list[LiveServer]:
        base_name = _visible(exchange, base, _INVALID, UnknownModel(base))
        servers = await self._servers()
        chosen = self._holders(base, base_name, servers)
        if not any(base_name in server.models for server in chosen):
            chosen = self._pull_targets(base, servers)  # Ollama pulls a base that it lacks
        _check_no_stale_holders(model, name, f"pull '{base}' there", servers, chosen)
        return chosen

    async def _targets_from_files(self, model: str, name: str) -> list[LiveServer]:
        servers = await self._servers()
        if not (chosen := scope.pull_targets(name, scope.upload_targets(servers), self._routes)):
            raise GatewayError(400, f"no Ollama server of the pool takes files and could serve '{model}'")
        _check_no_stale_holders(model, name, "choose another name", servers, chosen)
        return chosen

    async def _is_served(self, exchange: HttpExchange, model: str) -> bool:
        """Whether the caller may use the name and the pool lists its model."""
        try:
            served_model = await self._inventory.find(model, exchange.caller)
        except UnknownModel:
            return False
        return bool(served_model.described_by) and served_model.name != UNLISTED

    async def _servers(self) -> list[LiveServer]:
        """The pool's servers, probed anew: a listing that is seconds old could miss a model."""
        if self._inventory.snapshot is None:
            raise GatewayError(503, "the gateway has no config yet", retry_after=2)
        await refresh(self._inventory, [*self._inventory.servers])
        return [*self._inventory.servers]

    def _pull_targets(self, model: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
        if chosen := scope.pull_targets(model_key(model), servers, self._routes):
            return chosen
        if not servers and any(served.on_demand for served in self._inventory.catalog.values()):
            message = f"the pool is scaled to zero: declare '{model}', or start a server with a request first"
            raise GatewayError(503, message, retry_after=5)
        raise _no_server_for(model)

    def _holders(self, model: str, name: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
        self._check_not_route(model, name)
        if scope.only_on_openai(name, servers):
            raise GatewayError(
                400, f"'{model}' is on OpenAI-style servers only, whose models cannot be changed"
            )
        return scope.holders(name, servers)

    def _writable(self, exchange: HttpExchange, model: str, invalid: str) -> str:
        name = _normal(model, invalid)
        if is_derived(name):
            raise GatewayError(400, f"the gateway deletes models with names like '{model}': choose another")
        if not exchange.caller.may_use(name):
            raise GatewayError(403, f"this key may not use the name '{model}'")
        self._check_not_route(model, name)
        return name

    def _check_not_route(self, model: str, name: str) -> None:
        if route := scope.route_named(name, self._routes):
            raise GatewayError(
                400, f"'{model}' is not a stored model: it belongs to the ModelRoute '{route.name}'"
            )


def admin_needed() -> GatewayError:
    return GatewayError(403, "changing the pool's models needs an admin key")


def _no_server_for(model: str) -> GatewayError:
    return GatewayError(400, f"the pool has no Ollama server that could pull and serve '{model}'")


def _normal(model: str, invalid: str) -> str:
    try:
        return normal_name(model)
    except InvalidModelName:
        raise GatewayError(400, invalid) from None


def _visible(exchange: HttpExchange, model: str, invalid: str, missing: GatewayError) -> str:
    """The model's normal name. Raises `missing` if the caller may not see it."""
    name = _normal(model, invalid)
    if is_derived(name) or not exchange.caller.may_use(name):
        raise missing
    return name


def _name_on(model: str, server: LiveServer) -> str:
    """The model's name for that server. It is never the client's text, so only a checked name is used."""
    stored = server.models.get(model_key(model))
    return stored.name if stored else listed_name(model)


def _check_no_stale_holders(
    model: str, name: str, remedy: str, servers: Sequence[LiveServer], chosen: Sequence[LiveServer]
) -> None:
    if stale := scope.stale_holders(name, servers, chosen):
        titles = ", ".join(server.title for server in stale)
        raise GatewayError(
            409,
            f"'{model}' would be two different models, as the old one would stay on {titles}: "
            f"{remedy}, or delete '{model}' first",
        )


async def _forward_progress(steps: AsyncGenerator[Progress, None], report: OnProgress) -> None:
    async with aclosing(steps):
        async for progress in steps:
            await report(progress)
