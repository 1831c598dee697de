import asyncio

import pytest

from corral_operator import server_pods
from corral_operator.kube import KubeError
from corral_operator.server_pods import ServerPods
from tests.lab.processes import wait_for
from tests.pool.builders import endpoint, endpoint_slice, manifest, service


def slice_of(**uids):
    members = (
        {"addresses": [f"192.0.2.{number}"], "targetRef": {"kind": "Pod", "name": name, "uid": uid}}
        for number, (name, uid) in enumerate(uids.items(), 1)
    )
    return endpoint_slice(*members)


class Cluster:
    """Holds a uid, or a fault, for each Pod's name."""

    namespace = "here"

    def __init__(self, **pods):
        self.pods, self.asked, self.now = pods, [], 0
        self.reader = ServerPods(self, lambda: self.now)

    async def get(self, kind, name):
        self.asked.append(name)
        found = self.pods[name]
        if found == "forbidden":
            raise KubeError("403", 403)
        if found == "hangs":
            await asyncio.Event().wait()
        return found and {"metadata": {"name": name, "uid": found}, "spec": {"uid": found}}

    async def read(self, **uids):
        return [pod["spec"]["uid"] for pod in await self.reader.read([slice_of(**uids)])]


async def test_a_pod_is_read_once_and_its_successor_again():
    cluster = Cluster(a="1")
    assert await cluster.read(a="1") == ["1"]
    cluster.now, cluster.pods["a"] = 10**6, "2"
    assert await cluster.read(a="1") == ["1"]
    assert await cluster.read(a="2") == ["2"]
    assert cluster.asked == ["a", "a"]


async def test_a_reference_without_a_uid_is_read_now_and_then():
    cluster = Cluster(a="1")
    assert await cluster.read(a="") == ["1"]
    cluster.pods["a"] = "2"
    assert await cluster.read(a="") == ["1"]
    cluster.now = 30
    assert await cluster.read(a="") == ["2"]


@pytest.mark.parametrize("fault", ["forbidden", "hangs", None, "another uid"])
async def test_an_unreadable_pod_holds_up_nothing_and_is_tried_later(fault, monkeypatch):
    monkeypatch.setattr(server_pods, "_READ_TIMEOUT_SECONDS", 0.05)
    cluster = Cluster(a=fault, b="2")
    assert await cluster.read(a="1", b="2") == await cluster.read(a="1", b="2") == ["2"]
    assert cluster.asked == ["a", "b"]
    cluster.now, cluster.pods["a"] = 30, "1"
    assert await cluster.read(a="1", b="2") == ["1", "2"]


async def test_a_reference_that_is_no_pod_name_is_not_fetched():
    cluster = Cluster()
    assert await cluster.read(**{"a/log": "1", "": "2"}) == []
    assert cluster.asked == []


def test_the_operator_takes_parallel_from_real_pods(pool):
    def create_pod(value):
        container = {"name": "o", "image": "o", "env": [{"name": "OLLAMA_NUM_PARALLEL", "value": value}]}
        spec = {"serviceAccountName": "corral-operator", "containers": [container]}
        pool.apply(manifest("v1", "Pod", "a", spec=spec))
        return pool.find("pod", "a")["metadata"]["uid"]

    def parallel():
        return [server.parallel for server in pool.snapshot().endpoints[0].servers]

    pool.apply(endpoint(service={"name": "ollama"}), service(), slice_of(a=create_pod("4"), gone="1"))
    pool.synced(pool.operator().start())  # with no gateway, nothing calls the addresses
    assert parallel() == [4, None]
    pool.kubectl("delete", "pod", "a")
    pool.apply(slice_of(a=create_pod("2")))
    wait_for(lambda: parallel() == [2], "the new Pod's value", 20)
