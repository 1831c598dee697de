"""Chats through the chart's Service, and in the image run alone."""

import json

import pytest

from tests.cluster import manifests
from tests.cluster.kube import PATIENCE
from tests.cluster.pool import CLIENT_PORT, URL, chat
from tests.lab.processes import CommandError, wait_for

KEEPER = "corral-sessions-0"
QUESTIONS = ["Was ist ein Pool?", "Und bei einem Ausfall?"]


class Chats:
    """Sends what curl -d does: no model, and the content type of a form."""

    def __init__(self, client, url, key):
        self.client, self.url, self.key = client, url, key

    def call(self, path, body=None, **options):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        return self.client.request(self.url + path, body, **{"key": self.key, "headers": form, **options})

    def say(self, text, stream=False, **fields):
        if not stream:
            return self.call("/v1/chat", {"input": text, **fields}).json()
        reply = self.call("/v1/chat", {"input": text, "stream": True, **fields})
        assert reply.ok and reply.headers["content-type"].startswith("text/event-stream"), reply
        lines = reply.body.decode().split("\n")
        names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
        *deltas, result = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
        assert names == ["delta"] * len(deltas) + ["result"]
        assert "".join(delta["text"] for delta in deltas) == result["output"]
        return result

    def converse(self, stream):
        """Two turns, a look at the chat, and a compaction. Returns the chat."""
        first = self.say(QUESTIONS[0], stream)
        second = self.say(QUESTIONS[1], stream, session_id=first["session_id"])
        path = f"/v1/sessions/{first['session_id']}"
        stored = self.call(path).json()
        said = [QUESTIONS[0], first["output"], QUESTIONS[1], second["output"]]
        assert first["title"] and second["output"]
        assert [message["content"] for message in stored["messages"]] == said
        assert first["context"]["tokens"] > 0 and stored["context"] == second["context"]
        compacted = self.call(f"{path}/compact", method="POST").json()
        assert compacted["messages"] == stored["messages"]
        assert compacted["context"]["compactions"] == stored["context"]["compactions"] + 1
        return compacted

    def wait_for_chat(self, session_id):
        path = f"/v1/sessions/{session_id}"
        return wait_for(lambda: (reply := self.call(path)).ok and reply, "the chat", PATIENCE).json()


@pytest.fixture(scope="module")
def chats(pool):
    # A chat has no options, so the models themselves are made brief.
    for model in ("smol", "smol-tools"):
        pool.create(model, model, parameters={"num_predict": 16, "temperature": 0})
    chats = Chats(pool.client, URL, pool.key)
    wait_for(lambda: chats.call("/v1/chat", {"input": "Hello"}).ok, "the first chat", PATIENCE)
    return chats


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_goes_from_start_to_compaction_through_the_service(chats, stream):
    session_id = chats.converse(stream)["session_id"]
    assert chats.call(f"/v1/sessions/{session_id}", key=None).status == 401


def test_a_turn_is_counted_once_by_the_gateway_that_keeps_chats(pool, chats):
    def counts():
        return {
            pod["metadata"]["name"]: sum(s.value for s in pool.scrape(pod) if s.name == "corral_tokens_total")
            for pod in pool.pods("gateway")
        }

    expected = counts()
    for stream in (False, True):
        expected[KEEPER] += chats.say("Hello", stream)["usage"]["total_tokens"]
    assert len(expected) == 3
    assert counts() == expected


def test_usage_outlives_a_gateway_that_is_killed_while_the_ledger_is_away(pool):
    namespace, key = pool.namespace, "a-key-whose-usage-waits"
    if not namespace.cluster.target.disposable:
        pytest.skip("it kills the node's processes")
    namespace.apply(manifests.secret("waiting", "api-key", key=key))
    pool.wait_for_tags(lambda tags: tags.ok, "the new key", key=key)
    namespace.kubectl("scale", "statefulset/corral-sessions", "--replicas=0")
    try:
        wait_for(lambda: namespace.find("pod", KEEPER) is None, "the ledger to go", PATIENCE)
        replica = pool.pods("gateway")[0]
        name, saved = replica["metadata"]["name"], "cat /dev/shm/corral/*.jsonl || true"
        assert pool.client.request(f"{pool.url_of(replica)}/api/chat", chat(), key=key).ok
        wait_for(lambda: "waiting" in namespace.exec(name, "sh", "-c", saved), "the saved usage", PATIENCE)
        pool.kill(replica)
        namespace.wait("jsonpath={.status.containerStatuses[0].restartCount}=1", f"pod/{name}")
    finally:
        namespace.kubectl("scale", "statefulset/corral-sessions", "--replicas=1")
    for workload in ("statefulset/corral-sessions", "deployment/corral"):
        namespace.wait_for_rollout(workload)
    pool.wait_for_usage("waiting", requests=1, completion_tokens=4)


def test_chats_outlive_their_pod_and_the_release(pool, chats):
    namespace = pool.namespace
    session_id = chats.say("Hello")["session_id"]
    stored = chats.wait_for_chat(session_id)

    namespace.kubectl("delete", "pod", KEEPER)
    assert chats.wait_for_chat(session_id) == stored

    namespace.uninstall_chart()
    assert namespace.find("pod", KEEPER) is None
    namespace.install_chart()
    pool.wait_until_whole()
    assert chats.wait_for_chat(session_id) == stored
    chats.say("And then?", session_id=session_id)
    assert len(chats.wait_for_chat(session_id)["messages"]) == 4
    assert namespace.exec(KEEPER, "sh", "-c", "stat -c %a /data/corral/* | sort -u") == "600\n"


def test_the_image_alone_keeps_chats_on_its_volume(pool, chats):
    namespace, token = pool.namespace, "a-token-that-the-user-made-up"
    settings = {"OLLAMA_AGENT_TOKEN": token, "CORRAL_ENDPOINT": pool.ollama.url("ollama-0")}
    container = {
        "name": "corral",
        "image": namespace.cluster.target.image,
        "env": [{"name": name, "value": value} for name, value in settings.items()],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "readinessProbe": {"httpGet": {"port": CLIENT_PORT}, "periodSeconds": 1},
    }
    spec = manifests.restricted_pod_spec(container) | {
        # Docker gives a new volume the owner of the image's folder. Kubernetes needs telling.
        "securityContext": {"fsGroup": 10001},
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "alone"}}],
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    pod = manifests.manifest("v1", "Pod", "alone", spec=spec)

    def started():
        namespace.wait("condition=Ready", "pod/alone")
        address = namespace.get("pod", "alone")["status"]["podIP"]
        return Chats(pool.client, f"http://{address}:{CLIENT_PORT}", token)

    # The client Pod mounts nothing, so it shows the folder as the image has it.
    assert namespace.exec("client", "stat", "-c", "%u", "/data") == "10001\n"
    with pool.applied(manifests.manifest("v1", "PersistentVolumeClaim", "alone", spec=claim)):
        with pool.applied(pod):
            alone = started()
            assert alone.call("/v1/sessions", key=None).status == 401
            kept = [alone.converse(stream) for stream in (False, True)]
        with pool.applied(pod):
            alone = started()
            assert [alone.wait_for_chat(stored["session_id"]) for stored in kept] == kept


def test_with_an_unbound_volume_only_chats_fail_and_they_can_be_turned_off(pool, chats):
    namespace = pool.namespace

    def reinstall(values, **options):
        namespace.uninstall_chart()
        namespace.kubectl("delete", "pvc", "corral-sessions")
        namespace.install_chart(values, **options)

    with pytest.raises(CommandError, match="corral-sessions"):
        reinstall({"sessions": {"storage": {"storageClass": "missing"}}}, timeout=10)
    namespace.wait_for_rollout("deployment/corral")
    assert namespace.get("pod", KEEPER)["status"]["phase"] == "Pending"
    with pool.applied(manifests.route("later", "smol")):
        namespace.wait_for_condition("modelroute", "later", "Programmed")
        wait_for(lambda: pool.request("/api/chat", chat("later")).ok, "the route to serve", PATIENCE)
    refused = chats.call("/v1/chat", {"input": "Hello"})
    assert refused.status == 503
    assert "volume is bound" in json.loads(refused.body)["error"]["message"]

    namespace.install_chart({"sessions": {"enabled": False}})
    wait_for(lambda: chats.call("/v1/sessions").status == 404, "the chat routes to go", PATIENCE)
    assert namespace.find("statefulset", "corral-sessions") is None

    reinstall({})
    pool.wait_until_whole()
