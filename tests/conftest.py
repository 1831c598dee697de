import itertools
import signal

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.common.namespace import UNSHARE
from tests.lab.kube import ApiServer
from tests.lab.ollama import Ollama
from tests.lab.processes import CommandError, run

pytest_plugins = ["tests.tiers", "tests.fake_profile"]

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "corral", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("corral")

# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_namespace_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    """Shared by all tests. One that stops a server or changes its models starts its own."""
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def second_ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kube")) as server:
        server.install_crds()
        yield server


@pytest.fixture
def may_unshare():
    try:
        run([*UNSHARE, "true"])
    except (CommandError, FileNotFoundError):
        pytest.skip("this system lets no user make a network namespace")


@pytest.fixture
def namespace(apiserver):
    """A new, empty namespace."""
    name = f"test-{next(_namespace_numbers)}"
    apiserver.kubectl("create", "namespace", name)
    return name
