import pytest

from corral_gateway.scheduling.ticket import Denial, Ending
from tests.scheduling.bench import Bench, text, warm_bench, where


def test_each_chat_returns_to_its_cache_and_a_new_one_spares_it():
    bench = warm_bench("a", "b")
    first = [bench.done(bench.ask(prompt=text(chat))) for chat in (1, 2)]
    assert sorted(first) == ["a", "b"]
    for chat in (2, 2, 1):
        turn = bench.ask(prompt=text(chat, 8400))
        assert turn.lease.reason == "cached prefix"
        assert bench.done(turn) == first[chat - 1]


@pytest.mark.parametrize(("load", "expected"), [(0.5, "b"), (60, None)])
def test_a_busy_server_is_waited_for_only_if_that_beats_a_load(load, expected):
    bench = Bench("a", "b")
    bench.done(bench.ask(), 200, load=load, prompt=0.1, output=10)
    bench.wait(600)
    assert where(bench.ask()) == "a"
    assert where(bench.ask()) == expected


def test_a_request_stops_waiting_behind_an_answer_that_goes_on_and_on():
    bench = Bench("a", "b")
    bench.done(bench.ask(), 200, load=10, prompt=0.1, output=2)
    bench.ask()
    second = bench.ask()
    assert where(second) is None
    bench.wait(20)
    assert [bench.done(load, load=10) for load in bench.preloads] == ["b"]
    assert where(second) == "b"


def test_a_lease_that_only_loaded_the_model_leaves_no_prefix():
    bench = warm_bench("a")
    bench.done(bench.ask(prompt=text(1)), load=1)
    assert bench.ask(prompt=text(1)).lease.reason == "loaded"


def test_a_slow_server_gets_only_what_helps():
    bench = warm_bench("gpu", "cpu")
    for ticket in [bench.ask(), bench.ask()]:
        bench.done(ticket, 200, prompt=0.1, output=40 if where(ticket) == "cpu" else 1)
    assert [where(bench.ask()) for _ in range(3)] == ["gpu", None, None]
    crowd = [bench.ask() for _ in range(30)]
    bench.wait(0.25)
    assert [where(ticket) for ticket in crowd].count("cpu") == 1


def test_waiting_requests_are_grouped_by_model():
    bench = Bench("a", max_loaded=1)
    tickets, order = {bench.ask(model): model for model in "xyxyxy"}, ""
    while running := [ticket for ticket in tickets if ticket.lease]:
        order += tickets[running[0]]
        bench.done(running[0])
    assert order == "xxxyyy"


def test_a_stream_of_requests_for_the_loaded_model_does_not_starve_a_swap():
    bench = Bench("a", max_loaded=1, parallel=2)
    running = [bench.ask("x"), bench.ask("x")]
    other = bench.ask("y")
    for _ in range(30):
        running.append(bench.ask("x"))
        bench.wait(1)
        if running[0].lease:
            bench.done(running.pop(0))
    assert where(other) == "a"


def test_a_load_takes_the_place_of_the_model_that_is_missed_least():
    bench = Bench("a", max_loaded=2)
    bench.sees("a", "busy", "stale")
    bench.done(bench.ask("busy"))
    assert bench.ask("new").lease.unload is bench.server_model("a", "stale")


def test_how_many_models_fit_is_learned_from_an_eviction():
    bench = Bench("a")
    bench.sees("a", "x")
    bench.done(bench.ask("y"))
    bench.sees("a", "y")
    bench.ask("y")
    assert where(bench.ask("x")) is None
    bench.sees("a", "x", "y")
    bench.wait(0.25)
    assert bench.hosts["a"].running == 2


def test_loads_that_may_not_fit_go_one_at_a_time_so_that_a_probe_sees_each():
    bench = Bench("a")
    first, second = bench.ask("x"), bench.ask("y")
    bench.done(first)
    assert where(second) is None
    bench.sees("a", "x")
    assert where(second) == "a"
    bench.sees("a")
    assert bench.hosts["a"].fits == 1


def test_a_model_that_expired_teaches_no_limit():
    bench = Bench("a")
    bench.sees("a", "x", expires=bench.now)
    bench.done(bench.ask("y"))
    bench.sees("a", "y")
    bench.ask("y")
    assert where(bench.ask("x")) == "a"


def test_another_fixed_num_ctx_is_a_reload():
    bench = Bench("a", "b", parallel=2)
    large = bench.plan(contexts={"a": 8192, "b": 8192})
    first = bench.done(bench.ask())
    ticket = bench.ask(large)
    assert (where(ticket) != first, ticket.lease.reason) == (True, "cold load")


def test_a_prompt_waits_for_the_context_that_fits_it():
    bench = Bench("small", "large")
    plan = bench.plan(contexts={"small": 4096, "large": 32768})
    assert [where(bench.ask(plan, text(n, 40_000))) for n in range(2)] == ["large", None]
    assert where(bench.ask(plan)) == "small"


def test_a_higher_priority_takes_only_the_overflow():
    bench = warm_bench("gpu", "cpu")
    plan = bench.plan(priorities={"cpu": 1}, overflow_after=12)
    tickets = [bench.ask(plan) for _ in range(5)]  # of 5 s each, until it knows better
    assert [where(ticket) for ticket in tickets] == ["gpu", None, None, "cpu", None]
    assert tickets[3].lease.reason == "overflow"


def test_a_failing_model_is_avoided_then_tried_once_then_trusted():
    bench = warm_bench("a", "b", parallel=4)
    plan = bench.plan(priorities={"b": 1})
    for _ in range(3):
        ticket = bench.ask(plan)
        bench.fails(ticket)
        assert (ticket.lease.reason, bench.done(ticket)) == ("failover", "b")
    assert bench.done(bench.ask(plan)) == "b"
    assert bench.done(bench.ask(bench.plan("other", priorities={"b": 1}))) == "a"
    bench.sees("a", "m", "other")
    bench.wait(3)
    trial, next_one = bench.ask(plan), bench.ask(plan)
    assert (where(next_one), bench.done(trial)) == ("b", "a")
    assert [where(bench.ask(plan)) for _ in range(2)] == ["a", "a"]


def test_open_breakers_never_leave_a_model_without_a_server():
    bench = warm_bench("a")
    for _ in range(10):
        ticket = bench.ask()
        assert where(ticket) == "a"
        bench.fails(ticket)
        assert ticket.denial is Denial.UNAVAILABLE


@pytest.mark.parametrize(
    ("ending", "tries"), [(Ending.REJECTED, 3), (Ending.FAILED, 3), (Ending.UNREACHABLE, 8)]
)
def test_retries_have_a_budget(ending, tries):
    bench = warm_bench(*"abcdefgh")
    ticket = bench.ask()
    while ticket.lease:
        bench.fails(ticket, ending)
    assert len(set(ticket.tried)) == tries


def test_steady_waiting_gets_a_second_runner_that_no_request_waits_for():
    bench = Bench("a", "b")
    bench.done(bench.ask(), 200, load=8, prompt=0.1, output=2)
    for _ in range(40):
        pair = [bench.ask(), bench.ask()]
        if bench.preloads:
            break
        for ticket in pair:
            bench.wait(2)
            assert bench.done(ticket, 200, prompt=0.1, output=2) == "a"
    assert [where(ticket) for ticket in bench.preloads] == ["b"]


def test_the_manuals_example_waits_for_its_cache_but_not_for_ever():
    bench = warm_bench("a", "b")
    chats = [bench.ask(prompt=text(1, 23_200), context=0), bench.ask(prompt=text(2, 8000))]
    home, other = (bench.done(chat, 200, prompt=chat.tokens / 2000, output=4) for chat in chats)
    assert where(bench.ask(prompt=text(1, 23_200), context=0, max_output=50)) == home
    turn = bench.ask(prompt=text(1, 24_000), context=0)
    bench.wait(1.5)
    assert where(turn) is None
    bench.wait(3)
    assert where(turn) == other
