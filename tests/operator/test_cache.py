"""When the operator reads single resources, and when it lists them all."""

import pytest

from corral_operator import cache as module
from corral_operator.kube import ROUTES, SECRETS, KubeError


class Routes:
    def __init__(self, *names):
        self.names, self.down = set(names), False

    async def list_all(self, kind):
        return [await self.get(kind, name) for name in self.names if kind == ROUTES]

    async def get(self, kind, name):
        if self.down:
            raise KubeError("no answer")
        return {"metadata": {"name": name}} if name in self.names else None


async def names(cache):
    _, routes = await cache.read()
    return {route["metadata"]["name"] for route in routes}


@pytest.fixture
async def behind():
    """A cache that was told of one addition and one deletion, but not of `missed`."""
    kube = Routes("kept", "deleted", "missed")
    cache = module.ResourceCache(kube)
    await cache.read()
    kube.names = {"kept", "added"}
    cache.on_event(ROUTES, "added", "ADDED", wakes=True)
    cache.on_event(ROUTES, "deleted", "DELETED", wakes=True)
    return kube, cache


async def test_it_reads_what_a_watch_named_and_lists_when_woken_by_anything_else(behind):
    _, cache = behind
    assert await names(cache) == {"kept", "added", "missed"}
    assert await names(cache) == {"kept", "added"}


@pytest.mark.parametrize("cause", ["new watch", "burst", "timer", "failure"])
async def test_it_lists_when_in_doubt(behind, cause, monkeypatch):
    kube, cache = behind
    if cause == "new watch":
        cache.on_event(SECRETS, "any", None, wakes=True)
    elif cause == "burst":
        for number in range(50):
            cache.on_event(ROUTES, str(number), "DELETED", wakes=True)
    elif cause == "timer":
        monkeypatch.setattr(module, "RESYNC_SECONDS", 0)
    else:
        kube.down = True
        with pytest.raises(KubeError):
            await cache.read()
        kube.down = False
        cache.on_event(SECRETS, "any", "MODIFIED", wakes=True)
    assert await names(cache) == {"kept", "added"}
