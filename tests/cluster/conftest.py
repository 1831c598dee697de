"""Fixtures for tests on a real node. scripts/test-cluster starts the node and runs them.

pool           a working pool, shared by one file's tests, or by all those in shared_pool/
new_namespace  makes an empty namespace, for a test that installs the chart its own way
without_crds   a cluster that has none of Corral's CRDs
site           a pool with sidecars and the example Ollama, shared by one file's tests
servers        a pool of the chart's own Ollama servers, shared by one file's tests
"""

import pytest

from tests.cluster.chart_servers import ChartServers
from tests.cluster.kube import CRDS, Cluster
from tests.cluster.node.layout import NODE_IP
from tests.cluster.pool import Pool
from tests.cluster.site import Site
from tests.cluster.target import Target
from tests.lab.models import store
from tests.lab.registry import Registry

_live_namespaces = []


@pytest.fixture(scope="session")
def cluster():
    target = Target.from_environment()
    if target is None:
        pytest.exit("Run these tests with scripts/test-cluster.", pytest.ExitCode.USAGE_ERROR)
    return Cluster(target)


@pytest.fixture
def new_namespace(cluster, request):
    return lambda: _create_namespace(cluster, request)


@pytest.fixture(scope="session")
def namespace_for(cluster):
    """Makes a namespace that lasts as long as the fixture whose `request` it is given."""
    return lambda request: _create_namespace(cluster, request)


@pytest.fixture
def without_crds(cluster):
    if not cluster.target.disposable:
        pytest.skip("it would delete the CRDs, and with them every pool's resources")
    cluster.kubectl("delete", "--ignore-not-found", "--filename", CRDS)
    yield
    cluster.kubectl("delete", "--ignore-not-found", "--filename", CRDS)


@pytest.fixture(scope="module")
def pool(cluster, request):
    return Pool(_create_namespace(cluster, request))


@pytest.fixture(scope="module")
def site(cluster, request):
    if not cluster.target.disposable:
        pytest.skip("it serves a registry from the node, and kills the node's processes")
    namespace, apps, servers = (_create_namespace(cluster, request) for _ in range(3))
    with Registry(store(), NODE_IP) as registry:
        yield Site(namespace, apps, servers, registry)
    namespace.helm("uninstall", "corral")  # the webhook is outside the namespace


@pytest.fixture(scope="module")
def servers(cluster, request):
    if not cluster.target.disposable:
        pytest.skip("it deletes the CRDs, serves a registry from the node, and kills the node's processes")
    cluster.kubectl("delete", "--ignore-not-found", "--filename", CRDS)
    with Registry(store(), NODE_IP) as registry:
        yield ChartServers(_create_namespace(cluster, request), registry)


def _create_namespace(cluster, request):
    namespace = cluster.create_namespace()
    _live_namespaces.append(namespace)
    request.addfinalizer(namespace.delete)
    request.addfinalizer(lambda: _live_namespaces.remove(namespace))
    return namespace


def pytest_collection_modifyitems(items):
    """The site's tests go last: they stop the API server, and controllers then lag for up to a minute."""
    items.sort(key=lambda item: item.path.name == "test_site.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Adds Pods, statuses and logs to a failure, since the node is gone by the time someone reads it."""
    report = yield
    if report.failed:
        for namespace in _live_namespaces:
            report.sections.append((f"namespace {namespace.name}", namespace.describe()))
    return report
