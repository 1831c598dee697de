"""What the puller adds to a snapshot: each declared model's details, and why its pulls fail. Pure.

Each change is a new revision, so a note stays as it is for as long as any server agrees with it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from corral_pool.details import digest_of, within_budget
from corral_pool.names import model_key
from corral_pool.pulls import LASTING_CAUSES, cause_of
from corral_pool.snapshot import DeclaredModel, Endpoint, ModelDetails, Snapshot

# How long a problem outlasts the servers that had it. Once it is gone, a request may start a server.
FIRST_HOLD = 600.0
LONGEST_HOLD = 4 * 3600.0
LASTING_HOLD = 24 * 3600.0

_Declaration = tuple[str, str, bool]  # the endpoint, the model, and `insecure`


@dataclass(frozen=True)
class ServerState:
    """What the puller knows of one server. Models go by their normal names."""

    name: str
    digests: Mapping[str, frozenset[str]] | None = None  # as last listed; None before the first try
    answers: bool = False
    problems: Mapping[str, str] = field(default_factory=dict)
    downloading: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Holder:
    """A server from which a model's details can be read."""

    endpoint: str
    server: str
    model: str  # normal form
    digests: frozenset[str]


@dataclass
class _Problem:
    """Why one endpoint cannot pull one model."""

    message: str = ""
    hold: float = FIRST_HOLD
    unseen_since: float | None = None

    def observe(self, model: str, servers: Sequence[ServerState], now: float) -> None:
        if messages := [server.problems[model] for server in servers if model in server.problems]:
            self.unseen_since = None
            if cause_of(self.message) not in map(cause_of, messages):
                self.message = messages[0]
        elif servers and all(model in (each.digests or ()) or model in each.downloading for each in servers):
            self.message, self.hold = "", FIRST_HOLD
        elif self.unseen_since is None:
            self.unseen_since = now
        elif self.message and now - self.unseen_since >= self._seconds_held():
            self.message, self.hold = "", min(2 * self.hold, LONGEST_HOLD)

    def _seconds_held(self) -> float:
        return LASTING_HOLD if self.message in LASTING_CAUSES else self.hold


class ModelNotes:
    """The details and problems of a pool's declared models."""

    def __init__(self, stored: Snapshot | None = None) -> None:
        stored = stored or Snapshot()
        self._details = {details.name: details for details in stored.model_details}
        self._problems = {
            _declaration(endpoint, model): _Problem(model.problem)
            for endpoint in stored.endpoints
            for model in endpoint.models
        }

    def observe(self, pool: Sequence[tuple[Endpoint, Sequence[ServerState]]], now: float) -> bool:
        """Takes the servers' states and forgets what is not declared. Returns whether a problem changed."""
        known, self._problems, changed = self._problems, {}, False
        for endpoint, servers in pool:
            for model in endpoint.models:
                key = _declaration(endpoint, model)
                problem = self._problems[key] = known.get(key) or _Problem()
                before = problem.message
                problem.observe(model_key(model.name), servers, now)
                changed |= problem.message != before
        declared = {model_key(name) for _, name, _ in self._problems}
        self._details = {name: details for name, details in self._details.items() if name in declared}
        return changed

    def to_read(self, pool: Sequence[tuple[Endpoint, Sequence[ServerState]]]) -> dict[str, list[Holder]]:
        """Who can describe each model that has no details, or details of a content that no server holds."""
        declaring: dict[str, list[tuple[str, ServerState]]] = defaultdict(list)
        for endpoint, servers in pool:
            for model in endpoint.models:
                declaring[model_key(model.name)] += [(endpoint.name, server) for server in servers]
        wanted = {}
        for name, found in declaring.items():
            if details := self._details.get(name):
                digest = digest_of(msgspec.json.decode(details.entry))
                if any(each.digests is None or digest in each.digests.get(name, ()) for _, each in found):
                    continue
            wanted[name] = [
                Holder(endpoint_name, server.name, name, server.digests[name])
                for endpoint_name, server in found
                if server.answers and server.digests and name in server.digests
            ]
        return wanted

    def keep(self, details: ModelDetails) -> None:
        self._details[details.name] = details

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        declared = {model_key(model.name) for endpoint in snapshot.endpoints for model in endpoint.models}
        details = tuple(self._details[name] for name in sorted(declared & self._details.keys()))
        endpoints = tuple(map(self._with_problems, snapshot.endpoints))
        return snapshot.model_copy(update={"endpoints": endpoints, "model_details": within_budget(details)})

    def _with_problems(self, endpoint: Endpoint) -> Endpoint:
        if not endpoint.models:
            return endpoint
        models = []
        for model in endpoint.models:
            problem = self._problems.get(_declaration(endpoint, model))
            models.append(model.model_copy(update={"problem": problem.message if problem else ""}))
        return endpoint.model_copy(update={"models": tuple(models)})


def without_notes(snapshot: Snapshot) -> Snapshot:
    return ModelNotes().added_to(snapshot)


def _declaration(endpoint: Endpoint, model: DeclaredModel) -> _Declaration:
    return endpoint.name, model.name, model.insecure
