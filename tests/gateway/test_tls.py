"""TLS on the client port and between gateways, with real processes."""

import itertools
import json
import ssl
import threading
import time

import httpx
import pytest
from cryptography.hazmat.primitives import serialization

from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.http.tls import Trust, server_context
from tests.gateway.pools import HELLO, bearer, endpoint, key, lines, route
from tests.lab.certificates import Authority
from tests.lab.corral import COMMANDS, Sidecar
from tests.lab.fake_ollama import Script
from tests.lab.processes import CommandError, run, wait_for

CHAT = {"model": "m", "messages": HELLO}
NAME = "corral.llm.svc"


class Mounted:
    """A TLS Secret as the kubelet lays it out and renews it."""

    def __init__(self, folder, name="127.0.0.1"):
        self.folder, self.name, self.versions = folder, name, itertools.count()
        self.cert, self.key, self.ca = (folder / file for file in ("tls.crt", "tls.key", "ca.crt"))
        self.flags = ("--tls-cert", self.cert, "--tls-key", self.key)
        self.renew()
        for path in (self.cert, self.key, self.ca):
            path.symlink_to(f"..data/{path.name}")

    def renew(self):
        self.authority = Authority()
        version = self.folder / f"..{next(self.versions)}"
        version.mkdir(parents=True)
        self.authority.write(version / "tls.crt", version / "tls.key", self.name)
        (version / "ca.crt").write_text(self.authority.pem)
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")

    def client(self, pool):
        trust = ssl.create_default_context(cadata=self.authority.pem)
        return httpx.Client(base_url=https(pool), verify=trust, trust_env=False, timeout=60)

    def verifies(self, pool):
        with self.client(pool) as client:
            return client.get("/api/version").is_success


def https(pool):
    return f"https://127.0.0.1:{pool.port}"


@pytest.fixture
def secret(tmp_path):
    return Mounted(tmp_path / "tls")


def test_a_renewal_cuts_no_stream_and_a_bad_one_changes_nothing(fake, serve, secret):
    gate = threading.Event()
    pool = serve(endpoint("a", fake(script=Script(tokens=50, gate=gate))), args=secret.flags)
    pool.wait_for(lambda: f"URL: {https(pool)} " in pool.log(), "the banner")
    with pytest.raises(httpx.TransportError):
        pool.http.get("/api/version")
    with secret.client(pool) as old, old.stream("POST", "/api/chat", json=CHAT) as stream:
        frames = stream.iter_lines()
        next(frames)
        secret.renew()
        assert secret.verifies(pool)
        gate.set()
        rest = [json.loads(frame) for frame in frames]
        assert (len(rest), rest[-1]["done"]) == (50, True)

    Authority().write(secret.cert, secret.folder / "another.key")
    assert secret.verifies(pool)
    secret.cert.write_bytes(secret.cert.read_bytes()[:200])
    assert secret.verifies(pool)
    secret.key.resolve().unlink()
    assert secret.verifies(pool)
    assert pool.log().count("Keeping the last good") == pool.log().count("is not the key of") == 1
    secret.renew()
    assert secret.verifies(pool)


def test_a_slow_client_slows_the_server_and_one_that_leaves_ends_the_call(fake, serve, secret):
    server = fake(script=Script(tokens=3000, text=lambda number: "x" * 20_000))
    pool = serve(endpoint("a", server), args=secret.flags)

    def stalled():
        before = server.seen[-1].sent_tokens
        time.sleep(0.5)
        return server.seen[-1].sent_tokens == before

    with secret.client(pool) as client:
        with client.stream("POST", "/api/chat", json=CHAT, headers={"Connection": "close"}) as stream:
            wait_for(stalled, "the stream to stall")
            assert server.seen[0].sent_tokens < 2000
            assert sum(data.count(b"\n") for data in stream.iter_bytes()) == 3001
        with client.stream("POST", "/api/chat", json=CHAT):
            wait_for(stalled, "the stream to stall")
        wait_for(lambda: pool.metric("corral_requests_total", status="499") == 1, "the call to end")


def test_a_large_reply_arrives_whole_after_the_gateway_has_closed(fake, serve, secret):
    server = fake(script=Script(tokens=600, text=lambda number: "x" * 20_000))
    pool = serve(endpoint("a", server), args=secret.flags)
    request = {"json": CHAT | {"stream": False}, "headers": {"Connection": "close"}}
    with secret.client(pool) as client, client.stream("POST", "/api/chat", **request) as reply:
        time.sleep(1)
        assert len(json.loads(reply.read())["message"]["content"]) == 600 * 20_000


def test_an_idle_client_does_not_hold_up_a_shutdown(fake, serve, secret):
    pool = serve(endpoint("a", fake()), args=secret.flags)
    with secret.client(pool) as client:
        assert client.get("/api/version").is_success
        pool.stop(timeout=20)  # TLS itself gives up after 30
        assert pool.returncode == 0


def test_a_sidecar_verifies_the_pool_and_follows_its_ca(fake, serve, secret, tmp_path):
    server, ca = fake(), tmp_path / "ca.crt"
    pool = serve(endpoint("a", server), args=secret.flags)
    ca.write_text(Authority().pem)
    with (
        Sidecar(tmp_path, https(pool), "--forward-ca", ca) as side,
        Sidecar(tmp_path, https(pool)) as with_system_roots,
        httpx.Client(trust_env=False, timeout=60) as http,
    ):
        for each in (side, with_system_roots):
            refused = http.post(f"{each.url}/api/chat", json=CHAT)
            assert (refused.status_code, "see --forward-ca" in refused.text) == (503, True)
        assert not server.seen
        for content in (f"\ufeff# café\n{secret.authority.pem}".replace("\n", "\r\n"), "-----BEGIN CERT"):
            ca.write_bytes(content.encode())
            assert lines(http.post(f"{side.url}/api/chat", json=CHAT))[-1]["done"]


@pytest.mark.parametrize(("name", "status"), [(NAME, 200), ("other.llm.svc", 503)])
def test_the_services_name_is_enough_for_the_hop_to_the_chats(fake, serve, tmp_path, name, status):
    secret, manifests = Mounted(tmp_path / "tls", NAME), (endpoint("a", fake()), key("ann"))
    chats = serve(*manifests, args=secret.flags, sessions=True)
    hop = ("--sessions-url", https(chats), "--forward-ca", secret.ca, "--forward-tls-name", name)
    front = serve(*manifests, args=(*secret.flags, *hop))
    with secret.client(front) as client:
        reply = client.get("/v1/sessions", headers=bearer("ann"), extensions={"sni_hostname": NAME})
    assert (reply.status_code, "mismatch" in reply.text) == (status, status == 503)


def encrypted(pem):
    locked = serialization.BestAvailableEncryption(b"passphrase")
    loaded = serialization.load_pem_private_key(pem, None)
    return loaded.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tls.crt", lambda pem: b"", "tls.crt holds no PEM certificate"),
        ("tls.crt", lambda pem: pem + pem[:200], "tls.crt holds a certificate that is damaged"),
        ("tls.key", lambda pem: pem[:100], "tls.key holds no whole PEM private key"),
        ("tls.key", encrypted, "tls.key is encrypted"),
    ],
)
def test_a_bad_pair_stops_the_start(secret, file, change, message):
    path = secret.folder / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(CommandError, match=message):
        run(
            [COMMANDS / "corral", "serve", "--port", "0", "--forward-to", "http://127.0.0.1:1", *secret.flags]
        )


def test_a_pair_from_windows_loads_and_a_missing_ca_does_not(secret):
    for path in (secret.cert, secret.key):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert server_context(Settings(endpoints=("a",), tls_cert=secret.cert, tls_key=secret.key))
    with pytest.raises(CannotStart, match=r"--forward-ca.*No such file"):
        Trust(secret.folder / "absent")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tls_cert": "c"}, "need each other"),
        ({"forward_ca": "c"}, "need an https:// URL"),
        ({"forward_ca": "c", "sessions_url": "http://chats"}, "need an https:// URL"),
        ({"tls_cert": "c", "tls_key": "k", "sessions_url": "http://chats"}, "in clear text"),
        ({"forward_tls_name": "a:1", "sessions_url": "https://chats"}, "no scheme or port"),
    ],
)
def test_flags_that_would_not_protect_are_refused(fields, message):
    with pytest.raises(CannotStart, match=message):
        Settings(endpoints=("a",), **fields)


def test_an_unread_plain_reply_is_dropped_at_the_idle_timeout(fake, serve, secret):
    server = fake(script=Script(tokens=200, text=lambda _: "x" * 100_000))
    pool = serve(endpoint("a", server), route("chat", "m", timeouts={"idle": "1s"}), args=secret.flags)
    with (
        secret.client(pool) as client,
        client.stream("POST", "/api/chat", json=CHAT | {"model": "chat", "stream": False}),
    ):
        wait_for(lambda: pool.metric("corral_requests_total", status="408"), "the cut", timeout=20)
