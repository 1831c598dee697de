"""The operator and a gateway, from zero to two servers and back. test_scaling.py runs this.

An EndpointSlice may hold no 127.0.0.1, so it runs in a network namespace whose loopback has another address.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.common.namespace import ADDRESS, add_address, isolate
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.processes import wait_for
from tests.operator.harness import condition, route
from tests.operator.workloads import replicas, rights, scaling_endpoint, workload
from tests.pool.builders import endpoint_slice, pod, service


def test_from_zero_to_two_and_back_with_no_failed_request(pool):
    gates = [threading.Event(), threading.Event()]
    servers = [pool.enter_context(FakeOllama(host=ADDRESS, script=Script(gate=each))) for each in gates]
    threads = pool.enter_context(ThreadPoolExecutor())
    for gate in gates:
        pool.callback(gate.set)

    def run_pod(number, **conditions):
        members = [pod(f"ollama-{number}", ADDRESS, **conditions)]
        ports = [{"name": "http", "port": servers[number].port}]
        pool.apply(endpoint_slice(*members, name=f"pod-{number}", ports=ports))

    def wait_for_replicas(count):
        wait_for(lambda: replicas(pool) == count, f"{count} replicas", 60)

    def drains():
        return [server.name for server in pool.snapshot().endpoints[0].servers if server.drain]

    def stream():
        reply = pool.http.send(pool.chat_request(gateway, "chat", stream=True))
        return json.loads(reply.text.splitlines()[-1]).get("done")

    pool.apply(service(), workload(replicas=0), scaling_endpoint(min=0), route("chat", "m"))
    operator, gateway = pool.start()
    status = pool.wait_status("oep", "gpu", lambda s: "scaleTargets" in condition(s, "Ready")["message"])
    assert condition(status, "Ready")["reason"] == "NoServers"
    wait_for(lambda: pool.snapshot().endpoints[0].scale is None, "a snapshot that promises no server")

    # A first install gets its models, with no request.
    pool.apply(*rights())
    wait_for_replicas(1)
    assert pool.wait_reason("oep", "gpu", "Starting")["desiredServers"] == 1
    run_pod(0)
    wait_for_replicas(0)
    run_pod(0, ready=False, terminating=True)
    assert condition(pool.wait_reason("oep", "gpu", "ScaledToZero"), "Ready")["status"] == "True"
    pool.kubectl("delete", "endpointslice", "pod-0")
    pool.wait_reason("mroute", "chat", "ScaledToZero")
    assert pool.snapshot().model_details

    first = threads.submit(stream)
    wait_for_replicas(1)
    run_pod(0)
    wait_for(lambda: servers[0].seen, "the first request")
    second = threads.submit(stream)
    wait_for_replicas(2)
    run_pod(1)
    wait_for(lambda: servers[1].seen, "the second request")
    assert operator.metric("corral_operator_desired_servers", ollama_endpoint="gpu") == 2

    # One server would do now, but the second has a stream open.
    gates[0].set()
    assert first.result()
    pool.wait_status("oep", "gpu", lambda status: "draining" in condition(status, "Scaling")["message"])
    wait_for(lambda: drains() == ["ollama-1"], "the drain")
    assert replicas(pool) == 2
    gates[1].set()
    assert second.result()
    wait_for_replicas(0)
    wait_for(lambda: pool.reasons("gpu").count("ScaledDown") == 3, "an Event for each step")
    assert pool.reasons("gpu").count("ScaledUp") == 3


if __name__ == "__main__":
    isolate()
    add_address()
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", __file__]))
