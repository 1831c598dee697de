"""A cache of the endpoints and routes, so that one change does not cost a list of them all.

A watch only names what to read again. After a possible gap, and on a timer, everything is listed.
"""

import asyncio
import time

from corral_operator.kube import ENDPOINTS, ROUTES, Kind, Kube, Manifest

RESYNC_SECONDS = 30.0  # the longest that a change which no watch saw goes unnoticed
_MOST_SINGLE_READS = 20
_KINDS = (ENDPOINTS, ROUTES)


class ResourceCache:
    """The endpoints and routes as last read, and which of them a watch has marked as dirty."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._items: dict[Kind, dict[str, Manifest]] = {}
        self._dirty: set[tuple[Kind, str]] = set()
        self._woken_by_watch = False  # a watch has asked for the next read
        self._invalid = True
        self._listed_at = 0.0

    @property
    def seconds_to_resync(self) -> float:
        return max(0.0, self._listed_at + RESYNC_SECONDS - time.monotonic())

    def on_event(self, kind: Kind, name: str, event_type: str | None, *, wakes: bool) -> None:
        """Records an event of any watch. One with no type is from a watch that started again."""
        self._woken_by_watch |= wakes
        if event_type is None:
            self.invalidate()
        elif kind in _KINDS:
            self._dirty.add((kind, name))

    def invalidate(self) -> None:
        """Makes the next read list everything."""
        self._invalid = True

    async def read(self) -> tuple[list[Manifest], list[Manifest]]:
        dirty, self._dirty = list(self._dirty), set()
        trusted = self._woken_by_watch and not self._invalid and self.seconds_to_resync > 0
        self._woken_by_watch = self._invalid = False
        try:
            if trusted and len(dirty) <= _MOST_SINGLE_READS:
                await self._read_each(dirty)
            else:
                await self._list()
        except BaseException:
            self.invalidate()
            raise
        return list(self._items[ENDPOINTS].values()), list(self._items[ROUTES].values())

    async def _list(self) -> None:
        started = time.monotonic()
        lists = await asyncio.gather(*map(self._kube.list_all, _KINDS))
        for kind, items in zip(_KINDS, lists, strict=True):
            self._items[kind] = {item["metadata"]["name"]: item for item in items}
        self._listed_at = started

    async def _read_each(self, dirty: list[tuple[Kind, str]]) -> None:
        found = await asyncio.gather(*(self._kube.get(kind, name) for kind, name in dirty))
        for (kind, name), item in zip(dirty, found, strict=True):
            if item is None:
                self._items[kind].pop(name, None)
            else:
                item["metadata"].pop("managedFields", None)
                self._items[kind][name] = item
