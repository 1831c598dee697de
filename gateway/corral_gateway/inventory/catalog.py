"""The names that clients can ask for, and what stands behind each. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import model_key
from corral_pool.probe import bare_entry, bare_show
from corral_pool.snapshot import Backend, DeclaredModel, Route

UNLISTED = "(unlisted)"


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    """One model on one server, as one backend runs it."""

    server: LiveServer
    model: StoredModel
    backend: Backend
    key: str  # the model's normal name
    label: str  # the model's name in metrics

    @property
    def is_warm(self) -> bool:
        """Whether it, or a name that shares its runner, is declared warm."""
        server = self.server
        warm = (server.models.get(model_key(model.name)) for model in server.endpoint.models if model.warm)
        return any(model is not None and model.weights == self.model.weights for model in warm)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower is preferred."""
        return self.backend.priority, self.server.endpoint.priority

    @property
    def declared(self) -> DeclaredModel | None:
        return next((m for m in self.server.endpoint.models if model_key(m.name) == self.key), None)

    @property
    def cannot_be_pulled(self) -> str:
        """For an expected model that no server has ever described: why its pull fails, if it does."""
        return self.declared.problem if self.model.show is None and self.declared else ""


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A name that clients can ask for, with the targets that can answer."""

    name: str  # as listed
    route: Route | None
    choices: tuple[tuple[Target, ...], ...]  # the targets of each backend that has any, by priority
    expected: tuple[Target, ...] = ()  # on the placeholders of endpoints that should have it, by priority

    @cached_property
    def described_by(self) -> tuple[Target, ...]:
        """Its targets, or with none those that it expects. A model with neither is not listed."""
        return self.targets or tuple(target for target in self.expected if not target.cannot_be_pulled)

    @cached_property
    def scalable(self) -> tuple[Target, ...]:
        """One target for each model and endpoint that more servers could help, the most preferred first."""
        declared = (t for t in self.expected if t.declared and not t.cannot_be_pulled)
        found: dict[tuple[str, str], Target] = {}
        for target in sorted((*self.targets, *declared), key=lambda target: target.rank):
            if (endpoint := target.server.endpoint).scale and not endpoint.drain:
                found.setdefault((endpoint.name, target.key), target)
        return tuple(found.values())

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        return tuple(target for choice in self.choices for target in choice)

    @cached_property
    def undescribed(self) -> tuple[Target, ...]:
        """The targets whose details are missing or old."""
        return tuple(target for target in self.targets if target.model.lacks_details)

    @cached_property
    def servers(self) -> frozenset[LiveServer]:
        return frozenset(target.server for target in self.targets)

    @property
    def ready_servers(self) -> int:
        """How many servers take its requests now. One that several endpoints have counts once."""
        return len({server.host_name for server in self.servers if server.takes_requests})

    @cached_property
    def on_demand(self) -> frozenset[str]:
        """Its models that an endpoint serves from zero, so that having no server for them is no fault."""
        return frozenset(
            target.key
            for target in self.expected
            if (endpoint := target.server.endpoint).scales_to_zero and not endpoint.drain
            if target.declared and not target.cannot_be_pulled
            if not (target.declared.problem and endpoint.servers)
        )

    @property
    def may_sleep(self) -> bool:
        """Whether only optional endpoints have or expect it, so that it is not missed."""
        endpoints = [target.server.endpoint for target in (*self.targets, *self.expected)]
        return bool(endpoints) and all(endpoint.optional for endpoint in endpoints)

    @cached_property
    def model_keys(self) -> frozenset[str]:
        return frozenset(target.key for target in self.targets)

    @cached_property
    def mixed_digests(self) -> list[str]:
        return mixed_digests((target.server, target.model) for target in self.targets)


def build_catalog(
    routes: Sequence[Route],
    servers: Sequence[LiveServer],
    earlier: Mapping[str, ServedModel] | None = None,
    placeholders: Sequence[LiveServer] = (),
) -> dict[str, ServedModel]:
    """The served models, by normal name. A route wins over a model of the same name.

    `earlier` is a catalog of these same servers and models, whose unchanged routes are taken over.
    """
    holders, expecting = _by_model(servers), _by_model(placeholders)
    catalog = {}
    for key in holders | expecting:
        having, awaiting = (
            [server for server in found.get(key, ()) if not server.endpoint.routes_only]
            for found in (holders, expecting)
        )
        if public := having or awaiting:
            backend = Backend(model=public[0].models[key].listed)
            only = (_targets(backend, having),) if having else ()
            catalog[key] = ServedModel(backend.model, None, only, _targets(backend, awaiting))
    unlisted = [server for server in servers if server.unlisted]
    for route in routes:
        if (
            earlier
            and route.names
            and (known := earlier.get(model_key(route.names[0])))
            and known.route == route
        ):
            catalog |= {key: earlier[key] for key in map(model_key, route.names)}
            continue
        backends = sorted((b for b in route.backends if b.weight), key=lambda backend: backend.priority)
        choices = tuple(
            targets
            for backend in backends
            if (
                targets := _targets(backend, holders.get(model_key(backend.model), ()))
                or _guessed_targets(backend, unlisted, backend.model)
            )
        )
        expected = tuple(t for b in backends for t in _targets(b, expecting.get(model_key(b.model), ())))
        catalog |= {model_key(name): ServedModel(name, route, choices, expected) for name in route.names}
    return catalog


def _by_model(servers: Iterable[LiveServer]) -> dict[str, list[LiveServer]]:
    holders: dict[str, list[LiveServer]] = defaultdict(list)
    for server in servers:
        for key in server.models:
            holders[key].append(server)
    return holders


def guessed_model(model: str, servers: Iterable[LiveServer]) -> ServedModel | None:
    """A served model for a name that no server lists: it may be on one that refuses our probes."""
    unlisted = [server for server in servers if server.unlisted and not server.endpoint.routes_only]
    targets = _guessed_targets(Backend(model=model), unlisted, UNLISTED)
    return ServedModel(UNLISTED, None, (targets,)) if targets else None


def mixed_digests(models: Iterable[tuple[LiveServer, StoredModel]]) -> list[str]:
    """The models whose content differs between these servers."""
    copies = defaultdict(list)
    for name, digests in {(model.listed, model.digests) for server, model in models if server.is_ollama}:
        copies[model_key(name)].append((name, digests))
    return sorted(
        min(name for name, _ in found)
        for found in copies.values()
        if not frozenset.intersection(*(digests for _, digests in found))
    )


def _targets(backend: Backend, holders: Iterable[LiveServer]) -> tuple[Target, ...]:
    key = model_key(backend.model)
    return tuple(
        Target(server, server.models[key], backend, key, server.models[key].listed)
        for server in holders
        if backend.selects(server.endpoint)
    )


def _guessed_targets(backend: Backend, unlisted: Iterable[LiveServer], label: str) -> tuple[Target, ...]:
    targets = []
    for server in unlisted:
        if backend.selects(server.endpoint):
            name = backend.model.removesuffix(":latest")  # which only Ollama would take for granted
            entry = bare_entry(name)
            model = StoredModel(name, entry["digest"], entry, bare_show(None))
            targets.append(Target(server, model, backend, model_key(name), label))
    return tuple(targets)
