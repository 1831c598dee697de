"""A pool from files and folders, for `corral serve -f` and `corral check -f`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import realpath
from pathlib import Path
from typing import Any

from corral_pool.compiler import compile_pool
from corral_pool.compiler.index import Manifest, is_pool_input, name_of
from corral_pool.manifests.documents import UnreadableFile, read_documents
from corral_pool.manifests.envelope import envelope_faults
from corral_pool.resources import ENDPOINT_KIND, ROUTE_KIND
from corral_pool.resources.errors import shown
from corral_pool.snapshot import Snapshot
from corral_pool.verdicts import Compiled

GATEWAY_CONFIG = "config.json"  # often beside the manifests, and not one of them
_SUFFIXES = (".yaml", ".yml", ".json")
_COMMAND_LINE = "--endpoint"
_NO_PODS = "the files hold no EndpointSlice with Pods of this Service; without a cluster, set spec.url"


@dataclass(frozen=True)
class LoadedPool:
    snapshot: Snapshot  # of the resources that are sound
    problems: list[str]  # each "FILE: Kind/name: field: message"
    files: list[Path]  # every file that was read, or could not be


def load_pool(paths: Sequence[Path], extra: Sequence[Mapping[str, Any]] = ()) -> LoadedPool:
    """Never raises for bad input. `extra` are the manifests made from `--endpoint`."""
    reader = _Reader()
    for path in paths:
        reader.add_path(path)
    for manifest in extra:
        reader.add_document(_COMMAND_LINE, manifest, "manifest")
    compiled = compile_pool(reader.manifests)
    snapshot = compiled.snapshot
    if reader.problems:  # what could not be read may have been a key
        snapshot = snapshot.model_copy(update={"keys_required": True})
    problems = [*reader.problems, *_resource_problems(compiled, reader.sources)]
    if paths and not problems and not compiled.verdicts:
        where = ", ".join(map(str, paths))
        problems.append(f"{where}: holds no {ENDPOINT_KIND}, {ROUTE_KIND} or key Secret")
    return LoadedPool(snapshot, problems, list(reader.files.values()))


class _Reader:
    def __init__(self) -> None:
        self.files: dict[str, Path] = {}  # by real path: a file named twice is read once
        self.manifests: list[Manifest] = []
        self.sources: dict[tuple[str, str], list[str]] = {}  # by kind and name
        self.problems: list[str] = []

    def add_path(self, path: Path) -> None:
        try:
            files = files_in(path) if path.is_dir() else [path]
        except OSError as error:
            self.problems.append(f"{path}: cannot be read: {error.strerror}")
            return
        for file in files:
            if realpath(file) not in self.files:
                self.files[realpath(file)] = file
                self._add_file(file)

    def _add_file(self, file: Path) -> None:
        try:
            documents = read_documents(file)
        except UnreadableFile as error:
            self.problems.append(f"{file}: {error}")
            return
        for number, document in enumerate(documents, 1):
            if document is not None:
                self.add_document(str(file), document, f"document {number}")

    def add_document(self, source: str, document: object, position: str) -> None:
        if not isinstance(document, Mapping):
            self.problems.append(f"{source}: {position}: must be a resource, with apiVersion and kind")
            return
        kind, name = document.get("kind"), name_of(document)
        if kind == "List" or ("items" in document and not name):  # kubectl, too, knows a list by its items
            self._add_items(source, document, position)
            return
        title = _title(kind, name) if isinstance(kind, str) else position
        self.problems += (f"{source}: {title}: {fault}" for fault in envelope_faults(document))
        if is_pool_input(document):
            self.manifests.append(document)
            self.sources.setdefault((document["kind"], name), []).append(source)

    def _add_items(self, source: str, listing: Manifest, position: str) -> None:
        items = listing.get("items", "missing")
        if not isinstance(items, list | None):
            self.problems.append(f"{source}: {position}: items: must be a list")
            return
        # The API server's own lists, such as SecretList, leave the type off their items.
        kind = str(listing.get("kind", "")).removesuffix("List")
        implied = {"apiVersion": listing.get("apiVersion"), "kind": kind} if kind else {}
        for number, item in enumerate(items or (), 1):
            typed = implied | item if isinstance(item, dict) else item
            self.add_document(source, typed, f"{position}, item {number}")


def files_in(folder: Path) -> list[Path]:
    """As kubectl, no subfolders. Hidden names are editors' scraps, or a mounted ConfigMap's insides."""
    return [
        entry
        for entry in sorted(folder.iterdir())
        if entry.suffix.lower() in _SUFFIXES
        and not entry.name.startswith(".")
        and entry.name != GATEWAY_CONFIG
        and not entry.is_dir()
    ]


def _title(kind: str, name: str) -> str:
    return f"{shown(kind)}/{name if name.isprintable() and 0 < len(name) <= 253 else shown(name) or '?'}"


def _resource_problems(compiled: Compiled, sources: Mapping[tuple[str, str], list[str]]) -> Iterator[str]:
    serverless = {endpoint.name for endpoint in compiled.snapshot.endpoints if not endpoint.servers}
    for verdict in compiled.verdicts:
        *others, source = sources[verdict.kind, verdict.name]
        start = f"{source}: {_title(verdict.kind, verdict.name)}"
        also = f", also in {', '.join(dict.fromkeys(others))}" if others else ""
        for problem in verdict.problems:
            yield f"{start}: {problem.field}: {problem.message}{also}"
        if verdict.kind == ENDPOINT_KIND and verdict.name in serverless and not verdict.problems:
            yield f"{start}: spec.service: {_NO_PODS}"
