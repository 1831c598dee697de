"""The addresses that the chart gives its Pods serve IPv4 and IPv6, and IPv4 where the kernel has no IPv6."""

import errno
import socket

import pytest

from corral_gateway.http.server import listen
from corral_operator.metrics import Metrics, serve_metrics
from corral_operator.targets import find_targets
from tests.chart.test_render import gateway_settings, operator_settings, render
from tests.lab.corral import Gateway, Sidecar
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import answers, free_port


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no ::1")


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(params=[pytest.param("both", marks=needs_ipv6), "IPv4 only"])
def loopbacks(request, monkeypatch):
    """The addresses to reach a listener by. The second kernel is one booted with ipv6.disable=1."""
    if request.param == "both":
        return ["127.0.0.1", "::1"]
    create = socket.socket.__init__

    def without_ipv6(self, family=-1, *args, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        create(self, family, *args, **options)

    monkeypatch.setattr(socket.socket, "__init__", without_ipv6)
    return ["127.0.0.1"]


def reached(addresses, port):
    peers = []
    for address in addresses:
        with socket.create_connection((address, port), timeout=10) as connection:
            peers.append(connection.getpeername()[0])
    return peers


@pytest.mark.parametrize("setting", ["host", "admin_host"])
def test_a_gateway_listens(default, monkeypatch, loopbacks, setting):
    port = free_port()
    with listen(gateway_settings(default, monkeypatch)[setting], port, "--port"):
        assert reached(loopbacks, port) == loopbacks


async def test_the_operator_listens(default, loopbacks):
    port = free_port()
    async with serve_metrics(Metrics(), None, operator_settings(default)["metrics_host"], port):
        assert reached(loopbacks, port) == loopbacks


@needs_ipv6
@pytest.mark.slow
def test_the_operators_url_and_a_sidecar_reach_a_gateway_over_ipv6(default, monkeypatch, tmp_path):
    given = gateway_settings(default, monkeypatch)
    hosts = ["--host", given["host"], "--admin-host", given["admin_host"]]
    key = {"OLLAMA_AGENT_TOKEN": "k" * 40}
    with (
        FakeOllama() as server,
        Gateway(tmp_path, "--endpoint", server.url, *hosts, env=key) as gateway,
        Sidecar(tmp_path, f"http://[::1]:{gateway.port}", env=key) as sidecar,
    ):
        spec = {"containers": [{"ports": [{"name": "admin", "containerPort": gateway.admin_port}]}]}
        [target] = find_targets([{"metadata": {"name": "a"}, "spec": spec, "status": {"podIP": "::1"}}], [])
        assert answers(f"{target.url}/readyz")
        assert answers(f"{sidecar.url}/api/tags")


def test_the_service_can_have_both_families(default):
    assert "ipFamilyPolicy" not in default["Service", "corral"]["spec"]
    service = render({"service": {"ipFamilyPolicy": "PreferDualStack"}})["Service", "corral"]
    assert service["spec"]["ipFamilyPolicy"] == "PreferDualStack"
