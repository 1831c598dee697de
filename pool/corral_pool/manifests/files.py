"""Finds the manifest files under `-f`, and reads each into the manifests that a pool is made of."""

import os.path
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from corral_pool import GATEWAY_CONFIG
from corral_pool.compiler.index import Manifest, is_pool_input, name_of
from corral_pool.manifests.documents import InvalidFile, read_documents
from corral_pool.manifests.envelope import envelope_faults
from corral_pool.resources.errors import shown
from corral_pool.resources.lookalikes import with_cause

UNKNOWN_NAME = ""
_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class ManifestFile:
    """What one file holds, before its specs are checked."""

    manifests: tuple[Manifest, ...] = ()
    problems: tuple[str, ...] = ()  # each follows the file's name
    # The names of the documents with problems. With UNKNOWN_NAME, the file may hold any resource.
    malformed: frozenset[str] = frozenset()
    retry: bool = False  # reading it again may work, even if it does not change

    @classmethod
    def unusable(cls, problem: str, *, retry: bool = False) -> "ManifestFile":
        return cls(problems=(problem,), malformed=frozenset({UNKNOWN_NAME}), retry=retry)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The files that `paths` name or hold, each once. A folder that cannot be listed stands for itself."""
    files: dict[str, Path] = {}
    for path in paths:
        try:
            found = _files_in(path)
        except OSError:
            found = [path]
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def _files_in(folder: Path) -> list[Path]:
    """A folder's manifest files: as with kubectl, not those of its subfolders."""
    return [
        entry
        for entry in sorted(folder.iterdir())
        if entry.suffix.lower() in _SUFFIXES
        and not entry.name.startswith(".")  # an editor's scrap, or a mounted ConfigMap's insides
        and entry.name != GATEWAY_CONFIG
        # A pipe would block the read. A broken link stays, to be reported; Path's tests raise on some.
        and (os.path.isfile(entry) or not os.path.exists(entry))  # noqa: PTH110, PTH113
    ]


def read_file(path: Path) -> ManifestFile:
    """Reads one file. Bad input gives problems, never an exception."""
    try:
        documents = read_documents(path)
    except FileNotFoundError as error:  # unlike an unreadable file, this one is known to hold nothing
        return ManifestFile(problems=(f"cannot be read: {error.strerror}",))
    except OSError as error:
        return ManifestFile.unusable(f"cannot be read: {error.strerror}", retry=True)
    except InvalidFile as error:
        return ManifestFile.unusable(str(error))
    return from_documents(documents)


def from_documents(documents: Iterable[object]) -> ManifestFile:
    manifests: list[Manifest] = []
    problems: list[str] = []
    malformed: set[str] = set()
    for number, document in enumerate(documents, 1):
        if document is None:
            continue
        for resource, faults in _resources(document, f"document {number}"):
            if is_pool_input(resource):
                manifests.append(resource)
            if faults:
                problems += faults
                malformed.add(name_of(resource))
    return ManifestFile(tuple(manifests), tuple(problems), frozenset(malformed))


def _resources(document: object, position: str) -> Iterator[tuple[Manifest, list[str]]]:
    """The document, or each item if it is a list, with the faults of its envelope."""
    if not isinstance(document, Mapping):
        yield {}, [with_cause(f"{position}: must be a resource, with apiVersion and kind", document)]
        return
    kind, name = document.get("kind"), name_of(document)
    if kind == "List" or ("items" in document and not name):  # kubectl, too, knows a list by its items
        yield from _items(document, position)
        return
    title = resource_title(kind, name) if isinstance(kind, str) else position
    yield document, [f"{title}: {fault}" for fault in envelope_faults(document)]


def _items(listing: Manifest, position: str) -> Iterator[tuple[Manifest, list[str]]]:
    items = listing.get("items", "missing")
    if not isinstance(items, list | None):
        yield {}, [f"{position}: items: must be a list"]
        return
    # The API server's own lists, such as SecretList, leave the type off their items.
    kind = str(listing.get("kind", "")).removesuffix("List")
    implied = {"apiVersion": listing.get("apiVersion"), "kind": kind} if kind else {}
    for number, item in enumerate(items or (), 1):
        typed = implied | item if isinstance(item, dict) else item
        yield from _resources(typed, f"{position}, item {number}")


def resource_title(kind: str, name: str) -> str:
    return f"{shown(kind)}/{name if name.isprintable() and 0 < len(name) <= 253 else shown(name) or '?'}"
