from corral_pool.compiler import compile_pool
from tests.pool.builders import endpoint, route


def test_the_fields_of_a_newer_crd_take_nothing_out_of_service():
    url = "http://gpu:11434"
    newer = [endpoint(url=url, later=False), route(backends=[{"model": "smol", "later": 1}], later={})]
    assert compile_pool(newer, pruned=True) == compile_pool([endpoint(url=url), route()])
    assert all(verdict.problems for verdict in compile_pool(newer).verdicts)
