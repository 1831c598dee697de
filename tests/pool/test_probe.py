"""What a probe trusts, where it connects, and how it names a failure."""

from contextlib import aclosing

import pytest

from corral_pool.probe import ProbeFailed, probe_for, tls_context
from corral_pool.snapshot import Endpoint, Server
from tests.lab.certificates import Authority
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import free_port


async def models_at(url):
    async with aclosing(probe_for(Endpoint(name="a"), Server(name="a", url=url))) as probe:
        return [entry["name"] for entry in await probe.models()]


@pytest.fixture(autouse=True)
def fresh_roots():
    tls_context.cache_clear()
    yield
    tls_context.cache_clear()


async def test_a_failure_is_named_by_its_cause():
    with pytest.raises(ProbeFailed, match=r"^connection refused$"):
        await models_at(f"http://127.0.0.1:{free_port()}")
    with (
        FakeOllama(tls=Authority().server_context()) as server,
        pytest.raises(ProbeFailed, match="not trusted"),
    ):
        await models_at(server.url)


async def test_the_environment_may_name_the_roots_but_no_proxy(tmp_path, monkeypatch):
    authority = Authority()
    (tmp_path / "roots.pem").write_text(authority.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with FakeOllama(tls=authority.server_context()) as server:
        assert await models_at(server.url) == ["m:latest"]
