"""Selectors, digests, private CAs and a key's models, from the API server to a gateway and back."""

from tests.lab.certificates import Authority
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import wait_for
from tests.operator.harness import condition, endpoint, resource, route, secret


def test_labels_steer_a_route_and_differing_digests_show(pool):
    _, gateway = pool.start()
    a, b = (pool.enter_context(FakeOllama(digests={"m:latest": digit * 64})) for digit in "12")
    backend = {"model": "m", "endpointSelector": {"matchLabels": {"tier": "gpu"}}}
    pool.apply(
        endpoint("a", url=a.url),
        endpoint("b", url=b.url),
        route("all", "m"),
        resource(
            "ModelRoute", "gpu", {"backends": [backend], "options": {"num_ctx": 8192}, "keepAlive": "1m"}
        ),
    )
    for kind, name in (("oep", "a"), ("oep", "b"), ("mroute", "all")):
        pool.wait_status(kind, name, lambda status: status["mixedDigests"] == ["m:latest"])
    pool.wait_reason("mroute", "gpu", "ModelNotFound")

    pool.kubectl("label", "oep", "b", "tier=gpu")
    assert pool.wait_reason("mroute", "gpu")["mixedDigests"] == []
    assert pool.chat(gateway, "gpu").headers["x-corral-endpoint"].startswith("b")
    assert (b.seen[-1].body["options"]["num_ctx"], b.seen[-1].body["keep_alive"]) == (8192, 60)

    pool.apply(secret("narrow", "api-key", key="narrow-key", models="g*"))
    wait_for(lambda: pool.tags(gateway, "narrow-key").is_success, "the new key")
    assert [model["name"] for model in pool.tags(gateway, "narrow-key").json()["models"]] == ["gpu:latest"]


def test_a_server_is_not_called_until_its_ca_is_sound(pool):
    _, gateway = pool.start()
    authority, calls = Authority(), []

    async def count(request):
        calls.append(request.path)

    server = pool.enter_context(FakeOllama(tls=authority.server_context(), intercept=count))
    pool.apply(
        secret("ca", "upstream", **{"ca.crt": authority.pem[:200]}),
        endpoint("private", url=server.url, tls={"caSecretRef": {"name": "ca"}}),
    )
    status = pool.wait_reason("oep", "private", "InvalidSecret")
    assert (condition(status, "ResolvedRefs")["status"], status["readyServers"], calls) == (
        "False",
        "0/0",
        [],
    )

    pool.apply(secret("ca", "upstream", **{"ca.crt": authority.pem}))
    pool.wait_reason("oep", "private")
    assert pool.chat(gateway, "m").is_success
    assert "/api/chat" in calls
