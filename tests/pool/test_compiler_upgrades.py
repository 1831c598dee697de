from corral_pool.compiler import compile_pool
from corral_pool.snapshot import Snapshot
from tests.pool.builders import endpoint, route, secret


def test_the_fields_of_a_newer_crd_take_nothing_out_of_service():
    url = "http://gpu:11434"
    newer = [endpoint(url=url, later=False), route(backends=[{"model": "smol", "later": 1}], later={})]
    assert compile_pool(newer, pruned=True) == compile_pool([endpoint(url=url), route()])
    assert all(verdict.problems for verdict in compile_pool(newer).verdicts)


def test_a_stored_route_keeps_the_queue_length_that_it_states_and_else_gets_the_default():
    def stored(queue):
        text = '{"routes":[{"name":"chat","names":["chat:latest"],"backends":[{"model":"smol:latest"}]%s}]}'
        return text % queue

    for length in (None, 0, 512, 10_000):
        text = stored("" if length is None else f',"queue":{{"max_length":{length}}}')
        snapshot = Snapshot.model_validate_json(text)
        assert snapshot.routes[0].queue.limit == (10_000 if length is None else length)
        assert snapshot.model_dump_json(exclude_defaults=True) == text
        written = route() if length is None else route(queue={"maxLength": length})
        assert compile_pool([written]).snapshot.digest() == snapshot.digest()


def test_a_stored_route_with_timeouts_gets_the_default_wait_for_a_dead_server():
    snapshot = Snapshot.model_validate_json(
        '{"routes":[{"name":"chat","names":["chat:latest"],"backends":[{"model":"smol:latest"}],'
        '"timeouts":{"idle":7.0}}]}'
    )
    assert snapshot.routes[0].timeouts.unavailable == 30
    assert compile_pool([route(timeouts={"idle": 7})]).snapshot.digest() == snapshot.digest()


def test_a_pool_with_no_new_field_keeps_the_digest_that_an_older_release_gave_it():
    stored = (
        '{"endpoints":[{"name":"gpu","servers":[{"name":"gpu:11434","url":"http://gpu:11434"}],"token":"t"},'
        '{"name":"v","servers":[{"name":"v:80","url":"http://v/llm"}],"protocol":"OpenAI"}],"routes":'
        '[{"name":"chat","names":["chat:latest","gpt-4o:latest"],"backends":[{"model":"smol:latest"}]}]}'
    )
    manifests = [
        endpoint(url="http://gpu:11434", auth={"secretRef": {"name": "up"}}),
        endpoint("v", url="http://v/llm/v1", protocol="OpenAI"),
        route(aliases=["gpt-4o"]),
        secret("up", "upstream", token="t"),
    ]
    digest = "357bf331acb000815ecc6f403bc8cf10bf7cd169044961fac55dba2f3fcaea01"
    assert Snapshot.model_validate_json(stored).digest() == digest
    assert compile_pool(manifests).snapshot.digest() == digest
