"""Servers die and resources are wrong, and the rest of the pool serves on."""

import pytest

from tests.cluster import manifests
from tests.cluster.kube import PATIENCE
from tests.cluster.pool import chat
from tests.lab.processes import wait_for
from tests.lab.templates import STORY, prompt_for

OLLAMA = {"name": "ollama", "port": 11434}
LONG = 150  # tokens, which outlast a call of kubectl


def test_a_killed_ollama_shows_everywhere_and_fails_no_new_request(pool):
    def warnings():
        events = pool.namespace.events("OllamaEndpoint", "ollama")
        return {event["metadata"]["uid"]: event["message"] for event in events if event["type"] == "Warning"}

    # The victim is a server that has the model loaded, since that is where the next request would go.
    reply = pool.request("/api/chat", chat())
    assert reply.ok
    victim = reply.headers["x-corral-endpoint"].partition("/")[2]
    [survivor] = set(pool.ollama.pods) - {victim}
    earlier = warnings()

    with pool.ollama.killed(victim), pool.calling("/api/chat", chat(tokens=2), repeat=True) as load:
        pool.wait_for_metric(0, "corral_endpoint_up", ollama_endpoint="ollama", server=victim)
        assert pool.metric("corral_endpoint_up", server=survivor) == [1, 1, 1]

        pool.namespace.wait("jsonpath={.status.readyServers}=1/2", "ollamaendpoint/ollama")
        servers = {s["name"]: s for s in pool.namespace.get("ollamaendpoint", "ollama")["status"]["servers"]}
        assert (servers[victim]["ready"], servers[survivor]["ready"]) == (False, True)
        assert servers[victim]["message"]
        wait_for(
            lambda: any(victim in message for uid, message in warnings().items() if uid not in earlier),
            f"an Event that names {victim}",
            PATIENCE,
        )
        load.wait_for_replies(10)

    assert all(reply.frames()[-1]["done"] for reply in load.replies)
    pool.wait_until_whole()


def test_deleting_a_pod_with_no_grace_period_fails_no_answer(pool):
    recital = chat(tokens=64, prompt=prompt_for(STORY))
    with (
        pool.calling("/api/chat", recital, repeat=True) as one,
        pool.calling("/api/chat", recital, repeat=True) as other,
    ):
        one.wait_for_replies(1)
        with pool.calling("/api/chat", chat(tokens=LONG)) as stream:
            victim = stream.wait_for_first_chunk().headers["x-corral-endpoint"].partition("/")[2]
            pool.ollama.delete_at_once(victim)
        other.wait_for_replies(2)

    [resumed] = stream.replies
    for reply in (resumed, *one.replies, *other.replies):
        *parts, last = reply.frames()
        assert last.get("done") and not any(part["done"] for part in parts), last
        assert reply is resumed or "".join(part["message"]["content"] for part in parts) == STORY
    assert pool.total("corral_resumes_total", outcome="resumed") >= 1
    pool.wait_until_whole()


def test_a_pod_that_is_scaled_away_leaves_status_and_metrics(pool):
    pool.namespace.kubectl("scale", "statefulset/ollama", "--replicas=1")
    try:
        pool.namespace.wait("jsonpath={.status.readyServers}=1/1", "ollamaendpoint/ollama")
        pool.wait_for_metric(None, "corral_endpoint_up", server="ollama-1")
        assert pool.request("/api/chat", chat()).ok
    finally:
        pool.namespace.kubectl("scale", "statefulset/ollama", "--replicas=2")
    pool.wait_until_whole()


@pytest.mark.parametrize(
    ("resource", "condition", "cause"),
    [
        pytest.param(
            manifests.endpoint(
                "broken", service=OLLAMA, auth={"secretRef": {"name": "lost", "key": "token"}}
            ),
            "ResolvedRefs",
            "lost",
            id="missing Secret",
        ),
        pytest.param(
            manifests.endpoint("broken", service={"name": "nowhere", "port": 11434}),
            "ResolvedRefs",
            "nowhere",
            id="missing Service",
        ),
        pytest.param(manifests.route("late", "minilm", model="chat"), "Accepted", "chat", id="clashing name"),
    ],
)
def test_a_broken_resource_says_why_and_the_others_keep_serving(pool, resource, condition, cause):
    kind, name = resource["kind"], resource["metadata"]["name"]
    with pool.applied(resource):
        assert cause in pool.namespace.wait_for_condition(kind, name, condition, "False")["message"]
        assert cause in pool.namespace.wait_for_condition(kind, name, "Ready", "False")["message"]

        pool.namespace.wait("condition=Ready", "ollamaendpoint/ollama", "modelroute/chat")
        reply = pool.request("/api/chat", chat())
        assert reply.frames()[-1]["done"]
        assert reply.headers["x-corral-endpoint"].startswith("ollama")


def test_creating_the_missing_secret_mends_an_endpoint(pool):
    auth = {"secretRef": {"name": "awaited", "key": "token"}}
    with pool.applied(manifests.endpoint("waiting", service=OLLAMA, auth=auth)):
        pool.namespace.wait_for_condition("ollamaendpoint", "waiting", "ResolvedRefs", "False")
        with pool.applied(manifests.secret("awaited", "upstream", token="anything")):
            pool.namespace.wait_for_condition("ollamaendpoint", "waiting", "Ready")
