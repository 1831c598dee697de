"""Reading a request to change the model stores, and checking the names in it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from corral_gateway.api.management import scope
from corral_gateway.api.management.change import ChangeResponse, OnProgress, refresh
from corral_gateway.errors import GatewayError, UnknownModel
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inventory.catalog import UNLISTED
from corral_gateway.inventory.derived import is_derived
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.body import Fields, get, get_object, named_model
from corral_pool.names import InvalidModelName, listed_name, model_key, normal_name
from corral_pool.snapshot import Route
from corral_pool.store import Progress, Store

_INVALID = "invalid model name"
_NOT_RECIPE = frozenset({"model", "name", "from", "files", "adapters", "stream"})


class ModelManager:
    """Checks each pull, create, copy or delete, and chooses the servers to make it on."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    async def pull(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        model, stream = named_model(fields), get(fields, "stream", bool) is not False
        # The shared reader folds only the keys that it knows.
        folded = {key.casefold(): value for key, value in fields.items()}
        insecure = bool(get(folded, "insecure", bool))
        if exchange.caller.admin:
            model, servers = await self._download_for(exchange, model)
        elif await self._is_served(exchange, model):
            servers = []  # apps pull before use, with whatever key they have
        else:
            raise admin_needed()

        async def action(store: Store, server: LiveServer, report: OnProgress) -> None:
            await _forward_progress(store.pull(_name_on(model, server), insecure=insecure), report)

        return ChangeResponse(exchange, self._inventory, servers, action, stream)

    async def create(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        model, stream = named_model(fields), get(fields, "stream", bool) is not False
        if get_object(fields, "files") or get_object(fields, "adapters"):
            raise no_uploads()
        name = self._writable(exchange, model, _INVALID)
        if not (base := get(fields, "from", str)):
            raise GatewayError(400, "neither 'from' or 'files' was specified")
        base_name = _visible(exchange, base, _INVALID, UnknownModel(base))
        servers = await self._servers()
        chosen = self._holders(base, base_name, servers)
        if not any(base_name in server.models for server in chosen):
            chosen = self._pull_targets(base, servers)  # Ollama pulls a base that it lacks
        _check_no_stale_holders(model, name, base, servers, chosen)
        recipe = {key: value for key, value in fields.items() if key not in _NOT_RECIPE}

        async def action(store: Store, server: LiveServer, report: OnProgress) -> None:
            await _forward_progress(
                store.create(_name_on(model, server), _name_on(base, server), recipe), report
            )

        return ChangeResponse(exchange, self._inventory, chosen, action, stream)

    async def copy(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        source, destination = get(fields, "source", str) or "", get(fields, "destination", str) or ""
        missing = GatewayError(404, f'model "{source}" not found')
        source_name = _visible(exchange, source, f'source "{source}" is invalid', missing)
        name = self._writable(exchange, destination, f'destination "{destination}" is invalid')
        servers = await self._servers()
        if not (chosen := self._holders(source, source_name, servers)):
            raise missing
        _check_no_stale_holders(destination, name, source, servers, chosen)

        async def action(store: Store, server: LiveServer, _: OnProgress) -> None:
            await store.copy(_name_on(source, server), _name_on(destination, server))

        return ChangeResponse(exchange, self._inventory, chosen, action)

    async def delete(self, exchange: HttpExchange, fields: Fields) -> ChangeResponse:
        model = named_model(fields)
        name = _visible(exchange, model, f'name "{model}" is invalid', UnknownModel(model))
        if not (chosen := self._holders(model, name, await self._servers())):
            raise UnknownModel(model)

        async def action(store: Store, server: LiveServer, _: OnProgress) -> None:
            await store.delete(_name_on(model, server))

        return ChangeResponse(exchange, self._inventory, chosen, action)

    @property
    def _routes(self) -> Sequence[Route]:
        return self._inventory.snapshot.routes if self._inventory.snapshot else ()

    async def _download_for(self, exchange: HttpExchange, model: str) -> tuple[str, list[LiveServer]]:
        """What an admin's pull fetches, and where. No wildcard counts, or `gpt-*` would bar `gpt-oss`."""
        name = _visible(exchange, model, _INVALID, UnknownModel(model))
        servers = await self._servers()
        if route := scope.route_named(name, self._routes):
            # Apps pull before use. A route needs that only while it has nothing to run.
            wanted = [backend for backend in route.backends if backend.weight]
            if self._inventory.catalog[name].choices or not wanted:
                return model, []
            backend = min(wanted, key=lambda backend: backend.priority)
            model, servers = backend.model, [s for s in servers if backend.selects(s.endpoint)]
        elif name in self._inventory.catalog and _only_on_openai(name, servers):
            return model, []  # it is there, and no registry need know its name
        return model, self._pull_targets(model, servers)

    async def _is_served(self, exchange: HttpExchange, model: str) -> bool:
        """Whether the caller may use the name and a server has its model, as far as the probes have told."""
        try:
            served_model = await self._inventory.find(model, exchange.caller)
        except UnknownModel:
            return False
        return bool(served_model.choices) and served_model.name != UNLISTED

    async def _servers(self) -> list[LiveServer]:
        """The pool's servers, probed anew: a listing that is seconds old could miss a model."""
        if self._inventory.snapshot is None:
            raise GatewayError(503, "the gateway has no config yet", retry_after=2)
        await refresh(self._inventory, [*self._inventory.servers])
        return [*self._inventory.servers]

    def _pull_targets(self, model: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
        if chosen := scope.pull_targets(model_key(model), servers, self._routes):
            return chosen
        raise GatewayError(400, f"the pool has no Ollama server that could pull and serve '{model}'")

    def _holders(self, model: str, name: str, servers: Sequence[LiveServer]) -> list[LiveServer]:
        self._check_not_route(model, name)
        if _only_on_openai(name, servers):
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


def no_uploads() -> GatewayError:
    return GatewayError(
        501, "the gateway takes no model files: create from a model, or upload to a server directly"
    )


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


def _only_on_openai(name: str, servers: Sequence[LiveServer]) -> bool:
    return {server.endpoint.protocol for server in servers if name in server.models} == {"OpenAI"}


def _check_no_stale_holders(
    model: str, name: str, source: str, servers: Sequence[LiveServer], chosen: Sequence[LiveServer]
) -> None:
    if stale := scope.stale_holders(name, servers, chosen):
        titles = ", ".join(server.title for server in stale)
        raise GatewayError(
            409,
            f"'{model}' would be two different models, as the old one would stay on {titles}: "
            f"pull '{source}' there, or delete '{model}' first",
        )


async def _forward_progress(steps: AsyncGenerator[Progress, None], report: OnProgress) -> None:
    async with aclosing(steps):
        async for progress in steps:
            await report(progress)
