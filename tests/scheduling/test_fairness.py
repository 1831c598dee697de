from collections import Counter

from corral_gateway.scheduling.fairness import AGEING
from corral_gateway.scheduling.ticket import Denial
from tests.scheduling.bench import Bench, text, where


def _serve(bench, tickets, count, seconds=lambda ticket: 1):
    """Runs that many on the one slot, and returns them in order."""
    served = []
    for _ in range(count):
        (ticket,) = [ticket for ticket in tickets if ticket.lease]
        bench.wait(seconds(ticket))
        bench.done(ticket)
        served.append(ticket)
    return served


def _one_slot():
    bench = Bench("a", max_loaded=1)
    bench.sees("a", "m")
    return bench


def test_a_second_caller_goes_next_beside_a_flood():
    bench = _one_slot()
    tickets = [bench.ask(caller="batch") for _ in range(500)]
    for _ in range(5):
        _serve(bench, tickets, 3)
        tickets.append(bench.ask(caller="ann"))
        assert [ticket.caller for ticket in _serve(bench, tickets, 2)] == ["batch", "ann"]


def test_a_wrong_guess_about_the_floods_work_does_not_cost_the_second_caller():
    bench = Bench("a", parallel=2)
    bench.sees("a", "m")
    tickets = [bench.ask(caller="batch") for _ in range(50)]  # guessed at 5 s each
    for ticket in tickets[:6]:
        bench.done(ticket)
    second = bench.ask(caller="ann")
    bench.done(tickets[6])
    assert where(second) == "a"


def test_callers_share_by_work_and_not_by_requests():
    bench = _one_slot()
    tickets = [bench.ask(caller=caller) for caller in ("long", "short") for _ in range(100)]
    served = _serve(bench, tickets, 60, lambda ticket: 5 if ticket.caller == "long" else 1)
    assert 9 <= Counter(ticket.caller for ticket in served)["long"] <= 11


def test_a_lower_priority_goes_first_but_the_other_still_moves():
    bench = _one_slot()
    tickets = [
        bench.ask(caller=caller, priority=p) for caller, p in (("batch", 2), ("ann", 0)) for _ in range(99)
    ]
    turns = [number for number, ticket in enumerate(_serve(bench, tickets, 60)) if ticket.caller == "batch"]
    assert len(turns) == 3
    assert turns[2] - turns[1] >= 2 * AGEING


def test_a_flood_of_one_model_does_not_hold_up_a_swap_for_another_caller():
    bench = _one_slot()
    tickets = [bench.ask(caller="batch") for _ in range(500)]
    tickets.append(bench.ask("other", caller="ann"))
    assert tickets[-1] in _serve(bench, tickets, 20)


def test_a_flood_fills_only_its_own_share_of_the_queue():
    bench = _one_slot()
    plan = bench.plan(max_waiting=10)
    flood = [bench.ask(plan, caller="batch") for _ in range(20)]
    others = [bench.ask(plan, caller="ann") for _ in range(8)]
    assert [ticket.denial for ticket in others] == [None] * 5 + [Denial.QUEUE_FULL] * 3
    assert [ticket.denial for ticket in flood] == [None] * 6 + [Denial.QUEUE_FULL] * 14


def test_gateways_that_cannot_talk_send_a_chat_to_the_same_server():
    def homes(*hosts):
        bench = Bench(*hosts)
        for host in hosts:
            bench.sees(host, "m")
        return [bench.done(bench.ask(affinity=chat)) for chat in range(20)]

    assert homes("a", "b", "c") == homes("c", "a", "b")
    assert set(homes("a", "b", "c")) == {"a", "b", "c"}


def test_a_refused_lease_keeps_the_requests_place():
    bench = _one_slot()
    first, second = bench.ask(), bench.ask()
    placeholder, _ = bench.scheduler.yield_to_peer(first, bench.now)
    assert where(first) is None
    bench.done(placeholder)
    assert (where(first), where(second)) == ("a", None)


def test_a_callers_short_request_goes_before_its_long_one_but_not_for_ever():
    bench = _one_slot()
    tickets = [bench.ask(), long := bench.ask(prompt=text(1, 400_000), context=0), bench.ask()]
    while not long.lease:
        tickets.append(bench.ask())
        assert _serve(bench, tickets, 1) != [long]
    assert 20 < bench.now - long.arrived < 35


def test_a_long_prompt_that_is_cached_counts_as_short():
    bench = _one_slot()
    bench.done(bench.ask(prompt=text(1, 12_000)))
    tickets = [bench.ask(), bench.ask(prompt=text(2, 6000)), bench.ask(prompt=text(1, 12_400))]
    assert _serve(bench, tickets, 2)[1] is tickets[2]
