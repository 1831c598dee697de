"""What a gateway tells the operator about the endpoints that scale."""

import threading

import pytest

from corral_pool.report import Demand
from corral_pool.snapshot import Backend, DeclaredModel, Queue
from tests.gateway.pools import served_by
from tests.gateway.snapshots import declaring, pod, routed, scaling
from tests.lab.fake_ollama import Runners, Script
from tests.lab.processes import wait_for


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def counts(pool):
    return {name: (each.running, each.waiting) for name, each in pool.report().demand.items()}


def test_running_and_waiting_requests_are_counted_and_then_the_idle_time(pushed, fake, gate):
    pushed.push(scaling(pod(fake(script=Script(gate=gate))), parallel=2), declaring(name="fixed", models=()))
    replies = [pushed.later(pushed.chat) for _ in range(5)]
    wait_for(lambda: counts(pushed) == {"gpu": (2, 3)}, "all five")
    assert pushed.report().demand == {"gpu": Demand(running=2, waiting=3, slots=2, idle_seconds=0)}
    gate.set()
    assert [reply.result().status_code for reply in replies] == [200] * 5
    earlier, later = (pushed.report().demand["gpu"] for _ in range(2))
    assert (later.running, later.waiting) == (0, 0)
    assert 0 < earlier.idle_seconds < later.idle_seconds


def test_slots_that_are_still_being_learned_are_reported_as_such(pushed, fake, gate):
    pushed.push(scaling(pod(fake(script=Script(gate=gate))), parallel=None))
    pushed.wait_for_health("up")
    pushed.later(pushed.chat)
    wait_for(lambda: counts(pushed) == {"gpu": (1, 0)}, "the request to run")
    demand = pushed.report().demand["gpu"]
    assert (demand.slots, demand.may_have_more_slots) == (1, True)


def test_models_that_run_side_by_side_on_one_server_need_no_second(pushed, fake, gate):
    models = ("m:latest", "n:latest")
    server = fake(models=models, loaded=models, script=Script(gate=gate))
    pushed.push(scaling(pod(server), models=models))
    for model in models:
        pushed.later(pushed.chat, model)
    wait_for(lambda: len(server.seen) == 2, "both to run")
    demand = pushed.report().demand["gpu"]
    assert (demand.running, demand.slots) == (2, 2)


def test_listings_and_warm_loads_are_no_demand(pushed, fake):
    server = fake(runners=Runners())
    warm = (DeclaredModel(name="m:latest", warm=True),)
    pushed.push(scaling(pod(server)).model_copy(update={"models": warm}))
    wait_for(lambda: pushed.report().servers[0].loaded, "the warm load")
    assert pushed.http.get("/api/tags").status_code == 200
    assert pushed.http.post("/api/show", json={"model": "m"}).status_code == 200
    assert pushed.report().demand == {"gpu": Demand()}


def test_a_waiting_request_counts_once_for_the_most_preferred_endpoint_that_can_grow(pushed, fake, gate):
    def push(*first, overflow_after):
        route = routed("m:latest").model_copy(update={"queue": Queue(overflow_after=overflow_after)})
        pushed.push(scaling(name="b", priority=1), scaling(*first, name="a", most=1), routes=(route,))

    push(overflow_after=0)
    for _ in range(2):
        pushed.later(pushed.chat, "r")
    pushed.wait_for_queue(2)
    assert counts(pushed) == {"a": (0, 2), "b": (0, 0)}

    server = pod(fake(script=Script(gate=gate)))
    push(server, overflow_after=3600)
    wait_for(lambda: counts(pushed) == {"a": (1, 1), "b": (0, 0)}, "one to run")
    push(server, overflow_after=0)
    assert counts(pushed) == {"a": (1, 0), "b": (0, 1)}


def test_a_request_that_a_fallback_serves_wakes_the_endpoint_that_it_prefers(pushed, fake):
    spare = declaring(pod(fake()), name="spare", priority=1)
    pushed.push(scaling(), spare, scaling(name="last", priority=2))
    pushed.wait_for_health("up")
    assert served_by(pushed.chat()) == "spare"
    demand = pushed.report().demand
    assert (demand["gpu"].idle_seconds is None, demand["last"].idle_seconds is None) == (False, True)


@pytest.mark.parametrize(("priority", "woken"), [(0, True), (1, False)])
def test_a_backend_at_zero_is_woken_for_its_share_of_the_requests(pushed, fake, priority, woken):
    backends = Backend(model="m:latest"), Backend(model="n:latest", priority=priority)
    route = routed().model_copy(update={"backends": backends})
    pushed.push(declaring(pod(fake()), name="fixed"), scaling(models=("n:latest",)), routes=(route,))
    assert served_by(pushed.chat("r")) == "fixed"
    assert (pushed.report().demand["gpu"].idle_seconds is not None) == woken


def test_the_long_poll_ends_on_new_demand_and_else_when_its_time_is_up(pushed):
    pushed.push(scaling())
    assert pushed.report(wait=0.05).demand["gpu"].waiting == 0
    for waiting in (1, 2):
        poll = pushed.later(pushed.report, wait=5)
        pushed.later(pushed.chat)
        assert poll.result().demand["gpu"].waiting == waiting
    assert pushed.http.get(f"{pushed.admin_url}/status", params={"wait": 60}).status_code == 422


def test_a_drained_server_is_confirmed_once_idle_and_demand_waits_for_the_drain_to_end(pushed, fake, gate):
    server = fake(script=Script(gate=gate))
    pushed.push(scaling(pod(server)))
    running = pushed.later(pushed.chat)
    wait_for(lambda: server.seen, "the request")
    pushed.push(scaling(pod(server, drain=True)))
    assert not pushed.report().servers[0].drained
    gate.set()
    assert running.result().status_code == 200
    assert pushed.report().servers[0].drained

    waiting = pushed.later(pushed.chat)
    pushed.wait_for_queue(1)
    assert (counts(pushed), pushed.report().servers[0].drained) == ({"gpu": (0, 1)}, True)
    pushed.push(scaling(pod(server)))
    assert waiting.result().status_code == 200
    assert not pushed.report().servers[0].drained
