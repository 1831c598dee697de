"""Compiles a pool from files and folders, for `corral serve -f` and `corral check -f`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from corral_pool.compiler import compile_pool
from corral_pool.compiler.index import Manifest, name_of
from corral_pool.manifests.files import ManifestFile, from_documents, list_files, read_file, resource_title
from corral_pool.resources import ENDPOINT_KIND, ROUTE_KIND
from corral_pool.snapshot import Snapshot
from corral_pool.verdicts import Compiled

COMMAND_LINE = "--endpoint"  # in place of a file's name, for the manifests made from that flag
_NO_PODS = "the files hold no EndpointSlice with Pods of this Service; without a cluster, set spec.url"
_NO_OPERATOR = "only the operator scales, in a cluster; remove this to serve from files"


@dataclass(frozen=True)
class LoadedPool:
    snapshot: Snapshot  # of the resources that are sound
    problems: list[str]  # each "FILE: Kind/name: field: message"
    files: list[Path]  # every file that was read, or could not be


@dataclass(frozen=True)
class FileProblem:
    """A compiler's problem, with the file that defines the resource."""

    file: str
    text: str  # "Kind/name: field: message"
    dangling: bool  # what the resource refers to is absent, as opposed to invalid

    def __str__(self) -> str:
        return f"{self.file}: {self.text}"


def load_pool(paths: Sequence[Path], extra: Sequence[Manifest] = ()) -> LoadedPool:
    """Reads and checks a pool, and never raises for bad input. `extra` are made from `--endpoint`."""
    files = {str(path): read_file(path) for path in list_files(paths)}
    return check_files(paths, files | {COMMAND_LINE: from_documents(extra)})


def check_files(paths: Sequence[Path], files: Mapping[str, ManifestFile]) -> LoadedPool:
    """Like `load_pool`, for files that have been read from `paths` already."""
    compiled, found = compile_files({name: file.manifests for name, file in files.items()})
    snapshot = compiled.snapshot
    problems = [f"{name}: {problem}" for name, file in files.items() for problem in file.problems]
    if problems:  # what could not be read may have been a key
        snapshot = snapshot.model_copy(update={"keys_required": True})
    problems += map(str, found)
    if paths and not problems and not compiled.verdicts:
        where = ", ".join(map(str, paths))
        problems.append(f"{where}: holds no {ENDPOINT_KIND}, {ROUTE_KIND} or key Secret")
    return LoadedPool(snapshot, problems, [Path(name) for name in files if name != COMMAND_LINE])


def compile_files(files: Mapping[str, Sequence[Manifest]]) -> tuple[Compiled, list[FileProblem]]:
    """Compiles manifests that are grouped by file. A duplicate is a problem of the last file that has it."""
    sources: dict[tuple[str, str], list[str]] = defaultdict(list)
    for file, manifests in files.items():
        for manifest in manifests:
            sources[manifest["kind"], name_of(manifest)].append(file)
    compiled = compile_pool(manifest for manifests in files.values() for manifest in manifests)
    fixed = tuple(endpoint.model_copy(update={"scale": None}) for endpoint in compiled.snapshot.endpoints)
    snapshot = compiled.snapshot.model_copy(update={"endpoints": fixed})
    return replace(compiled, snapshot=snapshot), list(_problems(compiled, sources))


def _problems(compiled: Compiled, sources: Mapping[tuple[str, str], list[str]]) -> Iterator[FileProblem]:
    serverless = {endpoint.name for endpoint in compiled.snapshot.endpoints if not endpoint.servers}
    scaling = {endpoint.name for endpoint in compiled.snapshot.endpoints if endpoint.scale}
    for verdict in compiled.verdicts:
        *others, file = sources[verdict.kind, verdict.name]
        title = resource_title(verdict.kind, verdict.name)
        also = f", also in {', '.join(dict.fromkeys(others))}" if others else ""
        for problem in verdict.problems:
            dangling = problem.reason in ("SecretNotFound", "ServiceNotFound")
            yield FileProblem(file, f"{title}: {problem.field}: {problem.message}{also}", dangling)
        if verdict.kind == ENDPOINT_KIND and verdict.name in scaling:
            yield FileProblem(file, f"{title}: spec.scale: {_NO_OPERATOR}", dangling=False)
        if verdict.kind == ENDPOINT_KIND and verdict.name in serverless and not verdict.problems:
            yield FileProblem(file, f"{title}: spec.service: {_NO_PODS}", dangling=True)
