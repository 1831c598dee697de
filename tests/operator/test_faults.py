"""Faults that a real API server does not produce on request."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site
from kubernetes.aio.client import ApiClient, Configuration

from corral_operator import watching
from corral_operator.kube import SERVICES, Kube, KubeError
from corral_operator.last_good import with_access_of
from corral_operator.settings import Settings
from corral_pool.snapshot import Endpoint, Grant, Key, Snapshot, Workloads


def test_only_endpoints_and_routes_wait_for_the_store():
    last_good = Snapshot(endpoints=[Endpoint(name="old")])
    wanted = Snapshot(
        endpoints=[Endpoint(name="new")],
        keys=[Key(name="team", sha256="0" * 64)],
        keys_required=True,
        workloads=Workloads(audience="a", issuer="i", jwks="{}", namespaces=["apps"]),
        grants=[Grant(name="batch", service_account="apps/batch", broken=True)],
    )
    assert with_access_of(wanted, last_good) == wanted.model_copy(update={"endpoints": last_good.endpoints})


async def test_a_page_from_a_proxy_counts_as_an_outage():
    async def page(_):
        return web.Response(text="<h1>Back soon</h1>\n")

    app = web.Application()
    app.router.add_get("/{path:.*}", page)
    async with Site(app) as site, ApiClient(Configuration(host=f"http://{site.host}:{site.port}")) as api:
        kube = Kube(api, "pool")
        with pytest.raises(KubeError, match="not JSON") as failure:
            await kube.get(SERVICES, "ollama")
        assert not failure.value.is_refusal
        with pytest.raises(KubeError, match="not JSON"):
            _ = [event async for event in kube.watch(SERVICES)]


async def test_a_watch_of_another_namespace_does_not_die_unnoticed(monkeypatch):
    async def broken(*_):
        raise LookupError

    monkeypatch.setattr(watching.kopf, "operator", lambda **_: asyncio.sleep(30))
    lister = SimpleNamespace(other_namespaces=[SimpleNamespace(watch=broken)])
    settings = Settings("pool", "corral", (), None, "127.0.0.1", 2332)
    with pytest.raises(ExceptionGroup) as failure:
        await watching.watch(settings, lister, lambda: None, asyncio.Event())
    assert failure.group_contains(LookupError)
