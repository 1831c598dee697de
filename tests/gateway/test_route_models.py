"""Pulling a route, and deleting a model that a route uses."""

from tests.gateway.pools import endpoint, lines, route
from tests.gateway.test_management import Disk, delete, endpoints, pull
from tests.lab.processes import free_port


def on(gpu, model, **fields):
    return {"model": model, "endpointSelector": {"matchLabels": {"gpu": gpu}}, **fields}


def pulled(disk):
    return [body["model"] for path, body in disk.calls if path == "/api/pull"]


def test_a_pull_of_a_route_fills_the_servers_of_each_backend(fake, serve):
    filled, empty, small, other, openai = Disk(fake, "big"), Disk(fake), Disk(fake), Disk(fake), Disk(fake)
    backends = on("small", "tiny", priority=1), on("big", "big"), on("big", "old", weight=0), "gpt"
    pool = serve(
        endpoint("filled", filled, {"gpu": "big"}),
        endpoint("empty", empty, {"gpu": "big"}, routesOnly=True),
        endpoint("small", small, {"gpu": "small"}),
        endpoint("other", other),
        endpoint("openai", openai, protocol="OpenAI"),
        route("chat", *backends, on("big", "tiny", priority=2), aliases=["talk"]),
    )
    told = lines(pull(pool, "talk"))
    steps = [line["status"] for line in told if "digest" not in line]
    assert steps == ["pulling manifest", "writing manifest"] * 2 + ["success"]
    expected = [["tiny:latest"], ["big:latest", "tiny:latest"], ["tiny:latest"], [], []]
    assert [pulled(disk) for disk in (filled, empty, small, other, openai)] == expected
    assert lines(pull(pool, "chat")) == [{"status": "success"}]


def test_a_route_with_the_name_of_its_model_updates_that_and_fills_the_rest(fake, serve):
    a, b = Disk(fake, "m", "spare"), Disk(fake)
    pool = serve(*endpoints(a=a, b=b), route("m", "m", {"model": "spare", "priority": 1}))
    assert pull(pool, "m", stream=False).is_success
    assert (pulled(a), pulled(b)) == (["m:latest"], ["m:latest", "spare:latest"])


def test_a_failure_names_the_model_and_the_server_and_the_rest_is_pulled(fake, serve):
    holder, small, port = Disk(fake, "big"), Disk(fake), free_port()
    pool = serve(
        endpoint("holder", holder, {"gpu": "big"}),
        endpoint("off", f"http://127.0.0.1:{port}", {"gpu": "big"}),
        endpoint("small", small, {"gpu": "small"}),
        route("chat", on("big", "big"), on("small", "tiny", priority=1)),
        route("nowhere", on("none", "big")),
    )
    reply = pull(pool, "chat", stream=False)
    cause = f"off/127.0.0.1:{port}: it is down (connection refused)"
    assert reply.json() == {"error": f"pulling 'big:latest' failed on 1 of 1 server: {cause}"}
    assert (reply.status_code, small.models) == (502, ["tiny:latest"])
    assert "no Ollama server that could pull" in pull(pool, "nowhere").text


def test_a_model_that_a_route_uses_is_not_deleted(fake, serve):
    disk = Disk(fake, "m", "spare", "tuned", "elsewhere")
    server = endpoint("a", disk)
    routes = route("chat", "m", {"model": "spare", "weight": 0}), route("code", "M:latest")
    others = route("tuned", "tuned"), route("far", on("big", "elsewhere"))
    pool = serve(server, *routes, *others, args=["--allow-delete"])
    for model, users in [
        ("library/m", "ModelRoutes 'chat', 'code'"),
        ("spare", "ModelRoute 'chat'"),
        ("tuned", "ModelRoute 'tuned'"),
    ]:
        reply = delete(pool, model)
        assert reply.status_code == 409
        assert reply.json()["error"].startswith(f"'{model}' is used by the {users}: ")
    assert disk.calls == []
    assert delete(pool, "elsewhere").is_success  # its route does not select this server
    pool.change(server, *others)
    assert delete(pool, "m").is_success
