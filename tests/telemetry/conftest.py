import pytest

from tests.gateway.conftest import fake, serve
from tests.operator.conftest import pool
from tests.telemetry.observing import Collector

__all__ = ["fake", "pool", "serve"]


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector
