"""Damage and outages, with a real API server, operator and gateway, while a client keeps chatting."""

import base64
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from corral_operator import watching
from tests.lab.fake_ollama import FakeOllama
from tests.lab.kube import ApiServer
from tests.lab.processes import wait_for
from tests.operator.harness import Pool, condition, endpoint, route, secret

TEAM_KEY = "k" * 40


@pytest.fixture
def fake():
    with FakeOllama(loaded=["m:latest"]) as fake:
        yield fake


def serve(pool, fake, **spec):
    pool.apply(endpoint("gpu", url=fake.url, **spec), route("chat", "m"))
    pool.apply(secret("team", "api-key", key=TEAM_KEY))
    operator, gateway = pool.start()
    pool.wait_reason("modelroute", "chat")
    return operator, gateway


@contextmanager
def chatting(pool, gateway):
    """Fails unless every chat made during the block was answered."""
    done = threading.Event()

    def chat():
        statuses = [pool.chat(gateway, "chat").status_code]
        while not done.wait(0.1):
            statuses.append(pool.chat(gateway, "chat").status_code)
        return [*statuses, pool.chat(gateway, "chat").status_code]

    with ThreadPoolExecutor(1) as threads:
        statuses = threads.submit(chat)
        try:
            yield
        finally:
            done.set()
    assert set(statuses.result()) == {200}


def served(pool, gateway, name):
    wait_for(lambda: f"{name}:latest" in pool.names(gateway), f"{name} to be served", 20)


def revoked(pool, gateway):
    wait_for(lambda: pool.tags(gateway, TEAM_KEY).status_code == 401, "the key to be revoked", 20)


def patch_snapshot(pool, patch):
    pool.kubectl("patch", "secret", "corral-snapshot", "--type=merge", "-p", json.dumps(patch))


def test_a_deleted_snapshot_or_seal_key_comes_back(pool, fake):
    operator, gateway = serve(pool, fake)
    stored = pool.stored()
    with chatting(pool, gateway):
        pool.kubectl("delete", "secret", "corral-snapshot")
        wait_for(lambda: pool.secret_data("corral-snapshot") == stored, "the Secret", 20)
        patch_snapshot(pool, {"data": {"seal-key": None}})
        wait_for(lambda: pool.secret_data("corral-snapshot") == stored, "the seal key", 20)

        # With nobody to remember the key, there is a new one, and the kubelet brings it.
        operator.kill()
        patch_snapshot(pool, {"data": {"seal-key": None}})
        pool.synced(operator.start())
        assert pool.stored()["seal-key"] != stored["seal-key"]
        pool.mount()
        pool.apply(route("later", "m"))
        served(pool, gateway, "later")


def test_a_changed_upstream_secret_is_used(pool, fake):
    pool.apply(secret("token", "upstream", token="first"))
    _, gateway = serve(pool, fake, auth={"secretRef": {"name": "token", "key": "token"}})
    with chatting(pool, gateway):
        wait_for(lambda: fake.seen, "a chat")
        assert fake.seen[-1].headers["Authorization"] == "Bearer first"
        pool.apply(secret("token", "upstream", token="second"))
        wait_for(lambda: fake.seen[-1].headers["Authorization"] == "Bearer second", "the new token", 20)


def test_a_snapshot_that_is_too_large_holds_back_only_what_changed(pool, fake):
    operator, gateway = serve(pool, fake)
    noise = random.Random(0)  # which does not compress
    names = [f"big-{number}" for number in range(50)]
    prompts = {name: base64.b64encode(noise.randbytes(24_000)).decode() for name in names}
    big = [route(name, "m", agent={"systemPrompt": prompt}) for name, prompt in prompts.items()]
    with chatting(pool, gateway):
        operator.kill()  # so that they come as one change, to an operator that has only the Secret
        pool.kubectl(
            "create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": big})
        )
        pool.synced(operator.start())
        status = pool.wait_reason("modelroute", "big-0", "SnapshotTooLarge")
        assert condition(status, "Programmed")["status"] == "False"
        assert condition(pool.status("modelroute", "chat"), "Ready")["status"] == "True"

        pool.kubectl("delete", "secret", "team")
        revoked(pool, gateway)
        assert [key.name for key in pool.snapshot().keys] == ["corral-default-key"]
        assert [found.name for found in pool.snapshot().routes] == ["chat"]
        assert (pool.reasons("corral-snapshot"), pool.reasons("big-0")) == (["SnapshotTooLarge"], [])

        pool.kubectl("delete", "modelroute", "--wait=false", *names[1:])
        pool.wait_reason("modelroute", "big-0")
        served(pool, gateway, "big-0")
        wait_for(lambda: pool.reasons("corral-snapshot") == ["SnapshotTooLarge", "Stored"], "the Events")


def test_a_refused_store_stops_neither_a_revocation_nor_a_new_gateway(pool, fake):
    _, gateway = serve(pool, fake)
    with chatting(pool, gateway):
        patch_snapshot(pool, {"immutable": True})
        pool.apply(route("later", "m"))
        status = pool.wait_reason("modelroute", "later", "StoreRefused")
        assert "immutable" in condition(status, "Programmed")["message"]
        pool.kubectl("delete", "secret", "team")
        revoked(pool, gateway)

    gateway.kill()
    (pool.workdir / "snapshot").unlink()
    served(pool, gateway.start(), "chat")
    assert pool.tags(gateway, TEAM_KEY).status_code == 401
    assert "later:latest" not in pool.names(gateway)
    assert pool.reasons("corral-snapshot") == ["StoreRefused"]

    with chatting(pool, gateway):
        pool.kubectl("delete", "secret", "corral-snapshot")
        served(pool, gateway, "later")
        pool.wait_reason("modelroute", "later")


def test_a_refused_state_write_holds_up_nothing_and_repeats_no_event(pool, fake):
    _, gateway = serve(pool, fake)
    pool.kubectl("patch", "configmap", "corral-state", "-p", '{"immutable": true}')
    pool.apply(secret("bad", "api-key", kye="value"))
    wait_for(lambda: pool.events("corral-state"), "an Event", 20)
    for name in ("second", "third"):
        pool.apply(route(name, "m"))
        served(pool, gateway, name)
    assert len(pool.events("bad")) == 1
    assert pool.reasons("corral-state") == ["StoreRefused"]

    pool.kubectl("delete", "configmap", "corral-state")
    pool.apply(route("fourth", "m"))
    served(pool, gateway, "fourth")
    # The operator writes its state after it has begun to push.
    wait_for(
        lambda: "bad-keys" in (pool.find("configmap", "corral-state") or {}).get("data", {}), "the state"
    )


def test_watches_resume_after_an_outage_that_expires_them(tmp_path, fake):
    with ApiServer(tmp_path) as apiserver, Pool(apiserver, "default", tmp_path) as pool:
        apiserver.install_crds()
        operator, gateway = serve(pool, fake)
        with chatting(pool, gateway):
            seen = pool.find("secret", "corral-snapshot")["metadata"]["resourceVersion"]
            # A new API server's history starts at the last write, which no watch of ours has seen.
            pool.kubectl("create", "configmap", "unwatched")
            apiserver.stop()
            operator.wait_for(lambda: "will retry" in operator.log(), "the watches to break")
            apiserver.start()
            resume = f"/api/v1/namespaces/default/secrets?watch=1&timeoutSeconds=5&resourceVersion={seen}"
            wait_for(lambda: "Expired" in apiserver.kubectl("get", "--raw", resume), "watches to expire")
            pool.kubectl("delete", "secret", "team")
            revoked(pool, gateway)
            for name in ("second", "third"):
                pool.apply(route(name, "m"))
                served(pool, gateway, name)
        assert operator.running


def test_kopf_never_gives_up_or_waits_long():
    steps = list(itertools.islice(watching._kopf_settings().networking.error_backoffs, 10_000))
    assert len(steps) == 10_000
    assert max(steps) <= 5
