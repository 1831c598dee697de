"""A StatefulSet in a real API server. With no kubelet there, the benchmark starts its simulated Pods."""

import json
import ssl
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

import httpx
import yaml

from benchmarks.common.namespace import ADDRESS
from tests.lab.fake_ollama import FakeOllama, Script
from tests.operator.harness import Pool
from tests.operator.workloads import rights, workload
from tests.pool.builders import endpoint_slice, pod, service


class Workload:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._counts: SimpleQueue[tuple[int, float]] = SimpleQueue()
        self.servers: list[FakeOllama] = []
        self._api = pool.enter_context(_admin_client(pool))
        pool.apply(service(), workload(replicas=0), *rights())
        threading.Thread(target=self._watch, daemon=True).start()
        self.wait_for_replicas(0)

    def wait_for_replicas(self, wanted: int) -> float:
        """Returns when the watch next showed this count, by `time.monotonic`."""
        with suppress(Empty):
            while True:
                count, moment = self._counts.get(timeout=60)
                if count == wanted:
                    return moment
        raise TimeoutError(f"the replicas did not become {wanted}\n{self._pool.operators[-1].log()[-3000:]}")

    def add_pod(self, start_seconds: float, script: Script) -> tuple[FakeOllama, float]:
        """Adds a Pod that is not Ready. Returns its server, and when that began to listen."""
        self.servers.append(server := FakeOllama(host=ADDRESS, script=script))
        self.publish(ready=False)
        time.sleep(start_seconds)
        started = time.monotonic()
        return self._pool.enter_context(server), started

    def publish(self, *, ready: bool) -> None:
        """Writes the last Pod into an EndpointSlice of its own, as each has another port."""
        name, ports = f"ollama-{len(self.servers) - 1}", [{"name": "http", "port": self.servers[-1].port}]
        self._api.patch(
            f"/apis/discovery.k8s.io/v1/namespaces/{self._pool.namespace}/endpointslices/{name}",
            params={"fieldManager": "benchmark"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=endpoint_slice(pod(name, ADDRESS, ready=ready), name=name, ports=ports),
        ).raise_for_status()

    def remove_pods(self) -> None:
        """Removes each Pod once the operator has scaled it away."""
        while self.servers:
            self.wait_for_replicas(len(self.servers) - 1)
            self.servers.pop().stop()
            self._pool.kubectl("delete", "endpointslice", f"ollama-{len(self.servers)}")

    def _watch(self) -> None:
        path = f"/apis/apps/v1/namespaces/{self._pool.namespace}/statefulsets"
        query = {"watch": 1, "resourceVersion": 0, "timeoutSeconds": 86_400}
        with (
            suppress(httpx.HTTPError),  # it ends with the API server
            _admin_client(self._pool) as api,
            api.stream("GET", path, params=query, timeout=None) as reply,
        ):
            for line in reply.iter_lines():
                self._counts.put((json.loads(line)["object"]["spec"]["replicas"], time.monotonic()))


def _admin_client(pool: Pool) -> httpx.Client:
    """A client of the API server, as starting kubectl would add to the times."""
    config = yaml.safe_load(pool.apiserver.kubeconfig.read_text())
    cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
    return httpx.Client(
        base_url=cluster["server"],
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
        timeout=60,
        trust_env=False,
    )
