"""From the earlier release's own CRDs, chart and image to today's, by the steps of the changelog."""

import json

import pytest

from tests.cluster import earlier, manifests
from tests.cluster.client import Client
from tests.cluster.kube import CHART, CRDS, PATIENCE, image_values
from tests.cluster.load import EMBED, open_stream, short_calls
from tests.cluster.ollama_pods import PORT
from tests.cluster.pool import LOCALHOST, URL, Pool, chat
from tests.lab.processes import wait_for

pytestmark = pytest.mark.timeout(900)

TEAM_KEY = "a-key-that-the-user-made-up"
ENDPOINT = manifests.endpoint("ollama", service={"name": "ollama", "port": PORT}, parallel=1)
ROUTES = [manifests.route("embed", "minilm"), manifests.route("brief", "smol", options={"num_predict": 4})]


@pytest.fixture
def pool(cluster, without_crds, new_namespace):
    image = cluster.target.earlier_image
    if image is None:
        pytest.skip(f"the checkout's history lacks commit {earlier.COMMIT[:7]}: run git fetch --unshallow")
    namespace = new_namespace()
    values = {"image": image_values(image), "sidecar": {"namespaces": [namespace.name]}}
    yield Pool(namespace, values, earlier.CHART)
    namespace.helm("uninstall", "corral")  # the webhooks are outside the namespace


def images(pool):
    return [pod["spec"]["containers"][0]["image"] for pod in pool.pods("gateway") + pool.pods("operator")]


def test_an_upgrade_from_the_earlier_release_fails_no_model_call_and_keeps_what_is_stored(pool):
    namespace, target = pool.namespace, pool.namespace.cluster.target
    app = Client(namespace, "app", {"corral.dev/inject": namespace.name})
    namespace.apply(
        ENDPOINT, *ROUTES, manifests.secret("team", "api-key", key=TEAM_KEY, models="embed, brief")
    )
    resources = [("ollamaendpoint", "ollama"), *(("modelroute", name) for name in ("chat", "embed", "brief"))]
    for kind, name in resources:
        namespace.wait_for_condition(kind, name, "Programmed")
    pool.wait_for_tags(lambda tags: tags.ok, "the team's key", key=TEAM_KEY)
    for server in pool.ollama.pods:  # so that no load waits for the chat model while that is paused
        assert pool.client.request(f"{pool.ollama.url(server)}/api/embed", {**EMBED, "model": "minilm"}).ok
    app.wait_until_ready()

    def say(**fields):
        return pool.request("/v1/chat", {"model": "brief", "input": "Hello", **fields}, key=TEAM_KEY)

    def stored():
        found = [namespace.get(kind, name) for kind, name in resources]
        keys = [namespace.get("secret", name) for name in ("corral-default-key", "team")]
        return [
            (each["metadata"]["uid"], each["metadata"].get("generation"), each.get("data"))
            for each in found + keys
        ]

    session_id = wait_for(lambda: (reply := say()).ok and reply, "the first chat", PATIENCE).json()[
        "session_id"
    ]
    path = f"/v1/sessions/{session_id}"
    before, turns = stored(), pool.request(path, key=TEAM_KEY).json()
    assert images(pool) == [target.earlier_image] * 5
    old = pool.pods("gateway")

    with (
        short_calls((pool.client, URL, TEAM_KEY), (app, LOCALHOST, None)),
        open_stream(namespace, pool.client, URL, pool.key),
    ):
        namespace.kubectl("apply", "--server-side", "--force-conflicts", "--filename", CRDS)
        options = ["--reset-then-reuse-values", "--wait", f"--timeout={PATIENCE}s", "--values=-"]
        namespace.helm(
            "upgrade", "corral", CHART, *options, input=json.dumps({"image": image_values(target.image)})
        )
        pool.wait_until_closed(old)

    assert images(pool) == [target.image] * 5
    assert "Succeeded" in namespace.helm("test", "corral")
    assert stored() == before
    for kind, name in resources:
        namespace.wait_for_condition(kind, name, "Ready")
    assert pool.request("/api/chat", chat("brief", 50), key=TEAM_KEY).frames()[-1]["eval_count"] == 4
    assert pool.request("/api/chat", chat(), key=TEAM_KEY).status == 404
    pool.wait_for_usage("team", completion_tokens=4)  # its other calls to new gateways were embeddings

    kept = wait_for(
        lambda: (reply := pool.request(path, key=TEAM_KEY)).ok and reply, "the chat", PATIENCE
    ).json()
    assert (kept["title"], kept["messages"]) == (turns["title"], turns["messages"])
    assert say(session_id=session_id).ok
    assert len(pool.request(path, key=TEAM_KEY).json()["messages"]) == 4

    # The new operator is at work, and the earlier sidecar reaches what it programs.
    with pool.applied(manifests.route("later", "minilm")):
        namespace.wait_for_condition("modelroute", "later", "Programmed")
        assert app.request(f"{LOCALHOST}/api/embed", {**EMBED, "model": "later"}).ok
