"""Sidecars, declared models, and upkeep at noon. The tests share one site, which is slow to set up."""

import json
import os
import signal
import time
from contextlib import contextmanager, suppress

import pytest

from tests.cluster import manifests
from tests.cluster.client import DetachedCall
from tests.cluster.kube import PATIENCE
from tests.cluster.load import EMBED, open_stream, short_calls
from tests.cluster.node.layout import API_PID, API_STOPPED
from tests.cluster.pool import LOCALHOST, URL, chat
from tests.lab.processes import CommandError, run, wait_for

pytestmark = pytest.mark.timeout(900)  # on a busy machine, a rollout and a long stream outlast the default

ROUTES = "/apis/corral.dev/v1alpha1/modelroutes"
STREAM_SECONDS = 60


def containerd(*arguments):
    return run(["ctr", "--namespace=k8s.io", *arguments])


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def test_helm_test_passes_only_while_the_key_works(site):
    assert "Succeeded" in site.namespace.helm("test", "corral")
    site.namespace.kubectl("label", "secret/corral-default-key", "corral.dev/secret-")
    try:
        site.wait_for_tags(lambda tags: tags.status == 401, "the key to be revoked")
        with pytest.raises(CommandError, match="corral-test"):
            site.namespace.helm("test", "corral")
        assert "gave 401, not 200" in site.namespace.kubectl("logs", "corral-test")
    finally:
        site.namespace.kubectl("label", "secret/corral-default-key", "corral.dev/secret=api-key")
        site.wait_for_tags(lambda tags: tags.ok, "the key to work again")


def test_the_ollama_command_in_a_labelled_job_chats_under_its_service_account(site):
    command = ["ollama", "run", "--verbose", "chat", "Answer in one word. What colour is snow?"]
    container = {"name": "cli", "image": site.apps.cluster.target.ollama_image, "command": command}
    container["env"] = [{"name": "OLLAMA_HOST", "value": ""}]  # the test image sets it, for its server
    spec = manifests.restricted_pod_spec(container) | {
        "restartPolicy": "Never",
        "serviceAccountName": "writer",
    }
    template = {"metadata": {"labels": site.label}, "spec": spec}
    site.apps.apply(
        manifests.manifest("v1", "ServiceAccount", "writer"),
        manifests.manifest("batch/v1", "Job", "ask", spec={"backoffLimit": 0, "template": template}),
    )
    site.apps.wait("condition=Complete", "job/ask")

    lines = site.apps.kubectl("logs", "job/ask", "--container=cli").splitlines()
    [printed] = [int(line.split()[2]) for line in lines if line.startswith("eval count:")]
    assert printed > 0
    assert site.total("corral_tokens_total", key=f"{site.apps.name}/writer", type="completion") == printed


def test_a_token_of_another_audience_or_namespace_gets_401(site):
    def status(namespace, audience):
        token = namespace.kubectl("create", "token", "default", f"--audience={audience}").strip()
        return site.request("/api/tags", key=token).status

    ours = f"corral.dev/{site.namespace.name}"
    assert status(site.apps, ours) == 200
    assert status(site.apps, "corral.dev/another-pool") == 401
    assert status(site.apps, "https://kubernetes.default.svc") == 401
    assert status(site.servers, ours) == 401


def test_only_labelled_pods_of_admitted_namespaces_get_the_sidecar(site):
    def injected(namespace, labels):
        spec = manifests.restricted_pod_spec({"name": "app", "image": "app"})
        pod = json.dumps(manifests.manifest("v1", "Pod", "trial", labels, spec=spec))
        created = namespace.kubectl("create", "--dry-run=server", "--output=json", "--filename=-", input=pod)
        return "initContainers" in json.loads(created)["spec"]

    assert injected(site.apps, site.label)
    assert not injected(site.apps, {})
    assert not injected(site.apps, {"corral.dev/inject": "another-pool"})
    assert not injected(site.servers, {})
    with pytest.raises(CommandError, match=f"does not admit namespace {site.servers.name}"):
        injected(site.servers, site.label)


def test_a_misspelt_model_is_explained_and_the_rest_serve(site):
    site.declare("smoll")
    try:
        site.namespace.wait(
            'jsonpath={.status.conditions[?(@.type=="ModelsPulled")].reason}=PullFailed',
            "ollamaendpoint/ollama",
        )
        condition = site.namespace.wait_for_condition("ollamaendpoint", "ollama", "ModelsPulled", "False")
        assert f"Cannot pull {site.registry.name('smoll')}" in condition["message"]
        assert site.request("/api/chat", chat(tokens=2)).frames()[-1]["done"]
    finally:
        site.declare()


def test_a_new_ollama_pod_gets_its_models_and_then_traffic(site):
    site.scale_ollama(2)
    assert site.registry.name("smol") in site.servers.exec("ollama-1", "ollama", "list")

    def reaches_the_new_pod():
        burst = {**EMBED, "input": ["a horse"] * 8}
        calls = [
            DetachedCall(site.client, f"{URL}/api/embed", burst, key=site.key, pause=0.01) for _ in range(8)
        ]
        for call in calls:
            call.stop()
        replies = [reply for call in calls for reply in call.finish()]
        assert [reply for reply in replies if not reply.ok] == []
        return "ollama/ollama-1" in {reply.headers["x-corral-endpoint"] for reply in replies}

    wait_for(reaches_the_new_pod, "traffic on ollama-1", PATIENCE)


def steady_load(site):
    """Short requests, through the Service and through a sidecar, of which none may fail."""
    site.scale_ollama(2)
    return short_calls((site.client, URL, site.key), (site.app, LOCALHOST, None))


@contextmanager
def api_server_stopped(cluster):
    def answers():
        with suppress(CommandError):
            return cluster.kubectl("get", "--raw=/readyz") and cluster.kubectl("get", f"--raw={ROUTES}")

    API_STOPPED.touch()
    try:
        os.kill(int(API_PID.read_text()), signal.SIGKILL)
        wait_for(lambda: not answers(), "the API server to stop", PATIENCE)
        yield
    finally:
        API_STOPPED.unlink()
        wait_for(answers, "the API server", PATIENCE)


def test_an_upgrade_to_a_new_image_fails_no_request(site):
    image = site.namespace.cluster.target.image
    repository = image.rpartition(":")[0]
    containerd("images", "tag", "--force", image, f"{repository}:next")
    old = site.pods("gateway")
    with steady_load(site), open_stream(site.servers, site.app, LOCALHOST):
        site.namespace.install_chart({**site.values, "image": {"repository": repository, "tag": "next"}})
        site.wait_until_closed(old)

    pods = site.pods("gateway") + site.pods("operator")
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == [f"{repository}:next"] * 5
    site.wait_until_programmed("after-upgrade")


def test_a_rolling_restart_of_the_example_ollama_fails_no_request(site):
    def is_terminating(pod):
        return "deletionTimestamp" in site.servers.get("pod", pod)["metadata"]

    with steady_load(site):
        old = uids(site.servers.list("pods"))
        with open_stream(site.servers, site.client, URL, site.key) as held:
            site.servers.kubectl("rollout", "restart", "statefulset/ollama")
            wait_for(lambda: any(map(is_terminating, held)), "a Pod with the chat model to stop", PATIENCE)
            time.sleep(15)  # an idle server would be gone by now
            for pod in filter(is_terminating, held):
                assert site.servers.get("pod", pod)["metadata"]["deletionGracePeriodSeconds"] > STREAM_SECONDS
        site.scale_ollama(2)
    assert not old & uids(site.servers.list("pods"))


def test_losing_a_gateway_the_operator_and_the_api_server_fails_no_request(site):
    def relaying():
        """The gateway with the stream. A short request can make another one busy for a moment."""
        busy = [
            pod
            for pod in site.pods("gateway")
            if any(sample.value for sample in site.scrape(pod) if sample.name == "corral_inflight_requests")
        ]
        return len(busy) == 1 and busy[0]["metadata"]["name"]

    with steady_load(site):
        with open_stream(site.servers, site.app, LOCALHOST):
            began = time.monotonic()
            victim = wait_for(relaying, "one gateway to be busy", PATIENCE)
            site.namespace.kubectl("delete", "pod", victim, "--wait=false")
            wait_for(lambda: len(site.pods("gateway")) == 3, "its successor", PATIENCE)
            site.namespace.wait(
                "condition=Ready", *(f"pod/{p['metadata']['name']}" for p in site.pods("gateway"))
            )

            [operator] = site.leader()["status"]["containerStatuses"]
            containerd("tasks", "kill", "--signal=SIGKILL", operator["containerID"].rpartition("/")[2])
            site.wait_until_programmed("after-kill")

            with api_server_stopped(site.namespace.cluster):
                time.sleep(20)  # the Lease runs out
            time.sleep(max(0, began + STREAM_SECONDS - time.monotonic()))
        site.wait_until_programmed("after-outage")
        wait_for(lambda: site.namespace.find("pod", victim) is None, "the old gateway to go", PATIENCE)
