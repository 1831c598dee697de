"""When the operator reads single resources, and when it lists them all."""

import pytest

from corral_operator import mirror as module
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


async def names(mirror):
    _, routes = await mirror.read()
    return {route["metadata"]["name"] for route in routes}


@pytest.fixture
async def behind():
    """A mirror that was told of one addition and one deletion, but not of `missed`."""
    kube = Routes("kept", "deleted", "missed")
    mirror = module.Mirror(kube)
    await mirror.read()
    kube.names = {"kept", "added"}
    mirror.note(ROUTES, "added", "ADDED", wakes=True)
    mirror.note(ROUTES, "deleted", "DELETED", wakes=True)
    return kube, mirror


async def test_it_reads_what_a_watch_named_and_lists_when_woken_by_anything_else(behind):
    _, mirror = behind
    assert await names(mirror) == {"kept", "added", "missed"}
    assert await names(mirror) == {"kept", "added"}


@pytest.mark.parametrize("cause", ["new watch", "burst", "timer", "failure"])
async def test_it_lists_when_in_doubt(behind, cause, monkeypatch):
    kube, mirror = behind
    if cause == "new watch":
        mirror.note(SECRETS, "any", None, wakes=True)
    elif cause == "burst":
        for number in range(50):
            mirror.note(ROUTES, str(number), "DELETED", wakes=True)
    elif cause == "timer":
        monkeypatch.setattr(module, "RESYNC_SECONDS", 0)
    else:
        kube.down = True
        with pytest.raises(KubeError):
            await mirror.read()
        kube.down = False
        mirror.note(SECRETS, "any", "MODIFIED", wakes=True)
    assert await names(mirror) == {"kept", "added"}
