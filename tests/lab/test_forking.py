"""A forked gateway must behave as the real command does, so each test runs on both."""

import signal
import sys

import psutil
import pytest

from tests.gateway.pools import Pool, endpoint
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import Process, alive, wait_for
from tests.lab.tools import ROOT


@pytest.fixture(params=[False, True], ids=["command", "fork"], autouse=True)
def forks(request, monkeypatch):
    monkeypatch.setattr(Gateway, "may_fork", request.param)
    return request.param


def test_gateways_have_their_own_settings_and_request_ids(forks, tmp_path):
    with FakeOllama() as server:
        manifests = [endpoint("a", server)]
        with (
            Pool(tmp_path / "locked", manifests, env={"OLLAMA_AGENT_TOKEN": "k" * 20}) as locked,
            Pool(tmp_path / "open", manifests) as opened,
        ):
            refused, served = locked.chat(), opened.chat()
            assert (refused.status_code, served.status_code) == (401, 200)
            assert refused.headers["x-request-id"][:8] != served.headers["x-request-id"][:8]
            assert ("serve" not in psutil.Process(opened.pid).cmdline()) == forks
            assert opened.url in opened.log()

            opened.stop()
            locked.kill()
            assert (opened.returncode, locked.returncode) == (0, -signal.SIGKILL)


def test_a_failed_start_shows_its_status_and_message(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)exited with 2.*No such option"):
        Gateway(tmp_path, "--no-such-flag").start()


def test_a_gateway_ends_when_its_parent_is_killed(forks, tmp_path):
    script = (
        "import pathlib, sys; from tests.lab.corral import Gateway\n"
        f"Gateway.may_fork = {forks}\n"
        "gateway = Gateway(pathlib.Path(sys.argv[1]), '--endpoint', sys.argv[2], '--no-sessions').start()\n"
        "print('started'); gateway.wait(60)"
    )
    with (
        FakeOllama() as server,
        Process([sys.executable, "-c", script, tmp_path, server.url], tmp_path / "log", cwd=ROOT) as parent,
    ):
        parent.wait_for(lambda: "started" in parent.log(), "the gateway", 120)
        family = psutil.Process(parent.pid).children(recursive=True)
        assert any(member.net_connections() for member in family)
        psutil.Process(parent.pid).kill()
        wait_for(lambda: not alive(family), "the orphans to end")
