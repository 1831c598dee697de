"""The log line of each pull, create, copy and delete."""

import json
import re
import signal

import psutil

from tests.gateway import raw
from tests.gateway.pools import bearer, key, key_of
from tests.gateway.test_management import Disk, copy, create, delete, endpoints, pull
from tests.lab.processes import wait_for

KEYS = (key("boss", admin="true", userHeader="X-User"), key("app"))
FLAGS = ("--no-request-log", "--allow-delete")
BOSS = bearer("boss") | {"X-User": "ann"}


def changes(pool):
    return [json.loads(line) for line in re.findall(r"^\S+ \S+ INFO Model change: (.*)", pool.log(), re.M)]


def summary(line):
    changed = {
        model: sorted(title.partition("/")[0] for title in titles)
        for model, titles in line["changed"].items()
    }
    return *(line[name] for name in ("action", "model", "source", "outcome", "status")), changed


def test_each_change_leaves_one_line_whether_it_is_made_refused_or_failed(fake, serve):
    a, b = Disk(fake, "m"), Disk(fake, "m")
    pool = serve(*endpoints(a=a, b=b), *KEYS, args=FLAGS)
    replies = [
        pull(pool, "new", BOSS),
        create(pool, "mine", "new", BOSS),
        copy(pool, "mine", "spare", BOSS),
        delete(pool, "spare", BOSS),
        delete(pool, "spare", BOSS),
        pull(pool, "m", bearer("app")),
        pull(pool, "other", bearer("app")),
        delete(pool, "m", bearer("app")),
        delete(pool, "m", bearer("nobody")),
    ]
    pool.http.get("/api/pull", headers=BOSS)
    pool.http.get("/api/tags", headers=BOSS)
    b.ending = b'{"error":"the words of a server"}\n'
    replies.append(pull(pool, "half", BOSS))

    logged = changes(pool)
    assert [summary(line) for line in logged] == [
        ("pull", "new", "", "done", 200, {"new": ["a", "b"]}),
        ("create", "mine", "new", "done", 200, {"mine": ["a", "b"]}),
        ("copy", "spare", "mine", "done", 200, {"spare": ["a", "b"]}),
        ("delete", "spare", "", "done", 200, {"spare": ["a", "b"]}),
        ("delete", "spare", "", "refused", 404, {}),
        ("pull", "m", "", "done", 200, {}),
        ("pull", "other", "", "refused", 403, {}),
        ("delete", "", "", "refused", 403, {}),
        ("delete", "", "", "refused", 401, {}),
        ("pull", "half", "", "failed", 502, {"half": ["a"]}),
    ]
    boss, app = ("boss", "ann"), ("app", "")
    assert [(line["caller"], line["user"]) for line in logged] == [*[boss] * 5, *[app] * 3, ("", ""), boss]
    assert [line["id"] for line in logged] == [reply.headers["x-request-id"] for reply in replies]
    assert "the words of a server" not in pool.log()
    assert pool.metric("corral_requests_total") == len(replies) + 2


def test_a_clients_text_stays_text_and_a_key_stays_out(fake, serve):
    pool = serve(*endpoints(a=Disk(fake, "m")), *KEYS, args=FLAGS)
    forged = 'x"}\n2027-01-01 00:00:00,000 INFO Model change: {}\r\x1b[2J\x7f\u2028%s'
    user = '", "caller": "app\u0085'
    copy(pool, forged, "y" * 100_000, bearer("boss") | {"X-User": user.encode()})
    pool.http.request("DELETE", f"/k/{key_of('boss')}/api/delete", json={"model": key_of("boss")})

    first, second = changes(pool)
    assert (first["source"], first["model"]) == (forged, "y" * 512 + "...")
    assert (first["caller"], first["user"]) == ("boss", user)
    assert all(line.isprintable() for line in pool.log().split("\n"))
    assert (second["caller"], second["status"]) == ("boss", 404)
    assert key_of("boss") not in pool.log()


def test_a_change_that_its_client_or_the_gateway_abandons_is_logged(fake, serve):
    disk = Disk(fake, ending="hang")
    pool = serve(*endpoints(a=disk), *KEYS, args=(*FLAGS, "--shutdown-grace", "0.2"))
    with raw.send(pool.port, "/api/pull", {"model": "left"}, BOSS):
        wait_for(lambda: disk.open, "the pull to begin")
    wait_for(lambda: changes(pool) and not disk.open, "the pull to end")
    with raw.send(pool.port, "/api/pull", {"model": "cut"}, BOSS):
        wait_for(lambda: disk.open, "the pull to begin")
        psutil.Process(pool.pid).send_signal(signal.SIGTERM)
        pool.wait(60)
    assert [summary(line) for line in changes(pool)] == [
        ("pull", "left", "", "abandoned", 499, {}),
        ("pull", "cut", "", "abandoned", 503, {}),
    ]
