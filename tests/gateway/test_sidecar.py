"""`corral serve --forward-to`, as a real process in front of a real gateway."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import psutil
import pytest

from tests.gateway.pools import HELLO, bearer, endpoint, key, key_of, lines
from tests.lab.corral import COMMANDS, Sidecar
from tests.lab.fake_ollama import Script
from tests.lab.processes import CommandError, free_port, is_free, run, wait_for

CHAT = {"model": "m", "messages": HELLO}


@pytest.fixture
def sidecar(tmp_path):
    with ExitStack() as stack:

        def start(url, *args, **options):
            process = stack.enter_context(Sidecar(tmp_path, url, *args, **options))
            process.http = stack.enter_context(
                httpx.Client(base_url=process.url, trust_env=False, timeout=60)
            )
            stack.callback(lambda: "Traceback" not in process.log() or pytest.fail(process.log()))
            return process

        yield start


def test_it_calls_as_itself_with_the_token_of_the_moment(fake, serve, sidecar, tmp_path):
    server, token = fake(), tmp_path / "token"
    pool = serve(endpoint("a", server, auth={"forwardClient": True}), key("ann"), key("bob"))
    token.write_bytes(b"\xef\xbb\xbf" + key_of("ann").encode() + b"\r\n")
    side = sidecar(pool.url, "--token-file", token)

    sdk = openai.OpenAI(base_url=f"{side.url}/v1", api_key="the-apps-own", max_retries=0)
    assert sdk.chat.completions.create(**CHAT).choices[0].message.content == "t0 t1 t2 "
    assert server.seen[-1].headers["Authorization"] == "Bearer the-apps-own"
    assert pool.metric("corral_requests_total", key="ann") == 1

    for content in (key_of("bob"), ""):  # the second is a file caught while it is written
        token.write_text(content)
        reply = side.http.post("/k/junk/api/chat", json=CHAT, headers={"x-api-key": "junk"})
        assert lines(reply)[-1]["done"]
        assert len(reply.headers.get_list("x-request-id")) == 1
    assert pool.metric("corral_requests_total", key="bob") == 2
    assert not any(key_of(name) in str(seen.headers) for seen in server.seen for name in ("ann", "bob"))

    assert side.http.get("/api/tags", headers={"Host": "evil.example"}).status_code == 403
    assert side.http.get("/api/tags", headers={"Origin": "https://evil.example"}).status_code == 403
    page = {"Origin": "http://localhost:3000"}
    assert side.http.options("/api/chat", headers=page).status_code == 204
    assert side.http.get("/api/tags", headers=page).headers["access-control-allow-origin"] == page["Origin"]
    sockets = psutil.Process(side.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", side.port)]


def test_the_token_is_its_credential_or_with_a_token_file_its_own_key(fake, serve, sidecar, tmp_path):
    server = fake()
    pool = serve(endpoint("a", server, auth={"forwardClient": True}), key("ann"))
    assert sidecar(pool.url, env={"OLLAMA_AGENT_TOKEN": key_of("ann")}).http.get("/api/tags").is_success

    (tmp_path / "token").write_text(key_of("ann"))
    locked = sidecar(pool.url, "--token-file", "token", env={"OLLAMA_AGENT_TOKEN": key_of("door")})
    assert locked.http.get("/api/tags").status_code == 401
    assert locked.http.post("/api/chat", json=CHAT, headers=bearer("door")).is_success
    assert "Authorization" not in server.seen[-1].headers

    bare = sidecar(pool.url)
    assert bare.http.get("/api/tags").status_code == 401
    assert bare.http.get(f"/k/{key_of('ann')}/api/tags").is_success


def test_a_key_in_the_path_reaches_the_gateway_that_keeps_chats(fake, serve):
    manifests = endpoint("a", fake()), key("ann")
    front = serve(*manifests, args=["--sessions-url", serve(*manifests, sessions=True).url])
    assert front.http.get(f"/k/{key_of('ann')}/v1/sessions").json()["sessions"] == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--host", "0.0.0.0"], "--allow-anonymous"),
        (["--token-file", "absent"], "--token-file absent"),
        (["--no-sessions"], "leave out --no-sessions"),
        (["--truncate"], "leave out --truncate"),
        (["--max-context", "8192"], "leave out --max-context"),
        (["--forward-to", "corral:11434"], "takes a gateway's address"),
        (["--shutdown-grace", "nan"], "take seconds"),
    ],
)
def test_bad_flags_are_named(args, message, tmp_path):
    command = [COMMANDS / "corral", "serve", "--port", "0", "--forward-to", f"http://127.0.0.1:{free_port()}"]
    with pytest.raises(CommandError, match=message) as failure:
        run([*command, *args], cwd=tmp_path, timeout=30)
    assert message in failure.value.stderr


def test_it_tries_again_only_where_that_is_safe(fake, sidecar):
    port, calls, drops = free_port(), [], [0]

    async def drop(request):
        calls.append(request.path)
        if drops[0]:
            drops[0] -= 1
            request.transport.close()
            await asyncio.Event().wait()

    side = sidecar(f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor() as threads:
        early = threads.submit(side.http.post, "/api/chat", json=CHAT)
        with pytest.raises(TimeoutError):
            early.result(0.5)
        server = fake(port=port, intercept=drop)
        assert lines(early.result())[-1]["done"]

    for path, dropped, status, sent in [
        ("/api/chat", 2, 200, 3),
        ("/api/chat", 9, 503, 3),
        ("/v1/chat", 1, 503, 1),
    ]:
        calls.clear()
        drops[0] = dropped
        assert (side.http.post(path, json=CHAT).status_code, len(calls)) == (status, sent)

    calls.clear()
    server.script = Script(ending="cut", pause=0.05)
    assert "cut its answer short" in lines(side.http.post("/api/chat", json=CHAT))[-1]["error"]
    assert len(calls) == 1


def test_sigterm_lets_a_stream_finish_and_an_idle_client_holds_nothing_up(fake, sidecar):
    gate = threading.Event()
    side = sidecar(fake(script=Script(gate=gate)).url)
    with httpx.Client(trust_env=False) as idle, side.http.stream("POST", "/api/chat", json=CHAT) as reply:
        idle.get(f"{side.url}/api/tags").raise_for_status()
        psutil.Process(side.pid).terminate()
        wait_for(lambda: is_free(side.port), "the port to close")
        gate.set()
        reply.read()
        assert lines(reply)[-1]["done"]
        assert side.wait() == 0


def test_the_probe_passes_only_while_it_listens(sidecar):
    side = sidecar(f"http://127.0.0.1:{free_port()}", env={"PYTHONPROFILEIMPORTTIME": "1"})
    probe = [sys.executable, "-m", "corral_gateway.listening", str(side.port)]
    run(probe)
    imported = {line.rpartition("|")[2].strip() for line in side.log().splitlines()}
    assert "corral_gateway.sidecar" in imported
    assert not imported & {"fastapi", "sqlalchemy", "corral_gateway.scheduling", "jwt"}
    side.stop()
    with pytest.raises(CommandError, match="refused"):
        run(probe)
