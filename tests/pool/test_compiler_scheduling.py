"""Slots, priorities, timeouts and queues, from manifests to the snapshot."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from corral_pool.compiler import compile_pool
from corral_pool.manifests import load_pool
from corral_pool.snapshot import Queue, Timeouts
from tests.pool.builders import endpoint, endpoint_slice, manifest, pod, problems, route, service

NAME = "OLLAMA_NUM_PARALLEL"


def container(*values, port=None, **fields):
    env = [{"name": NAME} | (value if isinstance(value, dict) else {"value": value}) for value in values]
    return {"env": env, "ports": port and [{"containerPort": port}], **fields}


def behind_service(pod_spec, **spec):
    return [
        endpoint(service={"name": "ollama"}, **spec),
        service(),
        endpoint_slice(pod("a", "10.0.0.1"), pod("unread", "10.0.0.2")),  # to port 8080
        manifest("v1", "Pod", "a", spec=pod_spec),
    ]


def slots(pod_spec, **spec):
    [compiled] = compile_pool(behind_service(pod_spec, **spec)).snapshot.endpoints
    return [compiled.parallel_on(server) for server in compiled.servers]


def test_endpoint_fields_reach_the_snapshot():
    written = endpoint(url="http://a", parallel=4, maxLoadedModels=2, priority=3, drain=True)
    [found] = compile_pool([written]).snapshot.endpoints
    assert (found.parallel, found.max_loaded_models, found.priority, found.drain) == (4, 2, 3, True)


def test_route_fields_reach_the_snapshot_and_the_rest_keep_their_defaults():
    written = route(timeouts={"firstByte": "1m30s", "idle": 7}, queue={"maxLength": 0})
    [found] = compile_pool([written]).snapshot.routes
    assert found.timeouts == Timeouts(queue=300, first_byte=90, idle=7, plain_reply=3600, unavailable=30)
    assert found.queue == Queue(max_length=0, overflow_after=10)


def test_the_context_fields_reach_the_snapshot():
    pool = compile_pool([endpoint(url="http://a", maxContext=16384), route(truncate=True)]).snapshot
    assert (pool.endpoints[0].max_context, pool.routes[0].truncate) == (16384, True)
    [problem] = problems(endpoint(url="http://a", protocol="OpenAI", maxContext=16384))
    assert "maxContext needs protocol Ollama" in problem.message


def test_the_wait_for_a_dead_server_may_be_zero():
    for written, seconds in (("2m", 120), (0, 0), ("0s", 0)):
        [found] = compile_pool([route(timeouts={"unavailable": written})]).snapshot.routes
        assert found.timeouts == Timeouts(unavailable=seconds)


def test_a_timeout_of_zero_is_refused_by_name():
    [problem] = problems(route(timeouts={"plainReply": "0s"}))
    assert problem.field == "spec.timeouts.plainReply"
    assert "above 0" in problem.message


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((text, 4) for text in ("4", " 4\n", '"4"', "'4'", "004")),
        ("0", 1),
        *((text, None) for text in ("", "-4", "+4", "4.0", "0x4", "1_0", "\u0664", '" 4"', "$(N)")),
        (str(2**63), None),
        ("5000", 1024),
        ({"valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}}, None),
    ],
)
def test_the_variable_is_read_as_ollama_reads_it(value, expected):
    assert slots({"containers": [container(value)]}) == [expected, None]


@given(st.text() | st.integers().map(str))
def test_any_text_gives_a_usable_number_or_leaves_it_to_be_learned(value):
    assert slots({"containers": [container(value)]})[0] in (None, *range(1, 1025))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [container("2", port=11434), container("3", port=8080)]}, 3),
        ({"containers": [container("2"), container(port=8080)]}, None),
        ({"containers": [container(), container("2")]}, 2),
        ({"containers": [container("2"), container("3")]}, None),
        ({"containers": [container("2", "3")]}, 3),
        ({"containers": [container()], "initContainers": [container("2")]}, None),
        ({"containers": [container()], "initContainers": [container("2", restartPolicy="Always")]}, 2),
        ({"containers": [None, {"env": 3, "ports": ["x"]}]}, None),
        (None, None),
    ],
)
def test_which_container_counts(spec, expected):
    assert slots(spec)[0] == expected


def test_the_endpoint_wins_over_the_pod():
    spec = {"containers": [container("4")]}
    assert slots(spec, parallel=2) == [2, 2]
    assert slots(spec, protocol="OpenAI") == [32, 32]


def test_pods_are_read_from_files(tmp_path):
    (tmp_path / "pool.yaml").write_text(yaml.safe_dump_all(behind_service({"containers": [container("4")]})))
    loaded = load_pool([tmp_path])
    assert loaded.problems == []
    assert [server.parallel for server in loaded.snapshot.endpoints[0].servers] == [4, None]
