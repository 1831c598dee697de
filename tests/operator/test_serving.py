"""The operator with real gateways and real Ollama servers."""

import json
import socket
import time
from contextlib import ExitStack, contextmanager

import psutil
from prometheus_client.parser import text_string_to_metric_families

from corral_pool.resource_status import EndpointStatus, RouteStatus
from corral_pool.sealing import Seal, new_seal_key
from tests.lab.ollama import Ollama
from tests.lab.processes import free_port, wait_for
from tests.operator.harness import condition, endpoint, route, secret

REVISION = "corral_config_revision"


def api_writes(apiserver):
    """Counts tries, so also those that were refused or changed nothing."""
    ours = {"ollamaendpoints", "modelroutes", "secrets", "configmaps", "events"}
    lines = apiserver.kubectl("get", "--raw", "/metrics").splitlines()
    counts = "".join(f"{line}\n" for line in lines if line.startswith("apiserver_request_total"))
    return sum(
        sample.value
        for family in text_string_to_metric_families(counts)
        for sample in family.samples
        if sample.labels["resource"] in ours and sample.labels["verb"] not in ("GET", "LIST", "WATCH")
    )


@contextmanager
def generation_paused(ollama):
    """Stops the model runners, so that a stream stays open however slow the machine. Probes still pass."""
    with ExitStack() as paused:
        for runner in psutil.Process(ollama.pid).children():
            runner.suspend()
            paused.callback(runner.resume)
        yield


def test_editing_a_route_changes_the_answers_and_cuts_no_stream(pool, ollama):
    _, gateway = pool.start()
    pool.apply(endpoint("cpu", url=ollama.url), route("chat", "smol", aliases=["gpt-4o-mini"]))
    pool.kubectl("wait", "--for=condition=Ready", "--timeout=30s", "ollamaendpoint/cpu", "modelroute/chat")
    served, routed = pool.status("ollamaendpoint", "cpu"), pool.status("modelroute", "chat")
    EndpointStatus.model_validate(served)
    RouteStatus.model_validate(routed)
    assert served["readyServers"] == "1/1"
    assert served["servers"][0]["version"] == pool.http.get(f"{ollama.url}/api/version").json()["version"]
    assert served["models"] == sorted(
        m["name"] for m in pool.http.get(f"{ollama.url}/api/tags").json()["models"]
    )
    assert (routed["names"], routed["servers"]) == (["chat:latest", "gpt-4o-mini:latest"], 1)

    stream = pool.http.send(pool.chat_request(gateway, "chat", tokens=80, stream=True), stream=True)
    lines = stream.iter_lines()
    assert not json.loads(next(lines))["done"]
    with generation_paused(ollama):
        pool.apply(route("chat", "minilm"))
        pool.wait_reason("modelroute", "chat")
        assert gateway.metric("corral_inflight_requests") == 1
    frames = [json.loads(line) for line in lines]
    assert frames[-1]["done"]
    assert not any("error" in frame for frame in frames)

    # The new backend only embeds.
    assert pool.chat(gateway, "chat").status_code == 400
    assert pool.chat(gateway, "gpt-4o-mini").status_code == 404
    headers = {"Authorization": f"Bearer {pool.key}"}
    embedded = pool.http.post(
        f"{gateway.url}/api/embed", json={"model": "chat", "input": "a"}, headers=headers
    )
    assert len(embedded.json()["embeddings"][0]) == 384


def test_a_restarted_gateway_serves_with_the_operator_stopped_and_refuses_bad_pushes(pool, ollama):
    operator, gateway = pool.start()
    older = pool.stored()["snapshot"]
    pool.apply(endpoint("cpu", url=ollama.url), route("chat", "smol"))
    pool.wait_reason("modelroute", "chat")
    operator.stop()
    pool.mount()
    gateway.kill()
    gateway.start()
    wait_for(lambda: pool.http.get(f"{gateway.admin_url}/readyz").is_success, "the gateway to be ready")

    forged = Seal(new_seal_key()).seal_snapshot(
        pool.snapshot().model_copy(update={"revision": 999, "routes": ()})
    )
    assert pool.http.put(f"{gateway.admin_url}/config", content=forged).status_code == 403
    assert pool.http.put(f"{gateway.admin_url}/config", content=older).status_code == 409
    assert pool.chat(gateway, "chat").json()["done"]


def test_a_killed_server_shows_in_metrics_status_and_events_and_fails_no_request(pool, ollama, tmp_path):
    with Ollama(tmp_path, models=["smol"]) as doomed:
        _, gateway = pool.start()
        pool.apply(endpoint("doomed", url=doomed.url), route("chat", "smol"))
        pool.wait_reason("modelroute", "chat")
        assert pool.chat(gateway, "chat").is_success  # now it has the model loaded, and is preferred
        pool.apply(endpoint("steady", url=ollama.url))
        pool.wait_status("modelroute", "chat", lambda status: status["servers"] == 2)
        assert gateway.metric("corral_endpoint_up", ollama_endpoint="doomed") == 1

        doomed.kill()
        assert [pool.chat(gateway, "chat").status_code for _ in range(4)] == [200] * 4
        status = pool.wait_reason("ollamaendpoint", "doomed", "ServersDown")
        assert (status["readyServers"], status["models"]) == ("0/1", ["smol:latest"])
        assert status["servers"][0]["message"] in condition(status, "Ready")["message"]
        assert gateway.metric("corral_endpoint_up", ollama_endpoint="doomed") == 0
        routed = pool.wait_status("modelroute", "chat", lambda status: status["servers"] == 1)
        assert condition(routed, "Ready")["status"] == "True"

        doomed.start()
        assert "message" not in pool.wait_reason("ollamaendpoint", "doomed")["servers"][0]
        wanted = ["ServerDown", "ServersDown", "ServerUp", "Ready"]
        wait_for(lambda: pool.reasons("doomed")[-4:] == wanted, "the Events")


def test_broken_resources_say_why_while_the_rest_serve(pool, ollama, second_ollama):
    _, gateway = pool.start()
    pool.apply(endpoint("good", url=ollama.url), route("chat", "smol"))
    pool.apply(
        secret("hidden", None, token="not-for-corral"),
        endpoint("no-secret", url=second_ollama.url, auth={"secretRef": {"name": "hidden", "key": "token"}}),
        endpoint("no-service", service={"name": "absent", "port": 11434}),
        route("rival", "smol-q8", model="chat"),
        route("typo", "smoll"),
    )
    for kind, name, failing, word in [
        ("ollamaendpoint", "no-secret", "ResolvedRefs", "hidden"),
        ("ollamaendpoint", "no-service", "ResolvedRefs", "absent"),
        ("modelroute", "rival", "Accepted", "chat"),
    ]:
        status = pool.wait_status(kind, name, bool)
        cause, ready = condition(status, failing), condition(status, "Ready")
        assert (cause["status"], ready["status"]) == ("False", "False")
        assert word in cause["message"]
        assert ready["message"] == cause["message"]
        wait_for(lambda name=name, cause=cause: cause["reason"] in pool.reasons(name), "an Event")
    assert "smoll" in condition(pool.wait_reason("modelroute", "typo", "ModelNotFound"), "Ready")["message"]
    pool.wait_reason("modelroute", "chat")
    assert pool.chat(gateway, "chat").is_success

    pool.kubectl("label", "secret", "hidden", "corral.dev/secret=upstream")
    pool.wait_reason("ollamaendpoint", "no-secret")
    pool.kubectl("delete", "modelroute", "chat")
    pool.wait_reason("modelroute", "rival")


def test_a_pool_at_rest_causes_no_writes_even_when_its_parts_restart(pool, ollama):
    operator, first, second = pool.start(gateways=2)
    pool.apply(
        endpoint("up", url=ollama.url),
        endpoint("down", url=f"http://127.0.0.1:{free_port()}"),
        endpoint("broken", service={"name": "absent", "port": 11434}),
        route("chat", "smol"),
        route("typo", "smoll"),
        secret("bad", "api-key", kye="x"),
    )
    pool.wait_reason("modelroute", "chat")
    pool.wait_reason("modelroute", "typo", "ModelNotFound")
    pool.wait_reason("ollamaendpoint", "down", "ServersDown")
    revision = pool.snapshot().revision
    wait_for(lambda: first.metric(REVISION) == second.metric(REVISION) == revision, "both gateways")
    for kind, name in [("ollamaendpoint", "up"), ("ollamaendpoint", "broken")]:
        pool.wait_status(kind, name, bool)
    wait_for(lambda: pool.events("bad"), "the Event on the bad key")

    def writes_at_rest():
        before = api_writes(pool.apiserver)
        time.sleep(3)
        return api_writes(pool.apiserver) == before and before

    writes = wait_for(writes_at_rest, "the first writes to end", 60)

    assert pool.chat(first, "chat").is_success  # loads a model, which only the reports show
    second.kill()
    second.start()  # from the first, empty snapshot
    wait_for(lambda: second.metric(REVISION) == revision, "the restarted gateway to catch up")
    time.sleep(2.5)
    operator.stop(60)  # a killed one would leave its Lease behind
    restarted = time.time()
    operator.start()

    def has_synced():
        assert "chat:latest" in pool.names(first)
        return operator.metric("corral_operator_last_sync_timestamp_seconds") > restarted

    operator.wait_for(has_synced, "a first sync", 60)
    deadline = time.monotonic() + 4  # two polls of the gateways
    while time.monotonic() < deadline:
        assert has_synced()
        time.sleep(0.1)

    assert operator.metric("corral_operator_pushes_total") == 0
    assert api_writes(pool.apiserver) == writes > 0


def test_after_losing_its_secret_it_continues_above_the_gateways_revision(pool, ollama):
    operator, gateway = pool.start()
    for name in ("a", "b", "c"):
        pool.apply(endpoint("cpu", url=ollama.url), route(name, "smol"))
        pool.wait_reason("modelroute", name)
    held = gateway.metric(REVISION)
    operator.kill()
    pool.kubectl("delete", "secret/corral-snapshot", "secret/corral-default-key")
    operator.start()
    behind = condition(pool.wait_reason("modelroute", "a", "GatewayBehind"), "Programmed")
    assert "seal key" in behind["message"]
    assert pool.snapshot().revision < held
    assert "a:latest" in pool.names(gateway)

    pool.mount()
    pool.wait_reason("modelroute", "a")
    assert gateway.metric(REVISION) == pool.snapshot().revision == held + 1
    assert pool.tags(gateway).status_code == 401
    assert pool.http.get(f"{gateway.url}/api/tags").status_code == 401


def test_dead_gateways_hold_up_nothing(pool, ollama):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = [f"http://127.0.0.1:{port}" for port in (silent.getsockname()[1], free_port())]
        operator, gateway = pool.start(also=dead)
        pool.apply(endpoint("cpu", url=ollama.url), route("chat", "smol"))
        pool.wait_reason("modelroute", "chat")
        wait_for(lambda: operator.metric("corral_operator_push_failures_total") >= 2, "failed pushes")
        assert gateway.metric(REVISION) == operator.metric("corral_operator_config_revision")


def test_gateway_pods_are_found_and_pushed_to_while_unready_or_terminating(pool, ollama):
    def run_pod(name, port, ready):
        labels = {"app.kubernetes.io/name": "corral", "app.kubernetes.io/component": "gateway"}
        container = {
            "name": "gateway",
            "image": "corral",
            "ports": [{"name": "admin", "containerPort": port}],
        }
        metadata = {"name": name, "labels": labels}
        spec = {"nodeName": "node", "containers": [container]}
        pool.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        status = {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "conditions": [{"type": "Ready", "status": ready}],
        }
        pool.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps({"status": status}))

    pool.start(gateways=0)
    gateway = pool.gateway().start()
    pool.apply(endpoint("cpu", url=ollama.url), route("chat", "smol"))
    run_pod("real", gateway.admin_port, "False")
    wait_for(lambda: "chat:latest" in pool.names(gateway), "a push to the unready Pod", 15)
    pool.wait_reason("modelroute", "chat", "NoGateway")
    run_pod("real", gateway.admin_port, "True")
    pool.wait_reason("modelroute", "chat")

    run_pod("cut-off", free_port(), "True")
    assert "cut-off" in condition(pool.wait_reason("modelroute", "chat", "GatewayBehind"), "Ready")["message"]
    pool.kubectl("delete", "pod", "cut-off", "--force", "--grace-period=0")
    pool.wait_reason("modelroute", "chat")

    pool.kubectl("delete", "pod", "real", "--wait=false")
    pool.apply(route("late", "smol"))
    wait_for(lambda: "late:latest" in pool.names(gateway), "a push to the terminating Pod", 15)
