import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.api.admin.merging import coverage, merge
from corral_gateway.api.admin.schemas import ReplicaActivity, RequestStatus, StepTotals
from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.history import History


def replica(host, entries=(), problems=()):
    history = History()
    for entry in entries:
        history.add(entry, 1000 + entry.time)
    listed = [*map(RequestStatus.model_validate, entries)]
    return ReplicaActivity(
        host=host,
        port=1,
        problems=problems,
        queues=[{"name": "m", "waiting": 1, "limit": 8, "longest_wait_ms": e.total_ms} for e in entries],
        callers=[{"name": e.caller, "requests": 1, "tokens": e.total_ms, "waiting": 0} for e in entries],
        steps=[*map(StepTotals.model_validate, history.steps(1200))],
        failures=sum(entry.status >= 500 for entry in entries),
        slowest=listed,
        running=[],
        running_count=len(entries),
        latest=listed,
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy"), st.integers(0, 900)), max_size=20))
def test_the_pool_looks_the_same_however_requests_are_spread(requests):
    entries = [
        (host, Entry(n, str(n), caller, "", 200 + 300 * (ms % 2), first_token_ms=ms, total_ms=20 * ms + n))
        for n, (host, caller, ms) in enumerate(requests)
    ]
    spread = merge([replica(name, [entry for host, entry in entries if host == name]) for name in "abc"])
    alone = merge([replica("a", [entry for _, entry in entries])])
    names = {"replicas": True} | {field: {"__all__": {"replica"}} for field in ("slowest", "latest")}
    assert spread.model_dump(exclude=names) == alone.model_dump(exclude=names)
    assert [request.replica for request in spread.latest] == [host for host, _ in reversed(entries)]


def test_a_problem_names_its_replicas_unless_all_have_it():
    merged = merge([replica("a", problems=["Down", "Mixed"]), replica("b", problems=["Stopping", "Down"])])
    assert merged.problems == ["Down", "On b: Stopping", "On a: Mixed"]


@pytest.mark.parametrize(
    ("answered", "known", "has_valkey", "reached", "may_have_peers", "words"),
    [
        (1, 1, False, False, False, "The whole pool: 1 replica"),
        (3, 3, True, True, True, "The whole pool: 3 replicas"),
        (2, 3, True, True, False, "2 of 3 replicas answered"),
        (1, 1, True, False, False, "Valkey is away"),
        (1, 2, False, False, False, "without --valkey, the others"),
        (1, 1, False, False, True, "without --valkey, any others"),
    ],
)
def test_it_says_how_much_of_the_pool_it_is(answered, known, has_valkey, reached, may_have_peers, words):
    is_whole, sentence = coverage(
        answered, known, has_valkey=has_valkey, reached_valkey=reached, may_have_peers=may_have_peers
    )
    assert words in sentence
    assert is_whole == words.startswith("The whole pool")
