import asyncio
import json
import threading
from unittest.mock import AsyncMock

import pytest

from corral_gateway.inference.keep_alive import KeepAlive
from corral_gateway.scheduling.candidate import Candidate
from corral_operator.reports import GatewayView, MergedReports
from corral_pool.report import Report
from tests.gateway import pools
from tests.lab.fake_ollama import FakeOllama, Script
from tests.operator.harness import condition, endpoint
from tests.pool.builders import endpoint_slice, pod, service
from tests.scheduling.bench import Bench

IDLE = GatewayView("a", True, "current", Report(drained=["gpu"]))


@pytest.mark.parametrize(
    "other",
    [
        GatewayView("b", False, "current", Report(drained=["other"])),
        GatewayView("b", False, "pending"),
        GatewayView("b", False, "failed"),
        GatewayView("b", True, "current"),
    ],
)
def test_every_gateway_must_confirm_even_a_terminating_one(other):
    assert MergedReports([IDLE]).drained("gpu").status == "True"
    assert MergedReports([]).drained("gpu").status == "False"
    condition = MergedReports([IDLE, other]).drained("gpu")
    assert condition.status == "False"
    assert condition.message.startswith("Gateway b")


@pytest.mark.parametrize("drain", [False, True])
async def test_a_warm_model_is_not_renewed_on_a_draining_server(drain):
    bench, model_control = Bench("a", drain=drain), AsyncMock()
    bench.sees("a", "m")
    server_model = bench.server_model("a")
    server_model.host.runners[server_model.model].expires = bench.now + 1
    loads = KeepAlive(model_control)
    loads.renew_warm(Candidate(server_model), bench.now)
    await asyncio.sleep(0)
    await loads.aclose()
    assert model_control.load.await_count == (0 if drain else 1)


def test_kubectl_wait_passes_only_once_the_last_stream_has_ended(pool):
    def waited(seconds):
        return pool.kubectl("wait", "--for=condition=Drained", "oep/gpu", f"--timeout={seconds}s")

    gate = threading.Event()
    server = pool.enter_context(FakeOllama(script=Script(gate=gate)))
    operator, _, gateway = pool.start(gateways=2)
    pool.apply(endpoint("gpu", url=server.url))
    assert not condition(pool.wait_reason("oep", "gpu"), "Drained")
    stream = pool.http.send(pool.chat_request(gateway, "m", stream=True), stream=True)
    pool.apply(endpoint("gpu", url=server.url, drain=True))
    busy = f"Gateway {gateway.admin_url} still uses it"
    status = pool.wait_status("oep", "gpu", lambda s: condition(s, "Drained")["message"] == busy)
    assert condition(status, "Drained")["status"] == "False"
    assert pool.chat(gateway, "m").status_code == 503
    gate.set()
    assert json.loads(stream.read().splitlines()[-1])["done"]
    waited(20)

    # With the operator away, the condition stays true, but for a generation that has passed.
    operator.kill()
    pool.apply(endpoint("gpu", url=server.url))
    pool.apply(endpoint("gpu", url=server.url, drain=True))
    assert condition(pool.status("oep", "gpu"), "Drained")["status"] == "True"
    with pytest.raises(Exception, match="timed out waiting"):
        waited(1)


def test_a_terminating_pod_finishes_its_stream_and_gets_no_new_work(tmp_path):
    def manifests(*servers, terminating=None):
        slices = [
            endpoint_slice(
                pod(f"p{server.port}", "127.0.0.1", terminating=server is terminating),
                name=f"s{server.port}",
                ports=[{"name": "http", "port": server.port}],
            )
            for server in servers
        ]
        return [endpoint("gpu", service={"name": "ollama"}, parallel=4), service(), *slices]

    gate = threading.Event()
    with (
        FakeOllama(script=Script(gate=gate), loaded=["m:latest"]) as old,
        FakeOllama() as new,
        pools.Pool(tmp_path, manifests(old)) as gateway,
        gateway.stream() as stream,
    ):
        gateway.change(*manifests(old, new, terminating=old))
        assert {gateway.chat().headers["x-corral-endpoint"] for _ in range(5)} == {f"gpu/p{new.port}"}
        gate.set()
        assert json.loads(stream.read().splitlines()[-1])["done"]
