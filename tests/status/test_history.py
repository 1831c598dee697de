import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.history import STEPS, History


def entry(status=200, **fields):
    return Entry(0, "id", "ann", "/api/chat", status, **fields)


def test_a_long_answer_is_spread_over_the_time_it_took():
    history = History()
    history.add(entry(completion_tokens=200, output_ms=20_000), 1002.5)
    assert [step.output_tokens for step in history.steps(1003)[-6:]] == [0, 25, 50, 50, 50, 25]


def test_an_answer_longer_than_the_ring_overwrites_nothing():
    history = History()
    history.add(entry(completion_tokens=36_000, output_ms=3_600_000), 5000)
    steps = history.steps(5000)
    assert [step.output_tokens for step in steps] == [50] * STEPS + [0]
    assert steps[-1].tokens == {"ann": 36_000}


def test_a_step_keeps_its_worst_and_is_forgotten_after_five_minutes():
    history, slow = History(), entry(502, first_token_ms=900, total_ms=950)
    for ended in (entry(first_token_ms=100, total_ms=200), slow, entry(429)):
        history.add(ended, 1000)
    step = history.steps(1304)[0]
    assert (step.first_tokens, step.first_token_ms, step.worst_first_token_ms) == (2, 1000, 900)
    assert (step.slowest, step.failures, step.requests) == (slow, 1, {"ann": 3})
    assert not any(step.requests for step in history.steps(1305))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(1000, 1200), st.integers(0, 5000), st.integers(0, 90_000))))
def test_no_token_is_lost_or_counted_twice(requests):
    history = History()
    for now, tokens, ms in sorted(requests):
        history.add(entry(completion_tokens=tokens, output_ms=ms), now)
    total = sum(step.output_tokens for step in history.steps(1200))
    assert total == pytest.approx(sum(tokens for _, tokens, _ in requests))
