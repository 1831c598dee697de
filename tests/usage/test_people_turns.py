"""The order of one key's people, before its `maxConcurrent` and in the scheduler's queue."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.access.turns import Turns
from corral_gateway.scheduling.ticket import Denial
from tests.scheduling.bench import warm_bench

EVENTS = st.tuples(st.sampled_from(["add", "add", "serve", "end", "skip", "leave"]), st.sampled_from("abcd"))


@given(st.lists(EVENTS, max_size=60))
def test_nobody_is_lost_and_a_person_with_nothing_open_goes_first(events):
    turns, waiting, running, skipped = Turns(), [], Counter(), set()
    for number, (event, person) in enumerate(events):
        first = turns.first
        if event == "add":
            waiting.append((person, number))
            turns.add(person, waiting[-1], is_busy=running[person] > 0)
        elif event == "end" and running[person]:
            running[person] -= 1
            turns.closed(person, is_busy=running[person] > 0)
            skipped.discard(person)
        elif event == "leave" and (own := [item for item in waiting if item[0] == person]):
            waiting.remove(own[-1])
            assert turns.remove(person, own[-1]) and not turns.remove(person, own[-1])
        elif event == "skip" and first:
            turns.skip(first[0])
            skipped.add(first[0])
        elif event == "serve" and first:
            running[first[0]] += 1
            turns.opened(first[0])
            turns.remove(first[0], first)
            waiting.remove(first)
        skipped &= {person for person, _ in waiting}
        people = {person for person, _ in waiting} - skipped
        assert sorted(turns) == sorted(waiting)
        assert (turns.first is None) == (not people)
        if first := turns.first:
            assert first == min(item for item in waiting if item[0] == first[0])
            assert not running[first[0]] or all(running[person] for person in people)
    turns.stop_skipping()
    assert (turns.first is None) == (not waiting)


def serve(bench, tickets, count):
    served = []
    for _ in range(count):
        served += [ticket for ticket in tickets if ticket.lease]
        bench.wait(0.5)
        bench.done(served[-1])
    return served


def test_a_second_person_goes_next_beside_an_upload():
    bench = warm_bench("a")
    tickets = [bench.ask(caller="ui", person="up") for _ in range(700)]
    for _ in range(5):
        serve(bench, tickets, 3)
        tickets.append(bench.ask(caller="ui", person="ann"))
        assert [ticket.person for ticket in serve(bench, tickets, 2)] == ["up", "ann"]


def test_a_second_person_goes_next_at_the_very_start_of_an_upload():
    bench = warm_bench("a")
    tickets = [bench.ask(caller="ui", person=person) for person in ("up", "up", "up", "ann")]
    assert [ticket.person for ticket in serve(bench, tickets, 2)] == ["up", "ann"]


def test_inventing_names_takes_nothing_from_another_key():
    bench = warm_bench("a")
    tickets = [bench.ask(caller="ui", person=f"p{number}") for number in range(200)]
    tickets += [bench.ask(caller="batch") for _ in range(200)]
    assert 19 <= Counter(ticket.caller for ticket in serve(bench, tickets, 40))["batch"] <= 21


def test_a_stream_of_new_names_does_not_starve_a_person_with_a_backlog():
    bench = warm_bench("a")
    tickets, served = [bench.ask(caller="ui", person="up") for _ in range(50)], []
    for number in range(60):
        if sum(each.person != "up" and each in bench.scheduler.queues for each in tickets) < 2:
            tickets.append(bench.ask(caller="ui", person=f"p{number}"))
        served += serve(bench, tickets, 1)
    assert Counter(ticket.person for ticket in served)["up"] >= 12


def test_a_person_who_gave_up_a_backlog_is_not_kept_behind_it():
    bench = warm_bench("a")
    tickets = [bench.ask(caller="ui", person=person) for person in ("ann", "up") for _ in range(50)]
    bench.scheduler.deny(tickets[50:], Denial.REVOKED, bench.now)
    tickets.append(bench.ask(caller="ui", person="up"))
    assert tickets[-1] in serve(bench, tickets, 3)


def test_a_persons_flood_fills_only_their_own_share_of_the_queue():
    bench = warm_bench("a")
    plan = bench.plan(max_waiting=10)
    for _ in range(20):
        bench.ask(plan, caller="ui", person="up")
    others = [bench.ask(plan, caller="ui", person="ann") for _ in range(7)]
    assert [ticket.denial for ticket in others] == [None] * 5 + [Denial.QUEUE_FULL] * 2
