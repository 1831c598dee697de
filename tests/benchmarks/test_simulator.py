"""The simulated server's rules. Those that a real Ollama can show are in test_simulator_contract.py."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.prompts import as_bytes, shared
from benchmarks.fleet.server import EMBEDDER, KEEP_ALIVE, WARM_LOAD, Machine, Request, Server
from benchmarks.throughput.client import as_text

LOAD = 2.0
MODELS = ("a", "b", EMBEDDER)

prompts = st.lists(st.integers(0, 2), max_size=4).flatmap(
    # A segment's number tells its place, so that two in a row are never the same.
    lambda picks: st.tuples(
        *(st.tuples(st.just(3 * at + n), st.integers(1, 3)) for at, n in enumerate(picks))
    )
)
machines = st.builds(
    Machine,
    parallel=st.integers(1, 4),
    most_models=st.integers(1, 3),
    slowdown=st.sampled_from([0, 0.3, 1]),
    profile=st.sampled_from(["0.24", "new"]),
)
requests = st.builds(Request, st.sampled_from(MODELS), prompts, st.integers(0, 200), unloads=st.booleans())


def server_with(**machine):
    return Server(Clock(), dict.fromkeys(MODELS, LOAD), Machine(**machine))


def served(server, *requests):
    """Sends the requests at once, and lets them end."""
    for request in requests:
        server.send(request)
    server.clock.run(server.clock.now + 100)
    assert not server.open_requests
    return requests


def cached_in_turn(server, *prompts):
    return [served(server, Request("a", prompt))[0].cached for prompt in prompts]


@settings(derandomize=True, deadline=None)
@given(prompts, prompts)
def test_bytes_and_text_share_what_their_prompts_share(one, other):
    for encode in (as_bytes, as_text):
        same = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(encode(one), encode(other), strict=False)
        )
        assert len([*same]) // 4 == shared(one, other)


@settings(derandomize=True, deadline=None)
@given(machines, st.lists(st.tuples(st.floats(0, 3), requests), max_size=20))
def test_every_request_ends_once_within_the_limits_and_its_durations_add_up(machine, script):
    server = Server(Clock(), dict.fromkeys(MODELS, LOAD), machine)
    clock, ends = server.clock, []
    for pause, request in script:
        clock.run(clock.now + pause)
        request.on_done = lambda request=request: ends.append((request, clock.now))
        server.send(request)
        assert len(server.runners) <= machine.most_models
    clock.run(clock.now + 1000)

    assert sorted(id(request) for request, _ in ends) == sorted(id(request) for _, request in script)
    for request, end in ends:
        assert request.total_seconds == pytest.approx(end - request.arrived)
        parts = request.load_seconds + request.prompt_seconds + request.output_seconds
        assert parts <= request.total_seconds + 1e-6
        assert request.output_seconds >= machine.writing(request.output) - 1e-6
        assert request.cached < max(request.tokens, 1)
    assert not server.loaded()


def test_requests_slow_each_other_only_while_they_overlap():
    short, long = served(server_with(slowdown=0.5), Request("a", (), 50), Request("a", (), 150))
    assert short.output_seconds == pytest.approx(1.5)
    assert long.output_seconds == pytest.approx(1.5 + 2)


def test_requests_for_different_models_slow_each_other_too():
    server = server_with(slowdown=0.5)
    served(server, Request("a"), Request("b"))
    both = served(server, Request("a", (), 50), Request("b", (), 50))
    assert [request.output_seconds for request in both] == pytest.approx([1.5, 1.5])


def test_a_load_is_in_the_load_time_of_all_who_wait_for_it():
    server = server_with()
    cold = served(server, Request("a"), Request("a"))
    assert [request.load_seconds for request in cold] == pytest.approx([LOAD] * 2)
    assert served(server, Request("a"))[0].load_seconds == pytest.approx(WARM_LOAD)


def test_a_request_that_waits_in_the_server_starts_the_moment_the_slot_is_free():
    server = server_with(parallel=1)
    served(server, Request("a"))
    _, second = served(server, Request("a", (), 50), Request("a", (), 50))
    assert second.total_seconds == pytest.approx(WARM_LOAD + 2)


def test_an_idle_model_expires():
    server = server_with()
    served(server, Request("a"))
    assert server.loaded() == {"a": pytest.approx(LOAD + KEEP_ALIVE)}
    server.clock.run(KEEP_ALIVE + 10)
    assert not server.loaded()


@pytest.mark.parametrize("profile", ["0.24", "new"])
def test_a_preamble_is_read_once(profile):
    one, other = ((1, 900), (2, 100)), ((1, 900), (3, 100))
    assert cached_in_turn(server_with(profile=profile), one, other) == [0, 900]


@pytest.mark.parametrize(("profile", "cached"), [("0.24", 0), ("0.30", 1000), ("new", 1000)])
def test_newer_servers_keep_a_displaced_prompt(profile, cached):
    turns = ((1, 1000),), ((2, 1000),), ((1, 1100),)
    assert cached_in_turn(server_with(parallel=1, profile=profile), *turns)[-1] == cached


def test_a_newer_server_drops_the_oldest_prompts_beyond_its_budget():
    server = server_with(parallel=1, profile="new")
    chats = [((number, 30_000),) for number in range(4)]
    cached_in_turn(server, *chats)
    assert cached_in_turn(server, chats[1], chats[0]) == [29_999, 0]


@pytest.mark.parametrize(("profile", "kept"), [("0.24", [2]), ("new", [1, 2])])
def test_a_match_of_under_a_tenth_takes_a_slot_only_on_the_old_server(profile, kept):
    server = server_with(profile=profile)
    cached_in_turn(server, ((0, 50), (1, 950)), ((0, 50), (2, 950)))
    assert [slot.prompt[-1][0] for slot in server.runners["a"].slots if slot.prompt] == kept
