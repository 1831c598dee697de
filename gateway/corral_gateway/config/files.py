"""A pool made of `--endpoint` flags and manifest files, reloaded when they change."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.config.watch import changes
from corral_pool.manifests import load_pool
from corral_pool.resources import API_VERSION, ENDPOINT_KIND, OLLAMA_PORT
from corral_pool.snapshot import Snapshot

log = logging.getLogger(__name__)


def endpoint_manifests(urls: Sequence[str]) -> list[dict[str, Any]]:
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
            "spec": {"url": url},
        }
    return list(manifests.values())


def _with_scheme(url: str) -> str:
    """A bare `host` or `host:port` means what it does in OLLAMA_HOST."""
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
    def __init__(self, settings: Settings, apply: Callable[[Snapshot], None]) -> None:
        self._paths = settings.files
        self._from_flags = endpoint_manifests(settings.endpoints)
        self._apply = apply
        loaded = load_pool(self._paths, self._from_flags)
        if loaded.problems:
            raise CannotStart("\n".join(loaded.problems))
        self._held = loaded.snapshot.model_copy(update={"revision": 1})
        self._problems: list[str] = []
        self.errors: dict[str, str] = {}  # by file, why its latest content is not in use
        apply(self._held)

    async def follow(self) -> None:
        if not self._paths:
            return
        async for _ in changes(self._paths):
            loaded = await asyncio.to_thread(load_pool, self._paths, self._from_flags)
            problems = list(loaded.problems)
            # An editor that is saving, or a failed `kubectl get >`, leaves an empty file.
            if not problems and self._held.endpoints and not loaded.snapshot.endpoints:
                problems = ["the files hold no OllamaEndpoint"]
            if problems and problems != self._problems:
                log.error("Keeping the last good config:\n%s", "\n".join(problems))
            self._problems = problems
            if not problems and loaded.snapshot.digest() != self._held.digest():
                self._held = loaded.snapshot.model_copy(update={"revision": self._held.revision + 1})
                self._apply(self._held)
                log.info("Reloaded the config as revision %d", self._held.revision)
