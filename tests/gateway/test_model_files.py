"""Uploading files and creating models from them, with faults. tests/e2e/test_cli.py has real servers."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from aiohttp import web

from tests.gateway import raw
from tests.gateway.pools import bearer, endpoint, key, key_of, route, secret
from tests.gateway.test_management import Disk, endpoints, names
from tests.gateway.test_tls import Mounted, https
from tests.lab.certificates import Authority
from tests.lab.corral import Sidecar
from tests.lab.ollama import Ollama
from tests.lab.processes import free_port, wait_for

MIB = 2**20
PIECE = bytes(range(256)) * 4096
BLOBS = "/api/blobs/{digest}"


class File:
    """So many MiB, which are never in memory together."""

    def __init__(self, mib):
        self.mib, self.sent, content = mib, 0, hashlib.sha256()
        for _ in range(mib):
            content.update(PIECE)
        self.digest = f"sha256:{content.hexdigest()}"
        self.path = BLOBS.format(digest=self.digest)

    def __iter__(self):
        for _ in range(self.mib):
            self.sent += 1
            yield PIECE

    def upload(self, front, headers=None):
        return httpx.post(
            front.url + self.path,
            content=iter(self),
            headers=headers,
            trust_env=False,
            verify=False,
            timeout=60,
        )


SMALL = File(2)


def create(pool, model, file=SMALL, **fields):
    body = {"model": model, "files": {"m.gguf": file.digest}, "stream": False, **fields}
    return pool.http.post("/api/create", json=body)


def begin_upload(front):
    """A connection that has sent the first half of SMALL."""
    connection = raw.connect(front.port)
    connection.sendall(raw.head(SMALL.path, 2 * MIB) + PIECE)
    return connection


@pytest.fixture(params=["gateway", "sidecar"])
def front_of(request, tmp_path):
    with ExitStack() as stack:
        yield (
            lambda pool: stack.enter_context(Sidecar(tmp_path, pool.url)) if "car" in request.param else pool
        )


@pytest.fixture
def with_limits(tmp_path):
    """Makes a `corral` command with other values for fixed limits."""

    def write(settings):
        imports = "from corral_gateway import cli, limits"
        command = tmp_path / "corral"
        command.write_text(f"#!{sys.executable}\n{imports}\n{settings}\ncli.app()\n")
        command.chmod(0o755)
        return command

    return write


@pytest.mark.slow
def test_each_call_may_reach_another_gateway_and_a_file_goes_only_where_it_is_missing(fake, serve):
    a, b, has_it = Disk(fake), Disk(fake), Disk(fake)
    has_it.blobs.stored.add(SMALL.digest)
    first, second = (serve(*endpoints(a=a, b=b, c=has_it)) for _ in range(2))
    assert first.http.head(SMALL.path).status_code == 404
    assert SMALL.upload(second).status_code == 201
    assert first.http.head(SMALL.path).status_code == SMALL.upload(first).status_code == 200
    assert [disk.blobs.uploads for disk in (a, b, has_it)] == [1, 1, 0]

    assert create(first, "made", system="Hi").json() == {"status": "success"}
    sent = {"model": "made:latest", "files": {"m.gguf": SMALL.digest}, "system": "Hi", "stream": True}
    assert a.calls == b.calls == has_it.calls == [("/api/create", sent)]
    assert names(first) == {"made:latest"}
    assert first.metric("corral_requests_total", path=BLOBS) == 3
    assert second.metric("corral_requests_total", path=BLOBS, status="201") == 1


def test_files_stay_off_hosted_servers_and_the_model_goes_where_it_could_be_served(fake, serve):
    disks = {name: Disk(fake) for name in ("plain", "chosen", "reserved", "hosted", "remote", "openai")}
    disks["remote"].models.append("theirs:latest")
    pool = serve(
        endpoint("plain", disks["plain"]),
        endpoint("chosen", disks["chosen"], {"gpu": "big"}, routesOnly=True),
        endpoint("reserved", disks["reserved"], routesOnly=True),
        secret("s", "upstream", token="word"),
        endpoint(
            "hosted", disks["hosted"], {"gpu": "big"}, routesOnly=True, auth={"secretRef": {"name": "s"}}
        ),
        endpoint("remote", disks["remote"], auth={"forwardClient": True}),
        endpoint("openai", disks["openai"], protocol="OpenAI"),
        route("chat", {"model": "made", "endpointSelector": {"matchLabels": {"gpu": "big"}}}),
    )
    assert SMALL.upload(pool).status_code == 201
    assert {name for name, disk in disks.items() if disk.blobs.uploads} == {"plain", "chosen", "reserved"}
    assert create(pool, "made").is_success
    assert {name for name, disk in disks.items() if disk.calls} == {"plain", "chosen"}
    assert (create(pool, "theirs").status_code, create(pool, "chat").status_code) == (409, 400)


@pytest.mark.slow
def test_a_file_passes_tls_on_both_sides_and_carries_the_endpoints_credential(fake, serve, tmp_path):
    async def guard(request):
        return None if request.headers.get("Authorization") == "Bearer word" else web.Response(status=401)

    authority, own, file = Authority(), Mounted(tmp_path / "tls"), File(16)
    server = fake(tls=authority.server_context(), intercept=guard)
    access = {"auth": {"secretRef": {"name": "s"}}, "tls": {"caSecretRef": {"name": "s", "key": "ca.crt"}}}
    secrets = secret("s", "upstream", token="word", **{"ca.crt": authority.pem})
    pool = serve(
        secrets, endpoint("a", f"{server.url}/llm/", **access), key("admin", admin="true"), args=own.flags
    )
    env = {"OLLAMA_AGENT_TOKEN": key_of("admin")}
    with Sidecar(tmp_path, https(pool), "--forward-ca", own.ca, env=env) as sidecar:
        assert file.upload(sidecar).status_code == 201
    assert server.blobs.stored == {file.digest}


def test_an_adapter_goes_with_its_base(fake, serve):
    holder, other = Disk(fake, "m"), Disk(fake)
    pool = serve(*endpoints(holder=holder, other=other))
    SMALL.upload(pool).raise_for_status()
    recipe = {"from": "m:latest", "adapters": {"lora.gguf": SMALL.digest}}
    assert create(pool, "tuned", files=None, **recipe).is_success
    assert holder.calls == [("/api/create", {"model": "tuned:latest", "stream": True, **recipe})]
    assert other.calls == []


def test_the_create_names_the_servers_that_missed_the_upload(fake, serve):
    up, late = Disk(fake), Disk(fake)
    earlier = endpoints(up=up, down=f"http://127.0.0.1:{free_port()}")
    pool = serve(*earlier)
    assert SMALL.upload(pool).status_code == 201
    pool.change(*earlier, endpoint("late", late))
    reply = create(pool, "made")
    assert (reply.status_code, up.models, late.calls) == (502, ["made:latest"], [])
    assert "failed on 2 of 3 servers: down/" in reply.text
    assert f"late/127.0.0.1:{late.server.port}: it lacks the file 'm.gguf': upload it again" in reply.text

    up.server.stop()
    late.server.stop()
    assert SMALL.upload(pool).status_code == pool.http.head(SMALL.path).status_code == 503


def test_a_server_that_two_endpoints_have_gets_the_file_and_the_create_once(fake, serve):
    disk = Disk(fake)
    pool = serve(*endpoints(a=disk, b=disk))
    assert SMALL.upload(pool).status_code == 201
    assert create(pool, "x").status_code == 200
    assert (disk.blobs.uploads, [path for path, _ in disk.calls]) == (1, ["/api/create"])
    servers = pool.http.get(f"{pool.admin_url}/status").json()["servers"]
    assert ["x:latest" in server["models"] for server in servers] == [True, True]


def test_bad_input_is_refused_with_its_cause(fake, serve):
    disk = Disk(fake)
    pool = serve(endpoint("a", disk))
    for digest in ("sha256:1", SMALL.digest + "%3Fx", SMALL.digest + "%0A", "md5:" + "0" * 64):
        assert "invalid digest format" in pool.http.post(BLOBS.format(digest=digest)).json()["error"]
        assert create(pool, "x", files={"m.gguf": digest}).status_code == 400
    assert "invalid field 'files'" in create(pool, "x", files={"m.gguf": 1}).text
    assert SMALL.upload(pool, {"Content-Encoding": "gzip"}).status_code == 415
    assert disk.blobs.uploads == 0

    reply = pool.http.post(SMALL.path, content=b"another file")
    assert reply.status_code == 400
    assert "digest mismatch" in reply.text
    assert pool.http.head(SMALL.path).status_code == 404
    assert pool.http.post(File(0).path).status_code == 201

    pool.change(endpoint("a", disk, protocol="OpenAI"))
    for reply in (SMALL.upload(pool), create(pool, "x")):
        assert reply.status_code == 400
        assert "no Ollama server" in reply.text


@pytest.mark.slow
def test_a_large_file_passes_in_little_memory_at_the_pace_of_the_slowest(fake, serve, front_of):
    quick, slow, file = Disk(fake), Disk(fake), File(256)
    pool = serve(*endpoints(quick=quick, slow=slow), args=["--max-body-mib", "1"])
    front = front_of(pool)
    SMALL.upload(front).raise_for_status()
    processes = [psutil.Process(pid) for pid in {pool.pid, front.pid}]
    before, growth = [process.memory_info().rss for process in processes], []

    def measure():
        growth.extend(p.memory_info().rss - rss for p, rss in zip(processes, before, strict=True))
        return file.sent

    slow.blobs.paused = True
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(file.upload, front)
        try:
            wait_for(lambda: slow.blobs.open, "the upload to begin")
            sent = []
            wait_for(
                lambda: sent.append(measure()) or sent[-5:] == [sent[-1]] * 5, "the client to be held up"
            )
            assert sent[-1] < 192  # the kernel's buffers hold some
        finally:
            slow.blobs.paused = False
        wait_for(lambda: measure() and reply.done(), "the reply", 120)
    assert reply.result().status_code == 201
    assert file.digest in quick.blobs.stored & slow.blobs.stored
    assert max(growth) < 32 * MIB
    assert pool.metric("corral_requests_total", path=BLOBS) == 2


@pytest.mark.slow
def test_a_reply_that_comes_before_the_files_end_reaches_the_client(fake, serve, front_of):
    disk, file = Disk(fake), File(32)
    disk.blobs.stored.add(file.digest)
    pool = serve(endpoint("a", disk), key("admin", admin="true"), key("user"))
    front = front_of(pool)
    assert file.upload(front, bearer("admin")).status_code == 200
    assert "needs an admin key" in file.upload(front, bearer("user")).text
    with raw.connect(front.port) as connection:
        connection.sendall(raw.head(f"/k/{key_of('admin')}{file.path}", 32 * MIB))
        assert raw.read_reply(connection) == (200, b"")
    assert pool.metric("corral_requests_total", path=BLOBS) == 3


@pytest.mark.slow
def test_a_client_that_hangs_up_ends_the_upload_on_every_server(fake, serve, front_of):
    a, b = Disk(fake), Disk(fake)
    pool = serve(*endpoints(a=a, b=b))
    with begin_upload(front_of(pool)):
        wait_for(lambda: a.blobs.received == b.blobs.received == MIB, "the first half")
    wait_for(lambda: a.blobs.open == b.blobs.open == 0, "both uploads to end")
    assert not a.blobs.stored | b.blobs.stored
    wait_for(lambda: pool.metric("corral_requests_total", path=BLOBS, status="499"), "the record")
    assert pool.metric("corral_requests_total", path=BLOBS) == 1


def test_servers_that_die_or_fill_up_are_named_and_the_others_get_the_file(fake, serve):
    good, dying, full = Disk(fake), Disk(fake), Disk(fake)
    full.blobs.full = True
    pool = serve(*endpoints(good=good, dying=dying, full=full))
    with begin_upload(pool) as connection:
        wait_for(lambda: dying.blobs.received == MIB, "the first half")
        dying.server.stop()
        connection.sendall(PIECE)
        status, body = raw.read_reply(connection)
    assert status == 502
    assert b"failed on 2 of 3 servers: dying/" in body
    assert b"full/127.0.0.1:%d: no space left on device" % full.server.port in body
    assert good.blobs.stored == {SMALL.digest}

    full.blobs.full = False
    assert SMALL.upload(pool).status_code == 201
    assert (good.blobs.uploads, full.blobs.stored) == (1, {SMALL.digest})


@pytest.mark.slow
def test_a_server_that_stalls_is_dropped_and_the_body_deadline_does_not_apply(fake, serve, with_limits):
    good, stalled, file = Disk(fake), Disk(fake), File(64)
    stalled.blobs.paused = True
    # The limit is for the good server too, which a busy machine can hold up for seconds.
    command = with_limits("limits.UPLOAD_STALL_SECONDS = 10; limits.BODY_SECONDS = 0.1")
    reply = file.upload(serve(*endpoints(good=good, stalled=stalled), command=command))
    cause = f"stalled/127.0.0.1:{stalled.server.port}: it stalled during the upload"
    assert (reply.status_code, reply.json()) == (502, {"error": f"failed on 1 of 2 servers: {cause}"})
    assert good.blobs.stored == {file.digest}


@pytest.mark.slow
def test_a_client_that_stalls_is_told_so(fake, serve, with_limits):
    disk = Disk(fake)
    pool = serve(endpoint("a", disk), command=with_limits("limits.UPLOAD_PAUSE_SECONDS = 0.5"))
    with begin_upload(pool) as connection:
        assert raw.read_reply(connection) == (400, b'{"error":"no more of the file arrived for 0.5 s"}')
    wait_for(lambda: disk.blobs.open == 0, "the upload to end")
    assert not disk.blobs.stored
    assert pool.metric("corral_requests_total", path=BLOBS) == 1


def test_a_real_server_that_cannot_store_the_file_gives_its_cause(serve, tmp_path):
    with Ollama(tmp_path, models=[]) as real:
        psutil.Process(real.pid).rlimit(psutil.RLIMIT_FSIZE, (MIB, MIB))
        reply = File(64).upload(serve(endpoint("a", real)))
    assert "file too large" in reply.text
    assert reply.status_code == 500


def test_the_fake_takes_files_as_ollama_does(fake, tmp_path):
    def replies(server):
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
            calls = [("HEAD", None), ("POST", b"x"), ("POST", PIECE * 2), ("HEAD", None), ("POST", b"x")]
            sent = [http.request(method, SMALL.path, content=body) for method, body in calls]
        return [(reply.status_code, reply.content and reply.json()) for reply in sent]

    with Ollama(tmp_path, models=[]) as real:
        assert replies(fake()) == replies(real)
