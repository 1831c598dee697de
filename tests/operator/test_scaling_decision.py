from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_operator.scaling.decision import History, Hold, Observation, Victim, decide
from corral_pool.report import Demand
from corral_pool.snapshot import Scale

SCALE = Scale(kind="StatefulSet", name="ollama", min=0, max=8, down_after=600)
IDLE = Demand()


def settled(seen, scale=SCALE):
    """The decision once the replicas have been as they are for longer than `downAfter`."""
    return decide(scale, History(seen.replicas), seen, 0)


@pytest.mark.parametrize(
    ("replicas", "serving", "demands", "wanted"),
    [
        (0, 0, [IDLE], 0),
        (0, 0, [Demand(waiting=9, slots=4)], 3),
        (0, 0, [Demand(waiting=900, slots=4)], 8),
        (1, 1, [Demand(running=2, waiting=1, slots=4), Demand(running=2, slots=4)], 2),
        (1, 1, [Demand(running=4, waiting=1, slots=4), None], 2),
        # The second server is starting, and is counted.
        (2, 1, [Demand(running=4, waiting=4, slots=4)], 2),
        # Nothing waits, so these cannot have run at the same moment.
        (1, 1, [Demand(running=4, slots=4), Demand(running=4, slots=4)], 1),
        # With unknown slots, one at a time.
        (0, 0, [Demand(waiting=50)], 1),
        (1, 0, [Demand(waiting=50)], 1),
        (1, 1, [Demand(running=1, waiting=49)], 2),
        (1, 1, [Demand(running=1, waiting=49, slots=1, may_have_more_slots=True)], 2),
        (2, 1, [Demand(running=2, waiting=48, slots=2, may_have_more_slots=True)], 2),
        (2, 2, [Demand(running=3, waiting=1, slots=2, may_have_more_slots=True)], 2),
        # A fallback served it.
        (0, 0, [IDLE, Demand(idle_seconds=599)], 1),
        (0, 0, [Demand(idle_seconds=600)], 0),
    ],
)
def test_up(replicas, serving, demands, wanted):
    assert settled(Observation(replicas, serving, demands)).replicas == wanted


def test_a_first_install_starts_a_server_for_its_models():
    assert settled(Observation(0, 0, [], unstored=True)).replicas == 1
    assert settled(Observation(1, 1, [IDLE], unstored=True)).replicas == 1


def test_down_takes_a_drain_which_demand_or_a_missing_report_cancels():
    seen = Observation(2, 2, [Demand(running=1, slots=4)], Victim())
    assert (settled(seen).replicas, settled(seen).drain) == (2, True)
    seen = replace(seen, victim=Victim(drained=True))
    assert settled(seen).replicas == 1
    for demands in ([Demand(running=4, waiting=1, slots=4)], [Demand(waiting=1, slots=4)], [IDLE, None], []):
        decision = settled(replace(seen, demands=demands))
        assert (decision.replicas, decision.drain) == (2, False)


def test_the_only_server_that_works_stays():
    seen = Observation(2, 1, [Demand(running=1, slots=4)], Victim())
    assert settled(seen).hold == Hold.OTHERS_NOT_SERVING
    assert settled(replace(seen, victim=Victim(serving=False))).drain


def test_the_last_use_outlives_the_gateway_that_saw_it():
    history = settled(Observation(1, 1, [Demand(idle_seconds=100)])).history
    assert [decide(SCALE, history, Observation(1, 1, [IDLE]), now).replicas for now in (499, 500)] == [1, 0]


def test_replicas_above_max_come_down_at_once_even_under_load():
    seen = Observation(9, 9, [Demand(running=36, waiting=9, slots=4)], Victim())
    decision = decide(SCALE, History(), seen, 0)
    assert (decision.desired, decision.drain) == (8, True)


counts = st.integers(0, 10)
demands = st.builds(
    Demand,
    running=st.just(0) | counts,
    waiting=st.just(0) | counts,
    slots=st.integers(0, 4),
    may_have_more_slots=st.booleans(),
    idle_seconds=st.none() | st.integers(0, 1200),
)
steps = st.fixed_dictionaries(
    {
        "seconds": st.sampled_from([0, 1, 200, 599, 600]),
        "demands": st.just([IDLE]) | st.lists(st.none() | demands, max_size=3),
        "victim": st.none() | st.builds(Victim, st.booleans(), st.booleans()),
        "starting": st.integers(0, 2),
        "pulling": st.sampled_from([False, False, True]),
        "unstored": st.sampled_from([False, False, True]),
        "event": st.sampled_from([None] * 6 + ["restart"]) | st.none() | counts,  # a count is set by hand
    }
)


@given(st.integers(0, 3), st.integers(0, 5), counts, st.lists(steps, max_size=30))
def test_any_day(least, room, replicas, day):
    scale = SCALE.model_copy(update={"min": least, "max": max(least + room, 1)})
    history, now, busy = History(), 0, []  # when, and how many servers were raised to or surely in use
    for step in day:
        now += step["seconds"]
        if step["event"] == "restart":
            history = History()
        elif step["event"] is not None:
            replicas, busy = step["event"], []
        serving = max(replicas - step["starting"], 0)
        facts = {name: step[name] for name in ("demands", "victim", "pulling", "unstored")}
        seen = Observation(replicas, serving, **facts)
        decision = decide(scale, history, seen, now)

        assert type(decision.replicas) is type(decision.desired) is int  # True would be `true` in JSON
        assert scale.min <= decision.desired <= scale.max
        assert scale.min <= decision.replicas <= max(scale.max, replicas)
        reports = [each for each in seen.demands if each]
        if requests := sum(each.running + each.waiting for each in reports):
            assert decision.replicas >= 1
            busy.append((now, min(-(-requests // 4), replicas)))
        if decision.replicas > replicas:
            busy.append((now, decision.replicas))
        if decision.replicas < replicas or decision.drain:
            assert reports and len(reports) == len(seen.demands) and not seen.pulling
            assert all(min(count, scale.max) < replicas for at, count in busy if now - at < 600), "it flaps"
            assert replicas > 1 or not seen.unstored
        if decision.replicas < replicas:
            assert decision.replicas == replicas - 1
            assert seen.victim is None or seen.victim.drained
        history, replicas = decision.history, decision.replicas
        history = decide(scale, history, replace(seen, replicas=replicas), now).history

    # Whatever came before, one quiet `downAfter` is enough for all the servers to go.
    history = decide(scale, history, Observation(replicas, replicas, [IDLE]), now).history
    for _ in range(replicas):
        decision = decide(scale, history, Observation(replicas, replicas, [IDLE]), now + 600)
        history, replicas = decision.history, decision.replicas
    assert replicas <= scale.min
