"""What the operator watches and lists, against the real API server. No gateway runs here."""

import itertools
import json
import time

from corral_operator import kube
from tests.lab.corral import COMMANDS
from tests.lab.kube import ApiServer
from tests.lab.processes import Process, wait_for
from tests.operator.harness import Pool, condition, endpoint, route

RECONCILES = "corral_operator_reconcile_duration_seconds_count"


def service(name):
    spec = {"ports": [{"name": "http", "port": 11434}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def endpoint_slice(name, **readiness):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 11434}],
        "endpoints": [
            {
                "addresses": [f"192.0.2.{number}"],
                "conditions": {"ready": ready},
                "targetRef": {"kind": "Pod", "name": pod},
            }
            for number, (pod, ready) in enumerate(readiness.items(), 1)
        ],
    }


def test_each_pod_behind_a_service_is_a_server(pool):
    def servers():
        return {(s.name, s.url, s.ready) for each in pool.snapshot().endpoints for s in each.servers}

    pool.start(gateways=0)
    pool.apply(endpoint("gpu", service={"name": "ollama", "port": 11434}))
    pool.wait_status("ollamaendpoint", "gpu", lambda s: condition(s, "ResolvedRefs")["status"] == "False")
    pool.apply(service("ollama"))
    pool.wait_status("ollamaendpoint", "gpu", lambda s: condition(s, "ResolvedRefs")["status"] == "True")

    pool.apply(endpoint_slice("ollama", first=True, second=False))
    status = pool.wait_status("ollamaendpoint", "gpu", lambda s: s["servers"])
    assert [server["name"] for server in status["servers"]] == ["first", "second"]
    assert servers() == {
        ("first", "http://192.0.2.1:11434", True),
        ("second", "http://192.0.2.2:11434", False),
    }

    pool.apply(endpoint_slice("ollama", first=True))
    pool.wait_status("ollamaendpoint", "gpu", lambda s: len(s["servers"]) == 1)
    assert servers() == {("first", "http://192.0.2.1:11434", True)}


def test_other_peoples_services_cause_no_work(pool):
    (operator,) = pool.start(gateways=0)
    pool.apply(route("chat", "smol"))
    pool.wait_reason("modelroute", "chat", "NoGateway")
    numbers = itertools.count()

    def changes_nothing():
        """The operator's start and its timer cause passes too, but only a fault causes one every time."""
        before, name = operator.metric(RECONCILES), f"shop{next(numbers)}"
        pool.apply(service(name), endpoint_slice(name, web=True))
        time.sleep(1)
        return operator.metric(RECONCILES) == before > 0

    # A watch that has not begun would cause no work either.
    pool.apply(endpoint("gpu", service={"name": "ollama", "port": 11434}))
    pool.wait_status("ollamaendpoint", "gpu", lambda s: condition(s, "ResolvedRefs")["status"] == "False")
    pool.apply(service("ollama"), endpoint_slice("ollama", first=True))
    pool.wait_status("ollamaendpoint", "gpu", lambda s: s["servers"])
    wait_for(changes_nothing, "a Service that causes no pass", 60)


def test_resources_carry_nothing_of_ours_and_can_be_deleted_while_the_operator_is_away(pool):
    (operator,) = pool.start(gateways=0)
    pool.kubectl("create", "-f", "-", input=json.dumps(route("chat", "smol")))
    pool.wait_reason("modelroute", "chat", "NoGateway")
    assert not {"finalizers", "annotations"} & pool.find("modelroute", "chat")["metadata"].keys()
    operator.kill()
    pool.kubectl("delete", "modelroute", "chat", "--timeout=10s")
    pool.synced(operator.start())
    assert pool.snapshot().routes == ()


async def test_a_list_has_every_page(pool, monkeypatch):
    monkeypatch.setattr(kube, "_PAGE_SIZE", 2)
    pool.apply(*(service(f"s{number}") for number in range(5)))
    async with kube.client.ApiClient(await kube.load_credentials(pool.kubeconfig)) as api:
        items = await kube.Kube(api, pool.namespace).list_all(kube.SERVICES)
    assert [(item["kind"], item["metadata"]["name"]) for item in items] == [
        ("Service", f"s{number}") for number in range(5)
    ]


def test_it_waits_for_late_crds_and_outlives_the_api_server(tmp_path):
    with ApiServer(tmp_path) as apiserver, Pool(apiserver, "default", tmp_path) as pool:
        operator = pool.operator().start()
        operator.wait_for(lambda: "the CRDs are not installed" in operator.log(), "the hint")
        assert pool.find("secret", "corral-snapshot") is None
        apiserver.install_crds()
        pool.synced(operator)
        pool.apply(route("before", "smol"))
        pool.wait_reason("modelroute", "before", "NoGateway")

        apiserver.stop()
        assert operator.ready()
        apiserver.start()
        pool.apply(route("after", "smol"))
        wait_for(lambda: len(pool.snapshot().routes) == 2, "both routes", 60)
        assert operator.running


def test_an_ambient_kubeconfig_is_never_used(pool, tmp_path):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(pool.kubeconfig.read_text())
    env = {"KUBECONFIG": str(pool.kubeconfig), "HOME": str(tmp_path)}
    command = [COMMANDS / "corral-operator", "--namespace", pool.namespace]
    with Process(command, tmp_path / "log", env) as operator:
        assert operator.wait() == 1
    assert "pass --kubeconfig" in operator.log()
    assert pool.find("secret", "corral-default-key") is None
