"""Injection, certificates and the election, with no API server."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from corral_gateway.cli import app
from corral_operator.election import LeaseObserver
from corral_operator.sidecar.certificates import Rotation, issue, valid_certificate
from corral_operator.sidecar.injection import patch_for
from corral_operator.sidecar_settings import SidecarSettings, read_resources
from tests.lab.corral import COMMANDS
from tests.lab.processes import CommandError, Process, free_port, run
from tests.operator.replicas import pod

NOW = datetime(2030, 1, 1, tzinfo=UTC)
OLD, NEW = issue(["a.svc"], NOW), issue(["a.svc"], NOW)
SETTINGS = SidecarSettings(
    pool="llm",
    namespaces=("apps",),
    image="corral",
    pull_policy="Never",
    pull_secrets=("registry",),
    resources={},
    webhook_port=2333,
    webhook_configuration="corral-llm",
)


def test_another_pools_pod_is_left_alone():
    assert patch_for(pod("other", hostNetwork=True), "elsewhere", SETTINGS) == []


def test_a_pull_secret_is_not_added_twice():
    patch = patch_for(pod("llm", imagePullSecrets=[{"name": "registry"}]), "apps", SETTINGS)
    assert [step["path"] for step in patch] == ["/spec/initContainers", "/spec/volumes"]


@pytest.mark.parametrize(("pods_user", "sidecars_user"), [(0, 10001), (1000, None), (None, None)])
def test_the_sidecar_inherits_any_user_but_root(pods_user, sidecars_user):
    patch = patch_for(pod("llm", securityContext={"runAsUser": pods_user}), "apps", SETTINGS)
    assert patch[0]["value"][0]["securityContext"].get("runAsUser") == sidecars_user


@pytest.mark.parametrize(
    "text", ["", "[]", '{"limit": {}}', '{"limits": 1}', '{"limits": {"memory": "1GB"}}']
)
def test_bad_resources_are_refused(text):
    with pytest.raises(ValueError, match="such as"):
        read_resources(text)


def test_a_certificate_is_replaced_when_old_damaged_or_for_another_host():
    assert valid_certificate(OLD.files(), ["a.svc"], NOW + timedelta(days=244)) == OLD
    assert not valid_certificate(OLD.files(), ["a.svc"], NOW + timedelta(days=246))
    assert not valid_certificate(OLD.files(), ["b.svc"], NOW)
    for name, others in NEW.files().items():
        for content in (b"", b"junk", others):
            assert not valid_certificate(OLD.files() | {name: content}, ["a.svc"], NOW)


@given(st.lists(st.tuples(st.integers(0, 1), st.floats(0, 2)), max_size=40))
def test_whatever_a_replica_serves_is_trusted_and_the_old_ca_goes(turns):
    replicas, bundle, now = [Rotation(), Rotation()], OLD.ca, 0.0
    for replica in replicas:
        replica.served = OLD
    for number, pause in [*turns, *[(0, 5), (1, 5)] * 40]:
        now += pause
        bundle = replicas[number].bundle(NEW, bundle, now)
        if replicas[number].trusted(NEW, now):
            replicas[number].served = NEW
        assert all(replica.served.ca in bundle for replica in replicas)
    assert bundle == NEW.ca


def lease(version, holder):
    return {"metadata": {"resourceVersion": version}, "spec": {"holderIdentity": holder}}


@pytest.mark.parametrize("last", [lease("2", "other"), None], ids=["abandoned", "deleted"])
def test_anothers_lease_is_taken_only_after_a_quiet_duration(last):
    observer = LeaseObserver()
    assert not observer.allows("me", lease("1", "other"), 1000)
    assert not observer.allows("me", last, 1014)
    assert not observer.allows("me", last, 1028)
    assert observer.allows("me", last, 1029)


@pytest.mark.parametrize("found", [None, lease("1", ""), lease("1", "me")])
def test_a_new_released_or_own_lease_is_taken_at_once(found):
    assert LeaseObserver().allows("me", found, 0)


def test_the_injected_command_passes_its_probe_among_service_links(tmp_path):
    container = patch_for(pod("llm"), "apps", SETTINGS)[0]["value"][0]
    port = str(free_port())
    (tmp_path / "token").write_text("token")

    def here(words):
        moved = {
            SETTINGS.forward_url: f"http://127.0.0.1:{free_port()}",
            "11434": port,
            container["volumeMounts"][0]["mountPath"]: str(tmp_path),
        }
        for old, new in moved.items():
            words = [word.replace(old, new) for word in words]
        return [COMMANDS / words[0], *words[1:]]

    def probe():
        with suppress(CommandError):
            return run(here(container["startupProbe"]["exec"]["command"])) == ""

    options = get_command(app).commands["serve"].params
    links = {option.envvar: "tcp://127.0.0.1:1" for option in options if option.envvar.endswith("_PORT")}
    assert "CORRAL_PORT" in links
    env = {"CORRAL_HOST": "0.0.0.0"} | links | {each["name"]: each["value"] for each in container["env"]}
    assert not probe()
    with Process(here(container["command"] + container["args"]), tmp_path / "log", env, tmp_path) as sidecar:
        sidecar.wait_for(probe, "the probe", 120)
