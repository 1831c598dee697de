import pytest

from tests.operator.harness import Pool


@pytest.fixture
def pool(apiserver, namespace, tmp_path):
    with Pool(apiserver, namespace, tmp_path) as pool:
        yield pool
        for operator in pool.operators:
            if operator.log_file.exists():
                assert "Traceback" not in operator.log(), operator.log()
