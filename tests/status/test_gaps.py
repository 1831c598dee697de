"""The servers that lack a model that others have."""

from tests.gateway.pools import endpoint, route
from tests.gateway.test_management import Disk, pull
from tests.lab.processes import wait_for

NO_GPU = {"key": "gpu", "operator": "DoesNotExist"}


def gaps(pool):
    found = pool.http.get(f"{pool.admin_url}/status").json()["gaps"]
    return [
        (gap["model"], [title.partition("/")[0] for title in gap["servers"]], gap["command"]) for gap in found
    ]


def test_a_server_that_was_off_during_a_pull_shows_until_the_pull_is_repeated(fake, serve, status):
    on, off = Disk(fake), Disk(fake)
    off.server.stop()
    pool = serve(endpoint("on", on), endpoint("off", off, optional=True))
    assert f"off/127.0.0.1:{off.server.port}: it is down" in pull(pool, "new").text
    assert gaps(pool) == []

    off.server.start()
    wait_for(lambda: gaps(pool) == [("new:latest", ["off"], "ollama pull new:latest")], "the gap")
    shown = [line.split() for line in status("--admin-url", pool.admin_url).stdout.splitlines()]
    assert ["new:latest", f"off/127.0.0.1:{off.server.port}", "ollama", "pull", "new:latest"] in shown
    assert pull(pool, "new:latest", stream=False).is_success
    assert gaps(pool) == []


def test_each_gap_is_one_that_its_command_mends(fake, serve):
    big = {"gpu": "big"}
    pool = serve(
        endpoint("a", Disk(fake, "m", "shared")),
        endpoint("b", Disk(fake)),
        endpoint("filled", Disk(fake, "large", "private"), big, routesOnly=True),
        endpoint("added", Disk(fake), big, routesOnly=True),
        endpoint("remote", Disk(fake, "theirs"), big, auth={"forwardClient": True}),
        route("chat", {"model": "large", "endpointSelector": {"matchLabels": big}}),
        route("small", {"model": "shared", "endpointSelector": {"matchExpressions": [NO_GPU]}}),
    )
    expected = [
        ("large:latest", ["added"], "ollama pull chat:latest"),
        ("m:latest", ["b"], "ollama pull m:latest"),
        ("shared:latest", ["b"], "ollama pull small:latest"),
    ]
    wait_for(lambda: gaps(pool) == expected, "the gaps")
    for *_, command in expected:
        assert pull(pool, command.split()[-1], stream=False).is_success
    assert gaps(pool) == []
