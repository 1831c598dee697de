import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.gateway.pools import Pool, PushedPool
from tests.lab.fake_ollama import FakeOllama


@pytest.fixture
def fake():
    """Starts a FakeOllama with the given fields."""
    with ExitStack() as stack:
        yield lambda **fields: stack.enter_context(FakeOllama(**fields))


@pytest.fixture
def serve(tmp_path, fake):
    """Starts `corral serve -f` on the given manifests. It stops before the fakes do."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(*manifests, args=(), **options):
            return stack.enter_context(Pool(tmp_path / f"pool-{next(numbers)}", manifests, *args, **options))

        yield start


@pytest.fixture
def pushed(tmp_path, fake):
    """A gateway that the test pushes snapshots to. Its `later` runs a call in a thread."""
    with ThreadPoolExecutor(16) as threads, PushedPool(tmp_path / "pushed") as pool:
        pool.later = threads.submit
        yield pool
