"""Changing model stores through the gateway, with servers that fail. tests/e2e/test_cli.py has real ones."""

import asyncio
import json
import socket

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.api.management.progress import MergedProgress
from corral_pool.names import listed_name
from corral_pool.store import Progress
from tests.gateway.pools import bearer, endpoint, key, key_of, lines, route, secret
from tests.lab.processes import free_port, wait_for

DERIVED = "corral-derived/0123456789ab:0123456789abcdef0123"
PROBES = ("/api/version", "/api/tags", "/api/ps", "/api/show", "/v1/models")


class Disk:
    """Gives a fake a model store. `ending` is how a pull or a create ends."""

    def __init__(self, fake, *models, ending="success"):
        self.server = fake(models=[listed_name(model) for model in models], intercept=self._answer)
        self.url, self.models, self.ending = self.server.url, self.server.models, ending
        self.calls, self.credentials, self.open = [], [], 0
        self.blobs = self.server.blobs

    async def _answer(self, request):
        if request.path in PROBES or request.path.startswith("/api/blobs/"):
            return web.json_response({"data": [{"id": "gpt"}]}) if request.path == "/v1/models" else None
        body = json.loads(await request.read() or "{}")
        self.calls.append((request.path, body))
        self.credentials.append(request.headers.get("Authorization"))
        if isinstance(self.ending, int):
            return web.json_response({"error": "scripted failure"}, status=self.ending)
        if request.path == "/api/delete":
            self.models.remove(body["model"])
        elif request.path == "/api/copy":
            self.models.append(body["destination"])
        else:
            self.open += 1
            try:
                return await self._download(request, body["model"])
            finally:
                self.open -= 1
        return web.Response()

    async def _download(self, request, model):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"status":"pulling manifest"}\n')
        await response.write(b'{"status":"pulling 1","digest":"sha256:1","total":100,"completed":10}\n')
        if self.ending == "success":
            self.models.append(model)
            await response.write(b'{"status":"pulling 1","digest":"sha256:1","total":100,"completed":100}\n')
            await response.write(b'{"status":"writing manifest"}\n{"status":"success"}\n')
        elif self.ending == "hang":
            await asyncio.Event().wait()
        else:
            await response.write(self.ending)
        return response


def endpoints(**servers):
    return [endpoint(name, server) for name, server in servers.items()]


def pull(pool, model, headers=None, **fields):
    return pool.http.post("/api/pull", json={"model": model, **fields}, headers=headers)


def create(pool, model, base, headers=None, **fields):
    return pool.http.post("/api/create", json={"model": model, "from": base, **fields}, headers=headers)


def copy(pool, source, destination, headers=None):
    return pool.http.post("/api/copy", json={"source": source, "destination": destination}, headers=headers)


def delete(pool, model, headers=None):
    return pool.http.request("DELETE", "/api/delete", json={"model": "", "name": model}, headers=headers)


def names(pool):
    return {model["name"] for model in pool.http.get("/api/tags").json()["models"]}


def test_each_change_shows_in_the_very_next_request(fake, serve):
    a, b = Disk(fake, "m"), Disk(fake)
    pool = serve(*endpoints(a=a, b=b), args=["--allow-delete"])
    response = pull(pool, "new")
    assert response.headers["content-type"] == "application/x-ndjson"
    steps = [line["status"] for line in lines(response) if "digest" not in line]
    assert steps == ["pulling manifest", "writing manifest", "success"]
    assert names(pool) == {"m:latest", "new:latest"}
    assert b.models == ["new:latest"]

    response = copy(pool, "M", "twin")
    assert (response.status_code, response.content) == (200, b"")
    assert "twin:latest" in names(pool)
    assert create(pool, "made", "m", system="Hi", stream=False).json() == {"status": "success"}
    assert a.calls[-1][1] == {"model": "made:latest", "from": "m:latest", "system": "Hi", "stream": True}
    assert b.models == ["new:latest"]

    b.models.append("twin:latest")  # behind the gateway's back
    assert delete(pool, "twin").status_code == delete(pool, "new").status_code == 200
    assert names(pool) == {"m:latest", "made:latest"}
    assert b.models == []
    response = delete(pool, "new")
    assert (response.status_code, response.json()) == (404, {"error": "model 'new' not found"})


def test_an_error_names_each_server_that_failed(fake, serve):
    endings = {
        "good": "success",
        "full": b'{"error":"no space left"}\n',
        "early": b"",
        "html": b"<html>\n",
        "endless": b"x" * 2**21,
        "locked": 401,
        "moved": 307,
    }
    disks = {name: Disk(fake, ending=ending) for name, ending in endings.items()}
    pool = serve(*endpoints(**disks, down=f"http://127.0.0.1:{free_port()}"))
    *progress, last = lines(pull(pool, "new"))
    assert {"status": "success"} not in progress
    count, _, causes = last["error"].partition(": ")
    assert count == "failed on 7 of 8 servers"
    assert {cause.partition("/")[0]: cause.partition(": ")[2] for cause in causes.split("; ")} == {
        "full": "no space left",
        "early": "its answer ended early",
        "html": "the answer to /api/pull is not what Ollama sends",
        "endless": "a line of its answer is longer than 1 MiB",
        "locked": "it refused the gateway with 401",
        "moved": "scripted failure",
        "down": "it is down (connection refused)",
    }
    assert names(pool) == {"new:latest"}
    response = pull(pool, "new", stream=False)
    assert (response.status_code, response.json()) == (502, last)


def test_a_server_that_is_down_and_may_hold_the_model_fails_a_delete(fake, serve):
    up, holder, other = Disk(fake, "m"), Disk(fake, "m"), Disk(fake, "x")
    unseen = f"http://127.0.0.1:{free_port()}"
    pool = serve(*endpoints(up=up, holder=holder, other=other, unseen=unseen), args=["--allow-delete"])
    holder.server.stop()
    other.server.stop()
    response = delete(pool, "m")
    assert response.status_code == 502
    assert [name for name in ("up", "holder", "other", "unseen") if f" {name}/" in response.text] == [
        "holder",
        "unseen",
    ]
    assert up.models == []


@pytest.mark.slow
def test_a_client_that_leaves_or_a_host_that_freezes_ends_the_calls(fake, serve):
    a, b = Disk(fake, ending="hang"), Disk(fake, ending="hang")
    pool = serve(*endpoints(a=a, b=b))
    for stream in (b"true", b"false"):
        body = b'{"model":"new","stream":%s}' % stream
        with socket.create_connection(("127.0.0.1", pool.port)) as connection:
            head = b"POST /api/pull HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
            connection.sendall(head + body)
            wait_for(lambda: a.open == b.open == 1, "both pulls to begin")
        wait_for(lambda: a.open == b.open == 0, "both pulls to end")

    a.ending = "success"
    with pool.http.stream("POST", "/api/pull", json={"model": "new"}) as response:
        wait_for(lambda: b.open, "the pull to begin")
        b.server.frozen = True
        response.read()
    assert lines(response)[-1]["error"].startswith("failed on 1 of 2 servers: b/")


def test_a_pull_goes_where_the_model_could_be_served(fake, serve):
    disks = {name: Disk(fake) for name in ("plain", "chosen", "reserved", "remote", "openai")}
    disks["holding"] = Disk(fake, "big")
    pool = serve(
        endpoint("plain", disks["plain"]),
        endpoint("chosen", disks["chosen"], {"gpu": "big"}, routesOnly=True),
        endpoint("reserved", disks["reserved"], routesOnly=True),
        endpoint("holding", disks["holding"], routesOnly=True),
        endpoint("remote", disks["remote"], auth={"forwardClient": True}),
        endpoint("openai", disks["openai"], protocol="OpenAI"),
        route("chat", {"model": "big", "endpointSelector": {"matchLabels": {"gpu": "big"}}}),
        args=["--allow-delete"],
    )

    def reached(model):
        assert pull(pool, model, stream=False).json() == {"status": "success"}
        called = {name for name, disk in disks.items() if disk.calls}
        for disk in disks.values():
            disk.calls.clear()
        return called

    assert reached("small") == {"plain"}
    assert reached("chat") == {"chosen"}
    assert disks["chosen"].models == ["big:latest"]
    assert reached("chat") == reached("gpt") == set()
    assert reached("big") == {"plain", "chosen", "holding"}
    assert "OpenAI-style" in delete(pool, "gpt").json()["error"]


def test_only_a_remote_gets_the_clients_credential(fake, serve):
    own, remote = Disk(fake, "m"), Disk(fake, "m")
    pool = serve(
        endpoint("own", own),
        endpoint("remote", remote, auth={"forwardClient": True}),
        key("admin", admin="true"),
    )
    assert pull(pool, "m", {"x-api-key": key_of("admin"), "Authorization": "Bearer theirs"}).is_success
    assert pull(pool, "m", bearer("admin")).is_success
    assert (own.credentials, remote.credentials) == ([None, None], ["Bearer theirs", None])


def test_names_that_are_not_the_clients_to_change(fake, serve):
    a, b = Disk(fake, "m", "tuned", DERIVED), Disk(fake, "old")
    on_a = {"model": "m", "endpointSelector": {"matchLabels": {"name": "a"}}}
    a.server.loaded = [DERIVED]  # or the gateway would delete it
    routes = route("chat", on_a, aliases=["talk"]), route("tuned", "tuned")
    pool = serve(endpoint("a", a, {"name": "a"}), endpoint("b", b), *routes, args=["--allow-delete"])
    for name in ("chat", "library/TALK:latest"):
        assert lines(pull(pool, name)) == [{"status": "success"}]
        for response in (delete(pool, name), copy(pool, name, "x"), copy(pool, "m", name)):
            assert response.status_code == 400
            assert "ModelRoute 'chat'" in response.text
    for name in (DERIVED, f"registry.ollama.ai/{DERIVED.upper()}"):
        for response in (
            pull(pool, name),
            delete(pool, name),
            copy(pool, name, "x"),
            create(pool, "x", name),
        ):
            assert response.status_code == 404
        assert copy(pool, "m", name).status_code == create(pool, name, "m").status_code == 400
    for response in (copy(pool, "m", "old"), create(pool, "old", "m")):
        assert response.status_code == 409
        assert "would stay on b/" in response.text
    for response in (pull(pool, "a b"), pull(pool, 5), copy(pool, "m", ""), create(pool, "x", "")):
        assert response.status_code == 400
    assert a.calls == b.calls == []
    assert pull(pool, "tuned").is_success  # its route runs the model of that name
    assert "tuned:latest" in b.models


def test_an_admin_key_stays_within_its_models(fake, serve):
    disk = Disk(fake, "secret", "team-a")
    pool = serve(endpoint("a", disk), key("lead", admin="true", models="team-*"), args=["--allow-delete"])
    pool.http.headers.update(bearer("lead"))
    for act in (pull, delete, lambda p, name: copy(p, name, "team-b"), lambda p, n: create(p, "team-b", n)):
        hidden, absent = act(pool, "secret"), act(pool, "absent")
        assert hidden.status_code == absent.status_code == 404
        assert hidden.text == absent.text.replace("absent", "secret")
    assert copy(pool, "team-a", "secret").status_code == create(pool, "secret", "team-a").status_code == 403
    assert disk.calls == []

    pool.http.post("/api/pull", content='{"model":"secret","MODEL":"team-c","name":"secret","Insecure":true}')
    pool.http.post("/api/create", content='{"Name":"team-d","from":"secret","From":"team-a"}')
    assert [body for _, body in disk.calls] == [
        {"model": "team-c:latest", "insecure": True, "stream": True},
        {"model": "team-d:latest", "from": "team-a:latest", "stream": True},
    ]


def test_a_pull_with_no_admin_key_succeeds_for_what_is_served_and_reaches_no_server(fake, serve):
    disk = Disk(fake, "m", "secret")
    routes = route("chat", "m", aliases=["talk", "claude-*"]), route("empty", "absent")
    user = key("user", models="m, chat, talk, claude-*, empty, new")
    pool = serve(endpoint("a", disk), *routes, user, args=["--allow-anonymous"])
    assert pull(pool, "m").is_success
    disk.server.frozen = True  # a pull that waited for a probe would find the server down
    for name in ("m", "M:latest", "chat", "talk", "claude-opus-4"):
        streamed, plain = pull(pool, name, bearer("user")), pull(pool, name, bearer("user"), stream=False)
        assert streamed.headers["content-type"] == "application/x-ndjson"
        assert lines(streamed) == [plain.json()] == [{"status": "success"}]
    refusals = [pull(pool, name, bearer("user")) for name in ("new", "empty", "secret", "absent")]
    assert {(reply.status_code, reply.text) for reply in refusals} == {(403, refusals[0].text)}
    assert "needs an admin key" in refusals[0].text
    disk.server.frozen = False
    assert disk.calls == []


def test_an_admin_pulls_a_name_that_a_wildcard_matches(fake, serve):
    disk = Disk(fake, "m")
    pool = serve(endpoint("a", disk), route("chat", "m", aliases=["gpt-*"]))
    assert pull(pool, "gpt-oss").is_success
    assert names(pool) == {"m:latest", "chat:latest", "gpt-oss:latest"}


def test_a_pull_carries_the_endpoints_credential(fake, serve):
    disk = Disk(fake)
    auth = {"secretRef": {"name": "s"}, "scheme": "Basic"}
    pool = serve(secret("s", "upstream", token="me:word"), endpoint("a", disk, auth=auth))
    assert pull(pool, "new", {"Authorization": "Bearer mine"}).is_success
    assert disk.credentials == ["Basic bWU6d29yZA=="]


def test_refusals_come_before_the_body_and_reach_no_server(fake, serve):
    disk = Disk(fake, "m")
    pool = serve(endpoint("a", disk), key("admin", admin="true"), key("user"), args=["--allow-anonymous"])

    def status_with_no_body_sent(request, caller):
        credential = f"x-api-key: {key_of(caller)}\r\n" if caller else ""
        with socket.create_connection(("127.0.0.1", pool.port), timeout=30) as connection:
            head = f"{request} HTTP/1.1\r\nHost: localhost\r\n{credential}Content-Length: 99\r\n\r\n"
            connection.sendall(head.encode())
            return int(connection.recv(4096).split()[1])

    blobs = ["POST /api/blobs/sha256:1", "HEAD /api/blobs/sha256:1"]
    for request in [
        "POST /api/create",
        "POST /api/copy",
        "DELETE /api/delete",
        "POST /api/push",
        *blobs,
    ]:
        assert status_with_no_body_sent(request, "user") == status_with_no_body_sent(request, None) == 403
    assert status_with_no_body_sent("DELETE /api/delete", "admin") == 403
    assert "--allow-delete" in delete(pool, "m", bearer("admin")).text
    assert status_with_no_body_sent("POST /api/push", "admin") == 501
    for request in blobs:
        assert status_with_no_body_sent(request, "admin") == 400
    for field in ("files", "Adapters"):
        assert create(pool, "x", "m", bearer("admin"), **{field: {"a.gguf": "sha256:1"}}).status_code == 400
    for request in (
        "POST /api/me",
        "POST /api/signout",
        "DELETE /api/user/keys/abc",
        "POST /api/experimental/web_search",
        "POST /api/experimental/web_fetch",
        "GET /api/experimental/model-recommendations",
        "GET /api/unknown",
    ):
        assert status_with_no_body_sent(request, "admin") == 404
    assert disk.calls == []


PULL = [
    Progress("pulling manifest"),
    *(Progress("pulling", digest, 90, completed) for digest in "12" for completed in (0, 40, 90)),
    Progress("verifying sha256 digest"),
    Progress("writing manifest"),
]


@given(st.lists(st.integers(0, len(PULL)), max_size=3), st.randoms(use_true_random=False))
def test_merged_progress_reads_as_one_pull_in_any_order(lengths, random):
    """One server succeeds. The others fail after some of the lines."""
    left = {server: PULL[:length] for server, length in enumerate([len(PULL), *lengths])}
    merged, told = MergedProgress(left), []
    while left:
        server = random.choice(list(left))
        if left[server]:
            told += merged.update(server, left[server].pop(0))
        else:
            del left[server]
            told += merged.finish(server, succeeded=server == 0)
    assert told[0] == PULL[0]
    assert [line for line in told if not line.digest] == [line for line in PULL if not line.digest]
    for digest in "12":
        bar = [line.completed for line in told if line.digest == digest]
        assert bar == sorted(set(bar))
        assert bar[-1] == 90
    assert all(line.total == 90 for line in told if line.digest)
