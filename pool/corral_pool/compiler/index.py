"""Manifests by kind and name, so that nothing after this depends on their order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from corral_pool.resources import API_VERSION, ENDPOINT_KIND, ROUTE_KIND, SECRET_LABEL
from corral_pool.resources.base import ObjectName
from corral_pool.resources.errors import problems_in
from corral_pool.verdicts import Problem

Manifest = Mapping[str, Any]

API_VERSIONS = {
    ENDPOINT_KIND: API_VERSION,
    ROUTE_KIND: API_VERSION,
    "Secret": "v1",
    "Service": "v1",
    "Pod": "v1",
    "EndpointSlice": "discovery.k8s.io/v1",
}
_SERVICE_LABEL = "kubernetes.io/service-name"


class Rejected(Exception):
    """A resource, or something that it refers to, cannot be used. `problems` say why."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems


def unresolved(reason: str, field: str, message: str) -> Rejected:
    return Rejected(Problem("ResolvedRefs", reason, field, message))


def section(manifest: Manifest, name: str) -> Manifest:
    found = manifest.get(name)
    return found if isinstance(found, Mapping) else {}


def list_in(manifest: Manifest, name: str) -> list[Any]:
    found = manifest.get(name)
    return found if isinstance(found, list) else []


def name_of(manifest: Manifest) -> str:
    name = section(manifest, "metadata").get("name")
    return "" if name is None else str(name)


def namespace_of(manifest: Manifest) -> str:
    """A manifest's namespace: empty if it has none, as is usual in files."""
    return str(section(manifest, "metadata").get("namespace") or "")


def labels_of(manifest: Manifest) -> Manifest:
    return section(section(manifest, "metadata"), "labels")


def is_pool_input(manifest: Manifest) -> bool:
    """Whether the compiler reads this manifest: not other kinds, nor Secrets without Corral's label."""
    kind = str(manifest.get("kind"))
    if kind not in API_VERSIONS or manifest.get("apiVersion") != API_VERSIONS[kind]:
        return False
    return kind != "Secret" or SECRET_LABEL in labels_of(manifest)


class _Metadata(BaseModel):
    name: ObjectName = Field(strict=True)
    created: datetime | None = Field(default=None, alias="creationTimestamp")


class Index:
    """The pool's manifests, by kind and name."""

    def __init__(self, manifests: Iterable[Manifest], unreadable: Mapping[str, str]) -> None:
        self.unreadable = unreadable
        self._copies: dict[str, dict[str, list[Manifest]]] = {kind: {} for kind in API_VERSIONS}
        self._slices: dict[str, list[Manifest]] = defaultdict(list)
        for manifest in filter(is_pool_input, manifests):
            self._copies[manifest["kind"]].setdefault(name_of(manifest), []).append(manifest)
            if manifest["kind"] == "EndpointSlice":
                self._slices[str(labels_of(manifest).get(_SERVICE_LABEL))].append(manifest)

    def copies(self, kind: str, name: str) -> list[Manifest]:
        """The manifests of this name: one as a rule, but files can hold none, or several."""
        return self._copies[kind].get(name, [])

    def slices_of(self, service: str) -> list[Manifest]:
        return sorted(self._slices.get(service, []), key=name_of)

    def oldest_first(self, kind: str) -> list[str]:
        """Names in order of precedence: creationTimestamp, then name. No timestamp counts as newest."""
        return sorted(self._copies[kind], key=lambda name: (self._created(kind, name), name))

    def only(self, kind: str, name: str) -> Manifest:
        """The manifest of this name, provided that there is one only and its metadata is sound."""
        first, *others = self.copies(kind, name)
        if others:
            raise Rejected(Problem("Accepted", "Duplicate", "metadata.name", "is defined more than once"))
        _metadata(first)
        return first

    def _created(self, kind: str, name: str) -> datetime:
        try:
            created = _metadata(self.only(kind, name)).created or datetime.max
        except Rejected:
            created = datetime.max
        return created if created.tzinfo else created.replace(tzinfo=UTC)


def _metadata(manifest: Manifest) -> _Metadata:
    try:
        return _Metadata.model_validate(section(manifest, "metadata"))
    except ValidationError as error:
        raise Rejected(*problems_in(error, _Metadata, "metadata")) from None
