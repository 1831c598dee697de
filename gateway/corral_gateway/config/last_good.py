"""Decides which version of each manifest file is in use: the latest, or else the last good one. Pure.

Files refer to each other, so a fault can show in a file that nobody touched. A change is therefore
judged by whether it adds a problem to the pool, wherever that shows.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from corral_pool.compiler.index import Manifest, Rejected, name_of, namespace_of
from corral_pool.compiler.keys import limited_teams, read_key_secret
from corral_pool.compiler.secrets import BadValue, credential, is_upstream
from corral_pool.manifests import FileProblem, compile_files
from corral_pool.manifests.files import UNKNOWN_NAME, ManifestFile
from corral_pool.resources import ENDPOINT_KIND, ROUTE_KIND
from corral_pool.snapshot import Snapshot

_NO_ENDPOINT = f"the files hold no {ENDPOINT_KIND}"

_Files = dict[str, tuple[Manifest, ...]]
_Identity = tuple[str, str, str]


class LastGoodFiles:
    """The manifests in use from each file, and why the latest ones of some files are not."""

    def __init__(self, files: Mapping[str, ManifestFile], snapshot: Snapshot) -> None:
        """Starts from sound files, and the snapshot that they compile to."""
        self.snapshot = snapshot
        self.problems: dict[str, list[str]] = {}
        self._in_use: _Files = {name: file.manifests for name, file in files.items()}
        self._duplicates: set[_Identity] = set()

    def update(self, found: Mapping[str, ManifestFile]) -> None:
        """Takes what every file holds now. One that is not in `found` has been deleted."""
        # A folder that is missing, or cannot be listed, is in `found` in place of its files.
        folders = {name: str(Path(name).parent) for name in self._in_use if name not in found}
        implied = {name: found[folder] for name, folder in folders.items() if folder in found}
        latest = {**found, **implied}
        if not any(file.malformed for file in latest.values()):
            self._duplicates.clear()
        counts = Counter(each for file in latest.values() for each in _identities(file.manifests))
        self._duplicates.update(each for each, count in counts.items() if count > 1)

        if not any(file.manifests or file.malformed for file in latest.values()):
            # Nothing at all is left, which is an accident and not a way to revoke keys.
            latest = {
                name: ManifestFile.unusable(file.problems[0]) if file.problems else file
                for name, file in self._keeping_endpoints(latest).items()
            }
        merge = _Merge(self._in_use, latest, self._duplicates)
        if self.snapshot.endpoints and not merge.snapshot.endpoints:
            merge = _Merge(self._in_use, self._keeping_endpoints(latest), self._duplicates)
        self._in_use, self.snapshot = merge.in_use, merge.snapshot
        self.problems = {name: texts for name, texts in merge.problems.items() if name not in implied}

    def _keeping_endpoints(self, latest: Mapping[str, ManifestFile]) -> dict[str, ManifestFile]:
        """Marks the files that held the last endpoints as broken: a failed `kubectl get >` empties one."""
        marked = dict(latest)
        for name, manifests in self._in_use.items():
            if any(manifest["kind"] == ENDPOINT_KIND for manifest in manifests):
                file = latest.get(name, ManifestFile())
                marked[name] = replace(file, problems=file.problems or (_NO_ENDPOINT,))
        return marked


class _Merge:
    """One reload: revocations and new teams apply first, then every changed file that adds no problem."""

    def __init__(
        self, in_use: _Files, latest: Mapping[str, ManifestFile], duplicates: Collection[_Identity]
    ) -> None:
        self._latest, self._duplicates = latest, duplicates
        owners = {
            text: name_of(manifest)
            for manifests in in_use.values()
            for manifest in filter(_is_key, manifests)
            for text in _credentials(manifest)
        }
        self.in_use = {
            name: tuple(_after_revocations(in_use.get(name, ()), file, owners))
            for name, file in latest.items()
        }
        self._add_new_teams()
        compiled, self._standing = compile_files(self.in_use)
        self.snapshot = compiled.snapshot

        self.problems = {name: list(file.problems) for name, file in latest.items() if file.problems}
        changed = [
            name for name, file in latest.items() if not file.problems and file.manifests != self.in_use[name]
        ]
        self.problems |= self._apply_each(self._apply_together(changed))
        for problem in self._standing:
            self.problems.setdefault(problem.file, []).append(problem.text)

    def _add_new_teams(self) -> None:
        """Puts each team's first Secret in use, even a broken one, as its keys would else have no budget."""
        secrets = [each for file in self.in_use.values() for each in file if each["kind"] == "Secret"]
        names = set(map(name_of, secrets))
        teams = {team for secret in filter(_is_key, secrets) for team in limited_teams(secret)}
        for name, file in self._latest.items():
            for secret in filter(_is_key, file.manifests):
                if name_of(secret) not in names and (new := set(limited_teams(secret)) - teams):
                    self.in_use[name] += (secret,)
                    names.add(name_of(secret))
                    teams |= new

    def _apply_together(self, changed: list[str]) -> list[str]:
        """Applies changes at once, as they may need each other. Returns the files that it left out."""
        group = changed
        while group and (added := self._apply(group)):
            blamed = {problem.file for problem in added}.intersection(group)
            group = [name for name in group if name not in blamed] if blamed else []
        return [name for name in changed if name not in group]

    def _apply_each(self, changed: list[str]) -> dict[str, list[str]]:
        """Applies changes one by one until no more fit. Returns the problems of the rest."""
        while True:
            rejected = {
                name: [problem.text if problem.file == name else str(problem) for problem in added]
                for name in changed
                if (added := self._apply([name]))
            }
            if len(rejected) == len(changed):
                return rejected
            changed = list(rejected)

    def _apply(self, names: list[str]) -> list[FileProblem]:
        """Puts the latest version of these files in use, unless that adds problems, which it returns."""
        new = {name: self._latest[name].manifests for name in names}
        claimed = _identities(manifest for manifests in new.values() for manifest in manifests)
        files = {name: self._without_moved(name, claimed) for name in self.in_use if name not in new} | new
        compiled, problems = compile_files(files)
        # A deleted token is revoked even if another file still refers to it.
        added = [p for p in problems if p not in self._standing and (p.file in new or not p.dangling)]
        if not added:
            self.in_use, self.snapshot, self._standing = files, compiled.snapshot, problems
        return added

    def _without_moved(self, name: str, claimed: set[_Identity]) -> tuple[Manifest, ...]:
        """What is in use from a file, less the resources that have moved from it to another."""
        file = self._latest[name]
        moved = claimed - _identities(file.manifests)
        if file.malformed:  # a stray copy, which may hold revoked keys, must not win when this file breaks
            moved = moved.difference(self._duplicates)
        return tuple(manifest for manifest in self.in_use[name] if _identity(manifest) not in moved)


def _after_revocations(
    in_use: Iterable[Manifest], latest: ManifestFile, owners: Mapping[str, str]
) -> Iterator[Manifest]:
    """A file's last good manifests, with its keys deleted or changed as far as the latest version shows."""
    secrets = {name_of(each): each for each in latest.manifests if each["kind"] == "Secret"}
    for old in in_use:
        name = name_of(old)
        new = secrets.get(name)
        if not _is_key(old) or new == old or old in latest.manifests:  # it may be there twice
            yield old
        elif new is None:
            if latest.malformed & {name, UNKNOWN_NAME}:
                yield old
        elif name not in latest.malformed and _is_valid_key(new):
            if all(owners.get(text, name) == name for text in _credentials(new)):
                yield new
        elif _credentials(old) <= _credentials(new) or not _credentials(new):
            yield old


def _is_key(manifest: Manifest) -> bool:
    return manifest["kind"] == "Secret" and not is_upstream(manifest)


def _is_valid_key(secret: Manifest) -> bool:
    try:
        read_key_secret(secret)
    except Rejected:
        return False
    return True


def _credentials(secret: Manifest) -> set[str]:
    """The keys that can be read from a Secret, whatever else is wrong with it."""
    found = set()
    for entry in ("key", "previousKey"):
        with contextlib.suppress(BadValue):
            found.add(credential(secret, entry))
    return found


def _identity(manifest: Manifest) -> _Identity:
    kind = manifest["kind"]
    pool_wide = kind in (ENDPOINT_KIND, ROUTE_KIND, "Secret")
    return kind, "" if pool_wide else namespace_of(manifest), name_of(manifest)


def _identities(manifests: Iterable[Manifest]) -> set[_Identity]:
    return set(map(_identity, manifests))
