"""The chart's own servers: a first answer, scaling and rollouts. The tests share one install, in order."""

import json
import time

import pytest

from tests.cluster.chart_servers import DOWN_AFTER, NAME, HeldStream, assert_whole
from tests.cluster.kube import CHART, PATIENCE
from tests.cluster.pool import URL, chat
from tests.lab.processes import CommandError, wait_for

pytestmark = pytest.mark.timeout(600)

FIRST, SECOND = f"{NAME}-0", f"{NAME}-1"


def test_one_install_on_an_empty_cluster_and_one_call_give_an_answer(servers):
    wait_for(lambda: servers.request("/api/version").ok, "the node to route the Service", PATIENCE)
    *parts, last = servers.request("/api/chat", chat(servers.model)).frames()
    assert "".join(part["message"]["content"] for part in parts).strip()
    assert (last["done"], last["eval_count"]) == (True, 4)
    assert servers.registry.pulls == ["smol-q8"]


def test_with_no_server_the_pool_is_ready_and_passes_helm_test(servers):
    servers.wait_for_pods(0)
    ready = 'jsonpath={.status.conditions[?(@.type=="Ready")].reason}=ScaledToZero'
    servers.namespace.wait(ready, f"ollamaendpoint/{NAME}")
    servers.install()  # `--wait` has to return with no Pod too
    assert "Succeeded" in servers.namespace.helm("test", "corral")
    assert servers.models() == {f"{servers.model}:latest"}
    assert servers.replicas() == 0


@pytest.mark.parametrize("killed", ["operator", "gateway"])
def test_the_pool_grows_to_two_and_shrinks_to_zero_though_a_part_dies_each_way(servers, killed):
    survivor, other = servers.client_gateways()
    victim = other if killed == "gateway" else servers.pods("operator")[0]
    url = servers.url_of(survivor)
    servers.wait_for_pods(0)

    with servers.recording_replicas() as counts:
        first = HeldStream(servers, url, FIRST)
        servers.wait_for_replicas(1)
        servers.kill(victim)
        first.hold()

        # The only slot is taken, so nothing but a second server can answer.
        second = HeldStream(servers, url, SECOND)
        second.hold()

        # One server is now enough, and the second cannot go while its stream is open.
        first.finish()
        wait_for(lambda: servers.draining() == [SECOND], "the second server to drain", PATIENCE)
        servers.kill(victim)
        assert servers.replicas() == 2
        second.finish()
        with servers.load(url) as calls:
            servers.wait_for_pods(1)
            servers.wait_for_answer(calls)

        unneeded = time.monotonic()
        servers.wait_for_replicas(0)
        assert time.monotonic() - unneeded < DOWN_AFTER + 30
        servers.wait_for_pods(0)

    assert counts == [0, 1, 2, 1, 0]
    assert servers.registry.pulls == ["smol-q8"] * 2  # one for each volume
    wait_for(lambda: not servers.draining(), "no server to drain", PATIENCE)


def test_a_rollout_of_two_servers_on_empty_dirs_fails_no_request(servers):
    servers.namespace.kubectl("delete", "statefulset", NAME)  # its kind of volume cannot change
    servers.install(storage={"emptyDir": True}, scale={"min": 2})
    servers.wait_for_pods(2)
    old, pulls = servers.uids(), len(servers.registry.pulls)

    with servers.load(URL) as calls, servers.load(URL):
        calls.wait_for_first_chunk()
        with servers.registry.paused():
            servers.namespace.kubectl("rollout", "restart", f"statefulset/{NAME}")
            wait_for(lambda: len(servers.registry.pulls) > pulls, "the new Pod to pull", PATIENCE)
            assert_whole([servers.wait_for_answer(calls)])
            assert not is_ready(servers, SECOND)
            assert len(old & servers.uids()) == 1
        servers.wait_for_pods(2)
        servers.wait_for_answer(calls)

    assert not old & servers.uids()
    assert len(servers.registry.pulls) == pulls + 2


def is_ready(servers, pod):
    return servers.namespace.get("pod", pod)["status"]["containerStatuses"][0]["ready"]


def test_restarts_of_the_only_server_fail_no_request_even_with_a_misspelt_model(servers):
    good, misspelt = ({"name": name, "insecure": True} for name in (servers.model, f"{servers.model}x"))
    old = servers.uids()
    servers.install(scale={"min": 1, "downAfter": "1s"})
    upgrade = "upgrade", "corral", CHART, "--reset-then-reuse-values"
    servers.namespace.helm(*upgrade, f"--set-json=ollama.models={json.dumps([misspelt, good])}")
    servers.wait_for_pods(1)
    failed = 'jsonpath={.status.conditions[?(@.type=="ModelsPulled")].reason}=PullFailed'
    servers.namespace.wait(failed, f"ollamaendpoint/{NAME}")
    servers.wait_for_tags(lambda tags: len(tags.json()["models"]) == 1, "the gateways to hear of it")
    with pytest.raises(CommandError, match="corral-test"):
        servers.namespace.helm("test", "corral")
    assert "check the spelling" in servers.namespace.kubectl("logs", "corral-test")
    with pytest.raises(CommandError, match="check the spelling"):
        servers.namespace.helm(*upgrade, "--wait", "--timeout=10s")
    assert servers.uids() < old
    assert is_ready(servers, FIRST)

    with servers.load(URL) as calls:
        calls.wait_for_first_chunk()
        servers.namespace.kubectl("delete", "pod", FIRST)
        servers.wait_for_answer(calls)
        assert not is_ready(servers, FIRST)

        unready = servers.uids()
        servers.install(models=[good], podAnnotations={"restart": "now"})
        servers.wait_for_pods(1)
        servers.wait_for_answer(calls)
    assert not unready & servers.uids()


def test_uninstalling_removes_the_servers_and_keeps_their_volumes(servers):
    servers.namespace.helm("uninstall", "corral", "--wait")
    servers.namespace.wait("delete", f"pod/{FIRST}")
    assert servers.namespace.list("statefulsets,ollamaendpoints") == []
    claims = servers.namespace.list("pvc", "--selector=app.kubernetes.io/component=ollama")
    assert {claim["metadata"]["name"] for claim in claims} == {f"data-{FIRST}", f"data-{SECOND}"}
