from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from corral_pool import pulls
from corral_pool.pulls import Pull, PullTracker, backoff
from corral_pool.store import SILENCE_SECONDS, Progress


def layer(completed):
    return Progress("pulling a", "sha256:a", 100, completed)


@given(st.integers(1, 20) | st.integers(1, 10**6))
def test_backoff_doubles_up_to_its_limit(failures):
    assert backoff(1) == pulls.FIRST_BACKOFF
    assert backoff(failures + 1) == min(2 * backoff(failures), pulls.LONGEST_BACKOFF)


@given(st.lists(st.tuples(st.lists(st.integers(0, 100), max_size=5), st.text()), min_size=1, max_size=8))
def test_a_pull_that_keeps_failing_comes_to_rest(cycle):
    tracker, now, shown = PullTracker("m"), 0.0, []
    for _ in range(12):
        shown.append([])
        for steps, error in cycle:
            tracker.begin()
            for completed in steps:
                now += 10
                tracker.on_progress(layer(completed), now)
                shown[-1].append(tracker.status)
            tracker.failed(error, now)
            assert now + pulls.FIRST_BACKOFF <= tracker.due <= now + pulls.LONGEST_BACKOFF
            shown[-1].append(tracker.status)
    assert [pull.state for pull, _ in groupby(pull for later in shown[1:] for pull in later)] == ["Failed"]


def test_only_new_bytes_or_a_new_step_are_a_sign_of_life():
    tracker = PullTracker("m")
    tracker.begin()
    steps = [layer(15), layer(15), layer(55), *[Progress("verifying sha256 digest")] * 2]
    timeout = [tracker.on_progress(step, 0) for step in steps]
    assert timeout == [pulls.STALL_SECONDS, None, pulls.STALL_SECONDS, SILENCE_SECONDS, None]
    assert tracker.status == Pull("m", "Pulling", 10)  # the second figure came too soon


def test_a_failure_shows_no_signed_url_and_ends_when_an_attempt_gets_further():
    tracker = PullTracker("m")
    tracker.failed('Get "https://cdn/blob?sig=secret": port 1001', 0)
    tracker.failed('Get "https://cdn/blob?sig=other": port 1002', 0)
    assert tracker.status == Pull("m", "Failed", 0, 'Get "https://cdn/blob": port 1001')
    tracker.begin()
    tracker.on_progress(layer(30), 0)
    assert tracker.status == Pull("m", "Pulling", 30)
