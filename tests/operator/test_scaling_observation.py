import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_operator.last_good import with_access_of
from corral_operator.reports import Reading
from corral_operator.scaling.observation import StoredModels, observe, removal_order
from corral_operator.scaling.scaler import with_plans
from corral_operator.scaling.worker import Plan
from corral_pool.names import model_key
from corral_pool.pulls import Pull
from corral_pool.report import Report, ServerReport
from corral_pool.snapshot import DeclaredModel, Endpoint, ModelDetails, Scale, Server, Snapshot


def endpoint(*ordinals, problem="", **fields):
    return Endpoint(
        name="gpu",
        servers=[Server(name=f"o-{number}", url=f"http://{number}") for number in ordinals],
        models=[DeclaredModel(name="m:latest", problem=problem)],
        scale=Scale(kind="StatefulSet", name="o", min=0, max=20),
        **fields,
    )


@pytest.mark.parametrize(
    ("ordinals", "replicas", "surplus", "victim"),
    [
        (range(11), 11, [], "o-10"),
        ([0, 1], 3, [], None),  # the last has not started
        ([0, 2], 3, [], "o-2"),
        ([0, 1, 2], 2, ["o-2"], "o-1"),
        ([0], 0, ["o-0"], None),
        ([5, 6], 2, [], "o-6"),  # with ordinals.start
        (["other-0"], 0, [], None),
    ],
)
def test_removal_order(ordinals, replicas, surplus, victim):
    order = removal_order(endpoint(*ordinals), replicas)
    assert ([server.name for server in order.surplus], order.victim and order.victim.name) == (
        surplus,
        victim,
    )


@given(st.integers(0, 3), st.sets(st.integers(0, 5)), st.integers(0, 6))
def test_a_pod_that_stays_is_never_surplus(start, present, replicas):
    order = removal_order(endpoint(*(start + number for number in present)), replicas)
    assert all(int(server.name[2:]) >= start + replicas for server in order.surplus)


@pytest.mark.parametrize(
    ("state", "health", "drain", "pulling"),
    [
        ("Pulling", "up", False, True),
        ("Waiting", "up", False, True),
        ("Failed", "up", False, False),
        ("Waiting", "down", False, False),
        ("Waiting", "up", True, False),
    ],
)
def test_only_a_pull_that_can_end_holds_a_server(state, health, drain, pulling):
    readings = [Reading(Report(servers=[ServerReport(endpoint="gpu", name="o-0", health=health)]))]
    seen = observe(endpoint(0, drain=drain), 1, readings, lambda *_: [Pull("m", state)], None, False)
    assert seen.pulling == pulling
    assert seen.demands == [None], "a gateway that tells of no demand has not reported"


def test_a_model_needs_a_server_until_it_is_described_fails_or_proves_to_have_no_details():
    described = Snapshot(model_details=[ModelDetails(name=model_key("m"), entry="{}", show="{}")])
    assert not StoredModels().any_unstored(endpoint(), described, [], 0)
    assert not StoredModels().any_unstored(endpoint(problem="no such model"), Snapshot(), [], 0)
    stored, up = StoredModels(), [ServerReport(endpoint="gpu", name="o-0", health="up", models=["m:latest"])]
    moments = [(0, []), (900, []), (901, up), (960, up), (961, up), (2000, [])]
    found = [stored.any_unstored(endpoint(), Snapshot(), servers, now) for now, servers in moments]
    assert found == [True, True, True, True, False, False]


def test_a_drain_holds_in_every_endpoint_with_the_pod_but_not_in_a_last_good_snapshot():
    own = endpoint(0, 1)
    snapshot = Snapshot(endpoints=[own, Endpoint(name="other", servers=own.servers)])
    planned = with_plans(snapshot, {"gpu": Plan(victim=own.servers[1])})
    assert [[server.drain for server in each.servers] for each in planned.endpoints] == [[False, True]] * 2
    assert with_access_of(snapshot, planned).digest() == snapshot.digest()
