"""What the scheduler does with a context's size over time."""

from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.contexts import NO_MEMORY_SECONDS, UNNEEDED_SECONDS
from corral_gateway.scheduling.fleet import HostConfig
from corral_gateway.scheduling.ticket import Ending, peer_ticket
from tests.scheduling.bench import Bench, where

sizes = st.integers(1, 300_000)


def _ran(bench, context=0, **seen):
    """The `num_ctx` of one request, and whether it took a load."""
    ticket = bench.ask(context=context)
    lease = ticket.lease
    bench.sees(bench.done(ticket), "m", context=lease.num_ctx or 4096, **seen)
    return lease.num_ctx, lease.cold


def _after_a_growth_that_pushed_a_model_out():
    bench = Bench("a")
    _ran(bench)
    bench.sees("a", "m", "other", context=4096)
    assert _ran(bench, 20_000) == (32768, True)
    return bench


def _later(bench, seconds):
    bench.now += seconds
    bench.sees("a", "m", context=32768)


@given(sizes, st.just(0) | sizes, sizes, st.none() | sizes, st.none() | sizes)
def test_a_load_holds_what_is_wanted_as_far_as_it_may(wanted, floor, trained, most, default):
    server_model = Bench("a", max_context=most).server_model("a")
    server_model.contexts.trained, server_model.contexts.default = trained, default
    candidate = Candidate(server_model, floor=floor)
    if (num_ctx := candidate.num_ctx_for(wanted)) or default:
        size = min(num_ctx or default, trained)
        assert min(max(wanted, floor), candidate.most) <= size <= candidate.most
        assert size <= max(most or trained, default or 0)
        assert size <= max(2 * wanted, floor, default or 0, 4096)


def test_a_size_that_pushed_others_out_goes_back_ten_minutes_after_it_was_last_needed():
    bench = _after_a_growth_that_pushed_a_model_out()
    for context in (20_000, 0):
        _later(bench, UNNEEDED_SECONDS - 5)
        assert _ran(bench, context) == (32768, False)
    _later(bench, 10)
    assert _ran(bench) == (None, True)
    assert bench.hosts["a"].room is None  # so that the other model may come back beside it


def test_it_goes_back_in_the_background_if_no_request_comes():
    bench = _after_a_growth_that_pushed_a_model_out()
    usual = Candidate(bench.server_model("a"))
    assert bench.scheduler.warm(usual, bench.now) == []
    _later(bench, UNNEEDED_SECONDS + 1)
    [load] = bench.scheduler.warm(usual, bench.now)
    assert (load.lease.num_ctx, load.lease.cold) == (None, True)


def test_a_long_prompt_goes_where_its_context_is_loaded():
    bench = Bench("a", "b")
    bench.sees("a", "m", context=4096)
    bench.sees("b", "m", context=32768)
    ticket = bench.ask(context=20_000)
    assert (where(ticket), ticket.lease.cold, ticket.lease.num_ctx) == ("b", False, 32768)


def test_a_size_that_harms_nobody_stays():
    bench = Bench("a")
    _ran(bench, 20_000)
    _later(bench, 10 * UNNEEDED_SECONDS)
    assert _ran(bench) == (32768, False)


def test_short_prompts_leave_a_spilled_runner_to_the_long_ones():
    bench = Bench("a", "b")
    long = bench.ask(context=20_000)
    host = bench.done(long)
    bench.sees(host, "m", context=32768, gpu_share=0.7)
    assert where(bench.ask()) != host
    again = bench.ask(context=20_000)
    assert (where(again), again.lease.cold) == (host, False)


def test_a_model_that_is_never_wholly_on_a_gpu_does_not_go_back_and_forth():
    for share in (0.0, 0.6):
        bench = Bench("a")
        _ran(bench, gpu_share=share)
        _ran(bench, 20_000, gpu_share=share / 2)
        assert _ran(bench, gpu_share=share / 2) == (32768, False)


def test_one_lack_of_memory_counts_for_its_endpoints_servers_and_for_a_while():
    bench = Bench("a", "b", "c", endpoint="pods")
    bench.hosts["other"] = bench.scheduler.set_host("other", HostConfig(endpoint="other"))
    ticket = bench.ask(bench.plan(priorities={"other": 1}), context=20_000)
    bench.fails(ticket, Ending.TOO_LARGE)
    assert (where(ticket), ticket.lease.num_ctx) == ("other", 32768)
    assert {Candidate(bench.server_model(name)).most for name in "abc"} == {16384}
    bench.now += NO_MEMORY_SECONDS
    bench.sees("a")
    assert Candidate(bench.server_model("a")).most > 32768


def test_a_peers_growth_is_followed_though_its_earlier_slot_is_still_on_record():
    bench = Bench("a")
    _ran(bench, 5000)
    tickets = peer_ticket(), peer_ticket()
    for ticket, size in zip(tickets, (8192, 16384), strict=True):
        bench.scheduler.adopt(
            ticket, Candidate(bench.server_model("a"), (), size, fixed=True), None, bench.now
        )
    for ticket in tickets:
        bench.done(ticket)
    assert _ran(bench) == (16384, False)
