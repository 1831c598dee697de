"""A pool made of `--endpoint` flags and manifest files, reloaded when they change."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from corral_gateway.config.last_good import LastGoodFiles
from corral_gateway.config.settings import CannotStart, Settings
from corral_pool.manifests import COMMAND_LINE, check_files
from corral_pool.manifests.files import ManifestFile, from_documents, list_files, read_file
from corral_pool.reloading import Fingerprint, Fingerprints, changes, fingerprints
from corral_pool.resources import API_VERSION, ENDPOINT_KIND, OLLAMA_PORT
from corral_pool.snapshot import Snapshot

log = logging.getLogger(__name__)

_BEING_WRITTEN = ManifestFile.unusable("is still being written", retry=True)


def endpoint_manifests(urls: Sequence[str], max_context: int | None) -> list[dict[str, Any]]:
    """One OllamaEndpoint for each `--endpoint`, named after its host and port."""
    manifests: dict[str, dict[str, Any]] = {}
    for url in dict.fromkeys(_with_scheme(url) for url in urls):
        address = urlsplit(url).netloc.rpartition("@")[2]
        name = re.sub(r"[^a-z0-9]+", "-", address.lower())[:56].strip("-") or "endpoint"
        if name in manifests:
            name += f"-{len(manifests) + 1}"
        manifests[name] = {
            "apiVersion": API_VERSION,
            "kind": ENDPOINT_KIND,
            "metadata": {"name": name},
            "spec": {"url": url, "maxContext": max_context},
        }
    return list(manifests.values())


def _with_scheme(url: str) -> str:
    """Completes a bare `host` or `host:port`, as Ollama does for OLLAMA_HOST."""
    url = url.strip().rstrip("/")
    try:
        if "://" not in url:
            parts = urlsplit(f"http://{url}")
            url = parts._replace(netloc=parts.netloc + ("" if parts.port else f":{OLLAMA_PORT}")).geturl()
        urlsplit(url)
    except ValueError:
        raise CannotStart("--endpoint takes a URL, such as http://gpu-1:11434") from None
    return url


class FileSource:
    """Serves the pool in the files. A broken file keeps its last good resources, and holds up no other."""

    def __init__(self, settings: Settings, apply: Callable[[Snapshot], None]) -> None:
        self._paths = settings.files
        self._from_flags = from_documents(endpoint_manifests(settings.endpoints, settings.max_context))
        self._apply = apply
        self._cache: dict[Path, tuple[Fingerprint | None, ManifestFile]] = {}
        self._files = self._read()
        loaded = check_files(self._paths, self._files)
        if loaded.problems:
            raise CannotStart("\n".join(loaded.problems))
        self._last_good = LastGoodFiles(self._files, loaded.snapshot)
        self._current = loaded.snapshot.model_copy(update={"revision": 1})
        self.errors: dict[str, str] = {}  # by file, why its latest content is not in use
        apply(self._current)

    async def follow(self) -> None:
        if not self._paths:
            return
        async for settled in changes(lambda: list_files(self._paths), retry=self._must_retry):
            files = await asyncio.to_thread(self._read, settled)
            if files == self._files:
                continue
            self._files, before = files, self._last_good.problems
            await asyncio.to_thread(self._last_good.update, files)
            self._report(before, self._last_good.problems)
            snapshot = self._last_good.snapshot
            if snapshot.digest() != self._current.digest():
                self._current = snapshot.model_copy(update={"revision": self._current.revision + 1})
                self._apply(self._current)
                log.info("Reloaded the config as revision %d", self._current.revision)

    def _must_retry(self) -> bool:
        return any(file.retry for file in self._files.values())

    def _read(self, settled: Fingerprints | None = None) -> dict[str, ManifestFile]:
        """What each file holds. One that has changed since `settled` may be half written, and is not used."""
        known, self._cache = self._cache, {}
        files = {}
        for path, fingerprint in fingerprints(list_files(self._paths)).items():
            read_at, file = known.get(path, (None, None))
            if file is None or file.retry or fingerprint is None or fingerprint != read_at:
                file = read_file(path)
            self._cache[path], files[path] = (fingerprint, file), file
        if settled is not None:
            for path, fingerprint in fingerprints(dict.fromkeys([*files, *settled])).items():
                if fingerprint != settled.get(path):
                    files[path] = _BEING_WRITTEN
                    self._cache.pop(path, None)
        return {str(path): file for path, file in files.items()} | {COMMAND_LINE: self._from_flags}

    def _report(self, before: Mapping[str, list[str]], now: Mapping[str, list[str]]) -> None:
        for file, problems in now.items():
            if problems != before.get(file):
                log.error("Keeping the last good config of %s:\n%s", file, "\n".join(problems))
        for file in before.keys() - now.keys():
            log.info("%s is no longer broken", file)
        self.errors = {
            _encodable(file): _encodable(first) + (f" (and {len(others)} more)" if others else "")
            for file, (first, *others) in now.items()
        }


def _encodable(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, which status and metrics could not send."""
    return text.encode(errors="backslashreplace").decode()
