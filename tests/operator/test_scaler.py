"""The scaler against the real API server, with the gateways' reports in the test's hands."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from kubernetes.aio.client import ApiClient

from corral_operator.kube import Kube, KubeError, load_credentials
from corral_operator.reports import Reading
from corral_operator.scaling import worker
from corral_operator.scaling.scaler import Scaler
from corral_pool.report import Demand, Report, ServerReport
from corral_pool.snapshot import Endpoint, Scale, Server, Snapshot
from tests.operator.workloads import autoscaler, replicas, rights, set_replicas, workload

RESOURCE = {"apiVersion": "v1", "kind": "OllamaEndpoint", "metadata": {"name": "gpu", "uid": "1"}}
PODS = [Server(name=f"ollama-{number}", url=f"http://pod-{number}") for number in range(2)]


def reading(drained=False, current=True, **demand):
    servers = [ServerReport(endpoint="gpu", name=pod.name, health="up", drained=drained) for pod in PODS]
    return Reading(Report(servers=servers, demand={"gpu": Demand(**demand)}), current)


class Rig:
    def __init__(self, tasks, kube, kind):
        self.kube, self.kind, self.readings, self.state, self.steps = kube, kind, [reading()], None, 0
        links = worker.Links(kube, self._read, lambda *_: [], lambda: None, self._on_state)
        self.scaler = Scaler(tasks, links)

    def _read(self):
        self.steps += 1
        return self.readings

    def _on_state(self, _, state):
        self.state = state

    async def follow(self, *servers, scales=True):
        scale = Scale(kind=self.kind, name="ollama", max=3, down_after=0.01) if scales else None
        self.snapshot = Snapshot(endpoints=(Endpoint(name="gpu", servers=servers, scale=scale),))
        await self.scaler.follow(self.snapshot, [RESOURCE])

    def planned(self):
        return self.scaler.added_to(self.snapshot).endpoints[0]

    def drains(self):
        return [server.name for server in self.planned().servers if server.drain]

    def deliver(self):
        self.planned()
        self.scaler.delivered()

    async def until(self, check):
        while not check():
            self.scaler.wake()
            await asyncio.sleep(0.02)

    async def settle(self):
        """Waits until a decision on the present facts has been carried out."""
        goal = self.steps + 2
        await self.until(lambda: self.steps >= goal)

    async def refused(self, reason, words=""):
        await self.until(
            lambda: self.state and self.state.condition.reason == reason and words in self.message
        )
        assert self.planned().scale is None

    @property
    def message(self):
        return self.state.condition.message


@pytest.fixture
def rig(pool, monkeypatch):
    monkeypatch.setattr(worker, "_READ_SECONDS", 0.1)
    monkeypatch.setattr(worker, "_AUTOSCALER_SECONDS", 0.1)

    @asynccontextmanager
    async def running(kind="StatefulSet"):
        api = ApiClient(await load_credentials(pool.kubeconfig))
        async with asyncio.timeout(120), api, asyncio.TaskGroup() as tasks:
            made = Rig(tasks, Kube(api, pool.namespace), kind)
            await made.follow(*PODS)
            yield made
            await made.follow(scales=False)

    return running


async def test_each_refusal_names_its_cure_and_ends_by_itself(pool, rig):
    async with rig() as it:
        entry = f"{{kind: StatefulSet, name: ollama, namespace: {pool.namespace}}}"
        await it.refused("ScaleNotAllowed", f"add {entry} to the chart value scaleTargets")
        pool.apply(*rights(verbs=["get"], autoscalers=False))
        await it.refused("WorkloadNotFound")
        pool.apply(workload())
        await it.refused("ScaleNotAllowed", "may not look for an autoscaler")
        pool.apply(*rights(verbs=["get"]))
        await it.refused("ScaleNotAllowed", "may not scale")
        pool.apply(*rights(), autoscaler("Deployment"))
        await it.until(lambda: it.planned().scale)

        pool.apply(autoscaler())
        await it.refused("AutoscalerConflict", "HorizontalPodAutoscaler keda-hpa also scales")
        it.readings = [reading(waiting=3, slots=1)]
        assert replicas(pool) == 1
        pool.kubectl("delete", "hpa", "keda-hpa")
        await it.until(lambda: it.state.desired == 3)
        assert replicas(pool) == 3


async def test_a_drain_needs_every_gateway_and_lasts_until_its_pod_terminates(pool, rig):
    pool.apply(*rights(), workload(replicas=2))
    async with rig() as it:
        await it.until(it.drains)
        it.deliver()
        for other in (reading(), reading(drained=True, current=False)):
            it.readings = [reading(drained=True), other]
            await it.settle()
            assert (replicas(pool), it.drains()) == (2, ["ollama-1"])

        # A gateway dies, and the drain ends. Answers to that drain do not confirm the next.
        it.readings = [reading(drained=True), Reading(None)]
        await it.settle()
        assert "until every gateway reports" in it.message
        it.readings = [reading(drained=True)]
        await it.settle()
        assert (replicas(pool), it.drains()) == (2, ["ollama-1"])
        it.deliver()
        await it.until(lambda: "set to 1 replica" in it.message)
        await it.settle()
        assert (replicas(pool), it.drains()) == (1, ["ollama-1"])
        steps = ["DrainStarted", "DrainCancelled", "DrainStarted", "ScaledDown"]
        assert pool.reasons("gpu") == steps

    async with rig() as it:  # another leader
        await it.settle()
        assert it.drains() == ["ollama-1"]
        await it.follow(PODS[0], PODS[1].model_copy(update={"terminating": True}))
        assert it.drains() == []
        it.readings = [reading(running=2, slots=1)]
        set_replicas(pool, 2)
        await it.follow(PODS[0], PODS[1].model_copy(update={"url": "http://later"}))
        assert it.drains() == []
        await it.settle()
        assert (replicas(pool), it.drains()) == (2, [])


async def test_a_drain_ends_with_an_outage_and_with_scale(pool, rig):
    async def fail(*_, **__):
        raise KubeError("no answer")

    pool.apply(*rights(), workload(replicas=2))
    async with rig() as it:
        await it.until(it.drains)
        it.kube._api.call_api = fail
        await it.until(lambda: it.state.condition.status == "Unknown")
        assert it.planned().scale and not it.drains()
        del it.kube._api.call_api
        await it.until(it.drains)
        await it.follow(*PODS, scales=False)
        assert (it.drains(), it.state, replicas(pool)) == ([], None, 2)


async def test_a_deployment_has_no_drain_and_a_stale_count_is_never_written(pool, rig, monkeypatch):
    pool.apply(*rights("Deployment"), workload("Deployment", replicas=3))
    async with rig("Deployment") as it:
        await it.until(lambda: "set to 1 replica" in it.message)
        monkeypatch.setattr(worker, "_READ_SECONDS", 3600)
        await it.settle()
        set_replicas(pool, 3, "Deployment")
        it.readings = [reading(waiting=2, slots=1), Reading(None)]
        await it.until(lambda: "set to 3 replicas" in it.message)
        assert pool.reasons("gpu") == ["ScaledDown"] * 2
