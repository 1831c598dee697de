"""What a probe trusts, where it connects, and how it names a failure."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from corral_gateway.upstream.probing import watchers_probe
from corral_pool.probe import MAX_REPLY_BYTES, ProbeFailed, ProbeRefused, probe_for, tls_context
from corral_pool.snapshot import Endpoint, Server
from tests.lab.certificates import Authority
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import free_port

LISTING = b'HTTP/1.1 200 OK\r\ncontent-length: 13\r\n\r\n{"models":[]}'


@pytest.fixture(params=[probe_for, watchers_probe])
def models_at(request):
    async def ask(url):
        async with aclosing(request.param(Endpoint(name="a"), Server(name="a", url=url))) as probe:
            return [entry["name"] for entry in await probe.models()]

    return ask


@asynccontextmanager
async def replying(*replies):
    """The URL of a server that sends these on each connection, one for each request, and then hangs up."""

    async def answer(reader, writer):
        for reply in replies:
            await reader.read(1 << 16)
            writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.fixture(autouse=True)
def fresh_roots():
    tls_context.cache_clear()
    yield
    tls_context.cache_clear()


async def test_a_failure_is_named_by_its_cause(models_at):
    with pytest.raises(ProbeFailed, match=r"^connection refused$"):
        await models_at(f"http://127.0.0.1:{free_port()}")
    with (
        FakeOllama(tls=Authority().server_context()) as server,
        pytest.raises(ProbeFailed, match="not trusted"),
    ):
        await models_at(server.url)


async def test_the_environment_may_name_the_roots_but_no_proxy(tmp_path, monkeypatch, models_at):
    authority = Authority()
    (tmp_path / "roots.pem").write_text(authority.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with FakeOllama(tls=authority.server_context()) as server:
        assert await models_at(server.url) == ["m:latest"]


async def test_a_reply_that_is_refused_moved_cut_or_too_large_fails(models_at):
    for reply, kind, words in (
        (b"HTTP/1.1 401 No\r\n\r\n", ProbeRefused, "answered 401"),
        (b"HTTP/1.1 307 There\r\nlocation: /api/ps\r\n\r\n", ProbeFailed, "answered 307"),
        (LISTING[:-1], ProbeFailed, "the connection failed"),
        (b"SSH-2.0\r\n\r\n", ProbeFailed, "the connection failed"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b" " * (MAX_REPLY_BYTES + 1), ProbeFailed, "more than 32 MiB"),
    ):
        async with replying(reply) as url:
            with pytest.raises(kind, match=words):
                await models_at(url)


async def test_a_kept_connection_that_the_server_closes_does_not_fail_a_watchers_probe():
    async with (
        replying(LISTING, b"") as url,
        aclosing(watchers_probe(Endpoint(name="a"), Server(name="a", url=url))) as probe,
    ):
        assert [await probe.models(), await probe.models()] == [[], []]
