import pytest

from tests.cluster.pool import Pool


@pytest.fixture(scope="package")
def pool(namespace_for, request):
    return Pool(namespace_for(request))
