"""The pytest plugin behind `--quick`, which leaves out the slow tests. `scripts/test` passes it.

A test is slow if it asks the lab for a program outside `QUICK_GROUPS`, needs an API server and is not one
of the CRDs' tests, or has the mark `slow`. It is reported as skipped, with the reason.

The plugin also says which tests have their gateways forked.
"""

import inspect

import pytest

from tests.lab import tools
from tests.lab.corral import Gateway

# scripts/test names these too, to fetch them before any test's clock runs.
QUICK_GROUPS = ("kubernetes", "valkey")
# These hundreds of short tests share one API server. Most other users of one also start an operator.
CRD_TESTS = tools.ROOT / "tests/pool/test_crds.py"
# Their tests start hundreds of gateways. The other folders, and the tests marked slow, run the real command.
FORKING_FOLDERS = ("gateway", "sessions", "sharing", "status", "telemetry", "usage")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need slow real parts")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only without --quick, as in `scripts/test --all`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        for item in items:
            if item.get_closest_marker("slow") or (_needs_api_server(item) and item.path != CRD_TESTS):
                item.add_marker(pytest.mark.skip(reason="slow: run scripts/test --all"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    many = item.path.parent.name in FORKING_FOLDERS and not item.get_closest_marker("slow")
    Gateway.may_fork = item.config.getoption("quick") or many


def _needs_api_server(item):
    """The shared one, or one that the test starts itself."""
    return "apiserver" in item.fixturenames or "ApiServer" in inspect.unwrap(item.function).__code__.co_names


@pytest.fixture(scope="session", autouse=True)
def quick_lab(request):
    """Under `--quick`, the lab skips a test that asks for a slow program."""

    def skip_if_slow(group):
        if group not in QUICK_GROUPS:
            pytest.skip(f"needs {group}: run scripts/test --all")

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(tools, "before_use", skip_if_slow)
        yield
