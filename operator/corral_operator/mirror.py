"""The endpoints and routes as last read, so that one change does not cost a list of them all.

A watch only names what to read again. Whenever there is doubt, and on a timer, everything is listed.
"""

import asyncio
import time

from corral_operator.kube import ENDPOINTS, ROUTES, Kind, Kube, Manifest

RESYNC_SECONDS = 30.0  # the longest that a change which no watch saw goes unnoticed
_MOST_SINGLE_READS = 20
_KINDS = (ENDPOINTS, ROUTES)


class Mirror:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._items: dict[Kind, dict[str, Manifest]] = {}
        self._touched: set[tuple[Kind, str]] = set()
        self._explained = False  # a watch has asked for the next read
        self._doubted = True
        self._listed_at = 0.0

    @property
    def seconds_to_resync(self) -> float:
        return max(0.0, self._listed_at + RESYNC_SECONDS - time.monotonic())

    def note(self, kind: Kind, name: str, event_type: str | None, *, wakes: bool) -> None:
        """Takes every event of every watch. One with no type is from a watch that started again."""
        self._explained |= wakes
        if event_type is None:
            self.doubt()
        elif kind in _KINDS:
            self._touched.add((kind, name))

    def doubt(self) -> None:
        self._doubted = True

    async def read(self) -> tuple[list[Manifest], list[Manifest]]:
        touched, self._touched = list(self._touched), set()
        trusted = self._explained and not self._doubted and self.seconds_to_resync > 0
        self._explained = self._doubted = False
        try:
            if trusted and len(touched) <= _MOST_SINGLE_READS:
                await self._read_each(touched)
            else:
                await self._list()
        except BaseException:
            self.doubt()
            raise
        return list(self._items[ENDPOINTS].values()), list(self._items[ROUTES].values())

    async def _list(self) -> None:
        started = time.monotonic()
        lists = await asyncio.gather(*map(self._kube.list_all, _KINDS))
        for kind, items in zip(_KINDS, lists, strict=True):
            self._items[kind] = {item["metadata"]["name"]: item for item in items}
        self._listed_at = started

    async def _read_each(self, touched: list[tuple[Kind, str]]) -> None:
        found = await asyncio.gather(*(self._kube.get(kind, name) for kind, name in touched))
        for (kind, name), item in zip(touched, found, strict=True):
            if item is None:
                self._items[kind].pop(name, None)
            else:
                item["metadata"].pop("managedFields", None)
                self._items[kind][name] = item
