"""Corral installed without constraints.txt: with each dependency at its lower bound, and at its newest."""

import json
import shutil
import sys

import pytest
import zstandard
from aiohttp import web

from tests.gateway import streams
from tests.gateway.pools import HELLO, Pool, endpoint, route, served_by
from tests.lab.dependencies import PROJECT, lowest_pins
from tests.lab.fake_ollama import FakeOllama
from tests.lab.mcp_server import McpServer
from tests.lab.postgres import Postgres
from tests.lab.processes import run, wait_for
from tests.lab.tools import ROOT
from tests.lab.valkey import Valkey
from tests.operator import harness
from tests.telemetry.observing import Collector

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # pip may have to download every dependency

WORDS = ["Moo", " moo"]
SOUND = b"RIFF\x00\xff\r\n" * 100
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, sys
for name in ("corral_gateway", "corral_operator", "corral_pool"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if not module.name.endswith(("__main__", "migrations.env")):  # these run when imported
            print(importlib.import_module(module.name).__file__)
"""


class Speaker(FakeOllama):
    """Streams WORDS in the dialect of each path."""

    def _show(self, name):
        return super()._show(name) | {"capabilities": ["completion", "audio", "tools"]}

    async def _run(self, request, seen):
        kind = "application/x-ndjson" if seen.path.startswith("/api/") else "text/event-stream"
        return web.Response(content_type=kind, body=b"".join(streams.BY_PATH[seen.path](WORDS)))


@pytest.fixture(scope="module", params=["lowest", "newest"])
def venv(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    pins = []
    if request.param == "lowest":
        if PROJECT["requires-python"] != ">={}.{}".format(*sys.version_info):
            pytest.skip("old releases have wheels only for the oldest Python that Corral supports")
        pins = lowest_pins()
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run([*pip, "install", "--no-compile", ROOT, *pins], cwd=folder, timeout=600)
    yield folder
    shutil.rmtree(folder)  # pytest keeps the folders of its last runs, and this one is large


@pytest.fixture(scope="module")
def speaker():
    with Speaker() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(venv, speaker, tmp_path_factory):
    manifests = [endpoint("a", speaker), route("chat", "m")]
    with Pool(tmp_path_factory.mktemp("gateway"), manifests, command=venv / "bin/corral") as pool:
        yield pool


def test_every_module_imports(venv):
    files = run([venv / "bin/python", "-c", IMPORT_EVERY_MODULE], cwd=venv).splitlines()
    assert len(files) > 100
    assert [file for file in files if not file.startswith(str(venv))] == []


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"messages": HELLO}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/responses", {"input": "Hello"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
    ],
    ids=["ollama", "openai", "responses", "anthropic"],
)
def test_a_chat_is_relayed_and_counted(gateway, path, fields):
    before = gateway.metric("corral_tokens_total", type="prompt")
    reply = gateway.http.post(path, json={"model": "chat", "stream": True, **fields})
    assert reply.status_code == 200, reply.text
    assert all(json.dumps(word) in reply.text for word in WORDS)
    assert '"model":"chat"' in reply.text
    after = before + streams.PROMPT_TOKENS
    wait_for(lambda: gateway.metric("corral_tokens_total", type="prompt") == after, "the count")


def test_a_transcription_keeps_its_file(gateway, speaker):
    form = {"data": {"model": "chat", "stream": "true"}, "files": {"file": ("a.wav", SOUND, "audio/wav")}}
    reply = gateway.http.post("/v1/audio/transcriptions", **form)
    assert reply.status_code == 200, reply.text
    assert "".join(WORDS) in reply.text
    assert b"Content-Type: audio/wav\r\n\r\n" + SOUND in speaker.seen[-1].raw


def test_a_compressed_body_is_read(gateway):
    body = zstandard.compress(json.dumps({"model": "chat", "messages": HELLO}).encode())
    assert (
        served_by(gateway.http.post("/api/chat", content=body, headers={"Content-Encoding": "zstd"})) == "a"
    )


def test_bad_json_is_refused(gateway):
    for body in (b'{"model": "chat", "messages": [', b'{"model": 1}', b'{"model": "\xff"}', b"[" * 100_000):
        assert gateway.http.post("/api/chat", content=body).status_code == 400, body[:40]


def test_a_servers_broken_json_is_the_servers_fault(venv, tmp_path):
    async def garble(request):
        if request.path == "/api/chat":
            return web.Response(content_type="application/x-ndjson", body=b'{"done":true,\n')
        return None

    with (
        FakeOllama(intercept=garble) as server,
        Pool(tmp_path, [endpoint("a", server)], command=venv / "bin/corral", sessions=True) as pool,
    ):
        # With no bytecode, a busy machine can be slow to open the store and to describe the model.
        wait_for(lambda: pool.http.get(f"/v1/sessions/{'0' * 32}").status_code == 404, "the chat store", 120)
        pool.wait_until_up("a")
        reply = pool.http.post("/v1/chat", json={"model": "m", "input": "Hello"})
        assert reply.status_code == 502, reply.text


def test_chats_are_stored_in_sqlite_and_copied_to_postgresql(venv, tmp_path):
    file = tmp_path / "chats.db"
    with FakeOllama() as server, Postgres(tmp_path) as postgres:
        manifests, corral = [endpoint("a", server)], venv / "bin/corral"
        with Pool(tmp_path, manifests, "--database", f"sqlite:///{file}", command=corral) as first:
            chat = first.http.post("/v1/chat", json={"input": "one"}).raise_for_status().json()["session_id"]
        url = postgres.new_database()
        assert "Chats copied: 1" in run([corral, "sessions", "copy", file, url])
        with Pool(tmp_path, manifests, "--database", url, command=corral) as second:
            second.http.post("/v1/chat", json={"input": "two", "session_id": chat}).raise_for_status()
            messages = second.http.get(f"/v1/sessions/{chat}").json()["messages"]
    assert [message["content"] for message in messages[::2]] == ["one", "two"]


def test_valkey_traces_and_mcp_work(venv, speaker, tmp_path):
    with Valkey(tmp_path) as valkey, Collector() as collector, McpServer() as tools:
        agent = route("helper", "m", agent={"mcpServers": [{"name": "lab", "url": tools.url}]})
        options = {"command": venv / "bin/corral", "env": collector.env, "sessions": True}
        with Pool(tmp_path, [endpoint("a", speaker), agent], "--valkey", valkey.url, **options) as pool:
            wait_for(lambda: pool.metric("corral_valkey_up"), "Valkey")
            reply = pool.http.post("/v1/agent/run", json={"model": "helper", "input": "Weather?"})
            assert reply.status_code == 200, reply.text
            assert [tool["function"]["name"] for tool in speaker.seen[-1].body["tools"]] == ["weather"]
            assert collector.spans(1)


def test_the_operator_follows_a_resource(venv, apiserver, namespace, speaker, tmp_path):
    with harness.Pool(apiserver, namespace, tmp_path) as pool:
        gateway = pool.gateway()
        operator = pool.operator(gateway)
        gateway.command[0], operator.command[0] = str(venv / "bin/corral"), str(venv / "bin/corral-operator")
        pool.synced(operator.start())
        pool.mount()
        gateway.start()
        pool.apply(harness.endpoint("a", url=speaker.url))
        assert harness.condition(pool.wait_reason("ollamaendpoint", "a"), "Ready")["status"] == "True"
        assert "Traceback" not in operator.log(), operator.log()
