"""The seal key, the first API key and key Secrets, against the real API server."""

import copy
import json

import pytest

from corral_pool.sealing import new_seal_key
from corral_pool.snapshot import hash_key
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import wait_for
from tests.operator.harness import chart_rbac, endpoint, route, secret


def test_both_keys_are_made_once_and_never_logged(pool):
    (operator,) = pool.start(gateways=0)
    stored = pool.stored()
    assert [(key.name, key.sha256, key.admin) for key in pool.snapshot().keys] == [
        ("corral-default-key", hash_key(pool.key.encode()), True)
    ]
    operator.stop(60)
    assert operator.returncode == 0

    pool.synced(operator.start())
    assert pool.stored() == stored
    assert pool.secret_data("corral-default-key")["key"].decode() == pool.key
    assert pool.key not in operator.log()
    assert stored["seal-key"].decode() not in operator.log()
    assert "annotations" not in pool.find("secret", "corral-default-key")["metadata"]


def test_a_deleted_or_damaged_snapshot_secret_is_made_again_with_the_same_key(pool):
    pool.start(gateways=0)
    stored = pool.stored()
    for damage in (
        ["delete", "secret", "corral-snapshot"],
        ["patch", "secret", "corral-snapshot", "-p", '{"stringData": {"snapshot": "junk"}}'],
        ["patch", "secret", "corral-snapshot", "-p", '{"stringData": {"seal-key": "short"}}'],
    ):
        pool.kubectl(*damage)
        wait_for(lambda: pool.secret_data("corral-snapshot") == stored, f"a repair after {damage}", 15)


def test_a_seal_key_that_the_user_sets_is_adopted(pool):
    pool.start(gateways=0)
    before, key = pool.stored(), new_seal_key()
    pool.kubectl(
        "patch", "secret", "corral-snapshot", "-p", f'{{"stringData": {{"seal-key": "{key.decode()}"}}}}'
    )
    wait_for(lambda: pool.stored()["snapshot"] != before["snapshot"], "a new seal", 15)
    assert pool.stored()["seal-key"] == key
    assert len(pool.snapshot().keys) == 1


@pytest.mark.parametrize("also_gone", ["secret/corral-snapshot", "configmap/corral-state"])
def test_a_deleted_first_key_stays_deleted(pool, also_gone):
    (operator,) = pool.start(gateways=0)
    operator.kill()
    pool.kubectl("delete", "secret/corral-default-key", also_gone)
    pool.synced(operator.start())
    assert pool.find("secret", "corral-default-key") is None
    assert pool.snapshot().keys == ()
    assert pool.find(*also_gone.split("/"))


@pytest.mark.parametrize("refused", ["secrets", "configmaps"])
def test_a_crash_between_the_first_writes_still_ends_with_a_first_key(pool, refused):
    role = copy.deepcopy(next(found for found in chart_rbac(pool.namespace) if found["kind"] == "Role"))
    next(rule for rule in role["rules"] if refused in rule["resources"])["verbs"].remove("create")
    pool.apply(role)
    operator = pool.operator().start()
    operator.wait_for(lambda: f'cannot create resource "{refused}"' in operator.log(), "the refusal")
    if refused == "secrets":  # the pool runs without its ConfigMap
        assert pool.http.get(f"{operator.admin_url}/readyz").status_code == 503
        assert operator.metric("corral_operator_reconcile_failures_total") > 0
        assert operator.metric("corral_operator_last_sync_timestamp_seconds") == 0
    operator.kill()

    pool.apply(*chart_rbac(pool.namespace))
    pool.synced(operator.start())
    key = pool.secret_data("corral-default-key")["key"]
    assert [found.sha256 for found in pool.snapshot().keys] == [hash_key(key)]


def test_a_bad_key_gets_one_event_even_across_a_restart(pool):
    (operator,) = pool.start(gateways=0)
    pool.apply(secret("team", "api-key", kye="a-value-that-must-not-leak"))
    (event,) = wait_for(lambda: pool.events("team"), "an Event", 15)
    assert event["type"] == "Warning"
    assert "key" in event["message"]
    assert "must-not-leak" not in event["message"] + operator.log()
    wait_for(lambda: "bad-keys" in pool.find("configmap", "corral-state")["data"], "the Event to be noted")

    operator.stop()
    pool.synced(operator.start())
    pool.apply(route("later", "smol"))
    pool.wait_reason("modelroute", "later", "NoGateway")
    assert len(pool.events("team")) == 1

    pool.kubectl("replace", "-f", "-", input=json.dumps(secret("team", "api-key", key="k" * 40)))
    wait_for(lambda: pool.reasons("team")[1:] == ["Accepted"], "an Event for the repair", 15)
    assert "team" in [key.name for key in pool.snapshot().keys]


def test_a_budget_with_no_ledger_gets_an_event_and_its_key_is_refused(pool):
    ollama = pool.enter_context(FakeOllama(models=["smol"]))
    pool.apply(secret("ml", "api-key", team="ml", tokensPerDay="5"), endpoint("gpu", url=ollama.url))
    pool.apply(secret("ann", "api-key", key="key-of-ann", team="ml"))
    gateway = pool.gateway()
    operator = pool.operator(gateway)
    operator.command += ["--no-usage"]
    gateway.command += ["--no-usage"]
    pool.synced(operator.start())
    (event,) = wait_for(lambda: pool.events("ml"), "an Event")
    assert (event["type"], event["reason"]) == ("Warning", "NoLedger")
    assert "usage.enabled" in event["message"]
    pool.mount()
    refused = pool.chat(gateway.start(), "smol", key="key-of-ann")
    assert (refused.status_code, "usage.enabled" in refused.text) == (503, True)


def test_a_deleted_key_is_revoked_while_a_finalizer_holds_its_secret(pool):
    pool.start(gateways=0)
    held = '{"metadata": {"finalizers": ["example.com/backup"]}}'
    pool.kubectl("patch", "secret", "corral-default-key", "-p", held)
    assert len(pool.snapshot().keys) == 1
    pool.kubectl("delete", "secret", "corral-default-key", "--wait=false")
    wait_for(lambda: pool.snapshot().keys == (), "the key to leave the snapshot", 15)
    assert pool.find("secret", "corral-default-key")
