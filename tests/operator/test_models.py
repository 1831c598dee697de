"""Declared models, pulled by real Ollama servers from a registry on loopback."""

import json
import time

import httpx
import pytest

from tests.gateway import pools
from tests.lab.fake_ollama import FakeOllama
from tests.lab.models import store
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for
from tests.lab.registry import Registry
from tests.operator.harness import condition, endpoint


@pytest.fixture(scope="module")
def registry():
    with Registry(store()) as registry:
        yield registry


def held(server):
    return {model["name"] for model in httpx.get(f"{server.url}/api/tags", trust_env=False).json()["models"]}


def pulled(status):
    return condition(status, "ModelsPulled")


def test_the_operator_keeps_models_and_explains_a_misspelt_one(pool, registry, tmp_path):
    good, typo = registry.name("smol:latest"), registry.name("smoll:latest")
    server = pool.enter_context(Ollama(tmp_path, models=["minilm"]))
    operator, gateway = pool.start()
    pool.apply(endpoint("gpu", url=server.url, models=[{"name": n, "insecure": True} for n in (typo, good)]))
    status = pool.wait_status(
        "oep", "gpu", lambda s: good in s["models"] and len(s["servers"][0]["pulls"]) == 1, 90
    )
    why = "the registry has no such model or tag; check the spelling"
    assert status["servers"][0]["pulls"] == [{"model": typo, "state": "Failed", "message": why}]
    assert (pulled(status)["reason"], condition(status, "Ready")["status"]) == ("PullFailed", "True")
    assert f"1 of 1 server up; cannot pull {typo} to 127.0.0.1:" in (table := pool.kubectl("get", "oep"))
    assert why in table
    assert pool.chat(gateway, good).status_code == 200

    def noted():
        snapshot = pool.snapshot()
        return snapshot.model_details and snapshot.endpoints[0].models[0].problem and snapshot

    stored = wait_for(noted, "the details and the problem")
    assert {model.name: model.problem for model in stored.endpoints[0].models} == {typo: why, good: ""}
    (details,) = stored.model_details
    assert json.loads(details.entry) in pool.http.get(f"{server.url}/api/tags").json()["models"]
    show = pool.http.post(f"{server.url}/api/show", json={"model": good}).json()
    assert show.pop("tensors")
    assert json.loads(details.show) == show

    # Neither a restart nor further attempts cause a write.
    version = pool.find("oep", "gpu")["metadata"]["resourceVersion"]
    operator.kill()
    attempts = server.log().count('"/api/pull"')
    operator.start()
    wait_for(lambda: server.log().count('"/api/pull"') >= attempts + 2, "two more attempts", 60)
    time.sleep(0.5)
    assert pool.find("oep", "gpu")["metadata"]["resourceVersion"] == version
    assert pool.snapshot() == stored
    assert pool.reasons("gpu").count("PullFailed") == 1
    assert "Cannot pull" not in gateway.log()

    pool.apply(endpoint("gpu", url=server.url, models=[{"name": good, "insecure": True}]))
    pool.kubectl("wait", "--for=condition=ModelsPulled", "oep/gpu", "--timeout=20s")

    # The details outlast the server and the operator together, but not the declaration.
    operator.kill()
    pool.apply(endpoint("gpu", service={"name": "none"}, models=[{"name": good, "insecure": True}]))
    operator.start()
    wait_for(lambda: not pool.snapshot().endpoints[0].servers, "a snapshot with no server")
    assert pool.snapshot().model_details == (details,)
    pool.apply(endpoint("gpu", url=server.url))
    pool.wait_status("oep", "gpu", lambda status: not pulled(status))
    assert not pool.snapshot().model_details
    assert held(server) == {good, "minilm:latest"}


def test_serve_keeps_models_from_a_file(registry, tmp_path):
    name = registry.name("minilm:latest")
    with (
        Ollama(tmp_path, models=[]) as server,
        pools.Pool(tmp_path / "pool", [pools.endpoint("gpu", server, models=[{"name": name}])]) as gateway,
    ):
        wait_for(lambda: "set insecure: true" in gateway.log(), "the advice")
        assert not held(server)
        gateway.change(pools.endpoint("gpu", server, models=[{"name": name, "insecure": True}]))
        wait_for(lambda: gateway.log().count(f"Pulled {name}") == 1, "the pull", 60)
        gateway.http.request("DELETE", f"{server.url}/api/delete", json={"model": name}).raise_for_status()
        wait_for(lambda: gateway.log().count(f"Pulled {name}") == 2, "the second pull", 60)
        assert held(server) == {name}


@pytest.mark.slow
def test_serve_describes_a_declared_model_after_its_last_server_has_gone(tmp_path):
    paths = []

    async def record(request):
        paths.append(request.path)

    def capabilities():
        return gateway.http.post("/api/show", json={"model": "m"}).json().get("capabilities")

    def declaring(server):
        return pools.endpoint("gpu", server, models=[{"name": "m"}])

    with (
        FakeOllama(capabilities={"m:latest": ["vision"]}, intercept=record) as server,
        pools.Pool(tmp_path, [declaring(server)]) as gateway,
    ):
        wait_for(lambda: paths.count("/api/show") >= 2, "the inventory and the puller to ask")
        gateway.change(declaring(FakeOllama()))  # which is never started
        wait_for(lambda: capabilities() == ["vision"], "the kept details")
