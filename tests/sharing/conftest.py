import pytest

from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.sharing.replicas import Replicas


@pytest.fixture(scope="package")
def started_replicas(tmp_path_factory):
    with Replicas(tmp_path_factory.mktemp("replicas")) as replicas:
        yield replicas


@pytest.fixture
def replicas(started_replicas):
    """Every test also shows that it leaves nothing held."""
    replicas = started_replicas
    for process in (replicas.valkey, *replicas.gateways):
        process.start()
    replicas.server.script = Script()
    replicas.wait_until_sharing()
    yield replicas
    wait_for(lambda: not replicas.in_valkey("held") + replicas.in_valkey("open"), "all to be given back")
