"""The Pods whose OLLAMA_NUM_PARALLEL the pool needs. A Pod's env never changes, so each is read once."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from corral_operator.kube import PODS, Kube, KubeError, Manifest
from corral_pool.resources.base import DNS_LABEL

_READ_TIMEOUT_SECONDS = 2.0  # for all the reads of one pass
_RETRY_SECONDS = 20.0
_READS_AT_ONCE = 16
_POD_NAME = re.compile(rf"{DNS_LABEL}(\.{DNS_LABEL})*")  # the API server does not check a targetRef

logger = logging.getLogger(__name__)


@dataclass
class _Entry:
    pod: Manifest | None = None
    due: float = -math.inf  # when to read it


class ServerPods:
    """A cache of the Pods behind the Services of one namespace."""

    def __init__(self, kube: Kube, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube = kube
        self._clock = clock
        self._entries: dict[tuple[str, str], _Entry] = {}  # by name and uid

    async def read(self, slices: Iterable[Manifest]) -> list[Manifest]:
        """The Pods in these slices. One that cannot be read in time is left for a later pass."""
        self._entries = {key: self._entries.get(key, _Entry()) for key in self._references(slices)}
        now = self._clock()
        due = [(key, entry) for key, entry in self._entries.items() if entry.due <= now]
        for _, entry in due:
            entry.due = now + _RETRY_SECONDS
        semaphore = asyncio.Semaphore(_READS_AT_ONCE)
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                await asyncio.gather(*(self._fetch(*key, entry, semaphore) for key, entry in due))
        except TimeoutError:
            logger.warning("Some Pods were not read in time; gateways learn their slots for now")
        return [entry.pod for entry in self._entries.values() if entry.pod]

    def _references(self, slices: Iterable[Manifest]) -> Iterator[tuple[str, str]]:
        for part in slices:
            for member in part.get("endpoints") or ():
                target = member.get("targetRef", {})
                is_local = target.get("namespace", self._kube.namespace) == self._kube.namespace
                if target.get("kind") == "Pod" and is_local and _POD_NAME.fullmatch(target.get("name", "")):
                    yield target["name"], target.get("uid", "")

    async def _fetch(self, name: str, uid: str, entry: _Entry, semaphore: asyncio.Semaphore) -> None:
        try:
            async with semaphore:
                pod = await self._kube.get(PODS, name)
        except KubeError as error:
            logger.warning("Cannot read OLLAMA_NUM_PARALLEL of a Pod: %s", error)
            return
        if pod is None or uid not in ("", pod["metadata"]["uid"]):
            entry.pod = None
            return
        metadata = {"name": name, "namespace": self._kube.namespace}
        entry.pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]}
        if uid:  # a hand-written slice may have none, and then the name can pass to another Pod
            entry.due = math.inf
