"""What a gateway's metrics and status say of an endpoint with no servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from corral_pool.snapshot import Key, Scale, hash_key
from tests.gateway.pools import PushedPool, bearer, key_of
from tests.gateway.snapshots import DETAILS, declaring, pod, routed, scaling
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import free_port


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with PushedPool(tmp_path_factory.mktemp("zero")) as pool:
        yield pool


def push(pool, endpoint, **fields):
    admin = Key(name="boss", sha256=hash_key(key_of("boss").encode()), admin=True)
    pool.push(endpoint, routes=[routed("m:latest")], keys=[admin], keys_required=True, **fields)


def problems(pool):
    return pool.http.get(f"{pool.admin_url}/status", headers=bearer("boss")).json()["problems"]


def test_a_chosen_zero_is_no_problem_and_a_request_shows_as_wanted(pool):
    push(pool, scaling())
    assert problems(pool) == []
    assert pool.metric("corral_model_on_demand") == 2
    assert 'corral_model_ready_servers{model="m:latest"} 0' in pool.metrics()
    assert 'corral_endpoint_wanted{ollama_endpoint="gpu"} 0' in pool.metrics()
    with ThreadPoolExecutor() as threads, FakeOllama() as server:
        reply = threads.submit(pool.chat)
        pool.wait_for_queue(1)
        assert pool.metric("corral_endpoint_wanted") == 1
        push(pool, scaling(pod(server)))
        assert reply.result().status_code == 200


@pytest.mark.parametrize(
    ("endpoint", "details"),
    [
        (declaring(), [DETAILS]),
        (declaring(scale=Scale(kind="StatefulSet", name="gpu", min=1, max=2)), [DETAILS]),
        (scaling(drain=True), [DETAILS]),
        (scaling(problem="no such model"), []),
        (scaling(pod(f"http://127.0.0.1:{free_port()}", "new", ready=False), problem="disk full"), [DETAILS]),
    ],
)
def test_any_other_zero_is_one(pool, endpoint, details):
    pool.push()  # or it would remember the models of an earlier test's Pod
    push(pool, endpoint, model_details=details)
    assert "No server can run: m:latest, r:latest" in problems(pool)
    assert pool.metric("corral_model_on_demand") == 0


def test_a_model_that_was_pulled_by_hand_is_not_missed_at_a_chosen_zero(pool):
    with FakeOllama(models=("m:latest", "extra:latest")) as server:
        push(pool, scaling(pod(server)))
        pool.wait_for_health("up")
        push(pool, scaling(pod(server, ready=False, terminating=True)))
    push(pool, scaling())
    assert problems(pool) == []
    assert 'corral_model_ready_servers{model="extra:latest"}' not in pool.metrics()
    assert pool.chat("extra").status_code == 404
