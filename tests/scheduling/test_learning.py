"""What the scheduler finds out about servers that it was told nothing of."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.prompt_cache import CacheSize, DisplacedPrompts, Prompt
from corral_gateway.scheduling.speed import LOAD, OUTPUT
from corral_gateway.scheduling.ticket import Denial, Ending
from tests.scheduling.bench import Bench, text, warm_bench, where


def _plain_replies(bench, slots, seconds, model="m"):
    """Eight clients ask a server with so many slots for answers of a second. Returns how many waited."""
    tickets, starts, waits, end = [], {}, 0, bench.now + seconds
    while tickets or bench.now < end:
        while len(tickets) < 8 and bench.now < end:
            tickets.append(bench.ask(model, streams=False))
        sent = sorted((t for t in tickets if t.lease), key=lambda ticket: ticket.lease.began)
        for ticket in sent[:slots]:
            starts.setdefault(ticket, bench.now)
        bench.wait(0.25)
        for ticket in [t for t in sent if t in starts and bench.now >= starts[t] + 1]:
            tickets.remove(ticket)
            work, total = bench.now - starts[ticket], bench.now - ticket.lease.began
            waits += total > work + 0.3
            bench.done(ticket, 40, load=0.0, prompt=0.1, output=work - 0.1, total=total)
    return waits


@pytest.mark.parametrize("slots", [1, 2, 4, 7])
def test_slots_are_learned_from_plain_replies_and_few_requests_wait_in_the_server(slots):
    bench = warm_bench("a", parallel=None)
    waits = _plain_replies(bench, slots, 300)
    assert bench.server_model("a").parallel == slots
    assert waits <= 6


def _miss_trials(bench, count, **timing):
    """Each trial is sent just before a slot is freed, and takes that. Returns the seconds that all take."""
    began, slots = bench.now, bench.server_model("a").parallel
    running = [bench.ask() for _ in range(slots)]
    for _ in range(count):
        trial = bench.ask()
        while not trial.lease and bench.now < trial.arrived + 700:
            bench.wait(0.25)
        assert trial.lease.extra
        bench.done(running.pop())
        bench.wait(1)
        bench.done(trial, **timing)
        running.append(bench.ask())
    assert bench.server_model("a").parallel == slots
    return bench.now - began


NO_WAIT = {"prompt": 0.1, "output": 0.9, "total": 1.0}


def test_trials_that_take_a_slot_just_freed_do_not_delay_the_next():
    bench = warm_bench("a", parallel=None)
    bench.server_model("a").slots.note_overlap(4)
    assert _miss_trials(bench, 10, **NO_WAIT) < 20


@pytest.mark.parametrize(
    ("count", "is_limit", "timing"),
    [(4, False, {}), (4, False, NO_WAIT | {"output": 0.7}), (1, False, NO_WAIT), (4, True, NO_WAIT)],
    ids=["no durations", "a short wait", "one slot", "a known limit"],
)
def test_trials_that_prove_nothing_become_rare_where_they_may_have_to_wait(count, is_limit, timing):
    bench = warm_bench("a", parallel=None)
    slots = bench.server_model("a").slots
    slots.note_overlap(count)
    slots.is_limit = is_limit
    assert _miss_trials(bench, 10, **timing) > 500


def test_streams_show_their_slots_before_any_ends():
    bench = warm_bench("a", parallel=None)
    tickets = [bench.ask() for _ in range(6)]
    for _ in range(8):
        bench.starts(*[ticket for ticket in tickets[:4] if ticket.lease and not ticket.lease.first_byte])
        bench.wait(0.25)
    assert bench.server_model("a").parallel == 4
    assert [where(ticket) for ticket in tickets] == ["a"] * 5 + [None]


def test_a_stream_that_starts_just_as_another_ends_shows_no_second_slot():
    bench = warm_bench("a", parallel=None)
    first, second = bench.ask(), bench.ask()
    bench.starts(first)
    bench.wait(2)
    bench.starts(second)
    bench.done(first)
    bench.wait(2)
    assert bench.server_model("a").parallel == 1


def test_a_server_that_comes_back_with_fewer_slots_is_believed():
    bench = warm_bench("a", parallel=None)
    _plain_replies(bench, 4, 60)
    _plain_replies(bench, 2, 60)
    assert bench.server_model("a").parallel == 2


def test_a_servers_other_models_start_with_its_slots_and_keep_their_own():
    bench = Bench("a", parallel=None)
    bench.sees("a", "m", "serial")
    _plain_replies(bench, 4, 60)
    assert bench.server_model("a", "serial").parallel == bench.server_model("a", "new").parallel == 4
    _plain_replies(bench, 1, 60, "serial")
    _plain_replies(bench, 4, 60)
    assert [bench.server_model("a", name).parallel for name in ("m", "serial")] == [4, 1]


def test_a_declared_count_is_never_tried():
    bench = warm_bench("a", parallel=2)
    assert _plain_replies(bench, 4, 30) == 0
    assert bench.server_model("a").parallel == 2


def test_a_trial_that_is_given_up_is_not_repeated_at_once():
    bench = warm_bench("a", parallel=None)
    bench.done(bench.ask(prompt=text(1)), prompt=0.1, output=1)
    bench.ask()
    trial = bench.ask()
    bench.wait(trial.lease.patience)
    bench.fails(trial, Ending.NEUTRAL)
    bench.wait(20)
    assert where(trial) is None


def test_short_embeddings_are_sent_ahead_and_long_ones_are_not():
    bench = warm_bench("a", ahead=3)
    assert [where(bench.ask(max_output=0)) for _ in range(5)] == ["a"] * 4 + [None]
    bench = warm_bench("a", ahead=3)
    assert [where(bench.ask(prompt=text(n), max_output=0)) for n in range(2)] == ["a", None]


def test_a_persons_embedding_waits_for_two_of_anothers_backlog():
    bench = warm_bench("a", ahead=3)
    upload = [bench.ask(max_output=0, person="ann") for _ in range(9)]
    search = bench.ask(max_output=0, person="bob")
    bench.done(upload[0])
    assert [where(ticket) for ticket in (search, *upload[1:])] == ["a", "a"] + [None] * 7


@pytest.mark.parametrize("fields", [{"prompt": text(1)}, {"tokens_after": 0}], ids=["long", "part"])
def test_short_embeddings_that_keep_coming_do_not_starve_one_that_needs_the_slot_free(fields):
    bench = warm_bench("a", ahead=3)
    short = [bench.ask(max_output=0) for _ in range(2)]
    waiting = bench.ask(max_output=0, **fields)
    while not waiting.lease and bench.now < waiting.arrived + 60:
        bench.now += 0.1
        bench.done(short.pop(0))
        short.append(bench.ask(max_output=0))
    assert where(waiting) == "a"


def test_a_request_that_may_not_wait_is_no_trial():
    bench = warm_bench("a", parallel=None)
    plan = bench.plan(max_waiting=0)
    assert [bench.ask(plan).denial for _ in range(2)] == [None, Denial.QUEUE_FULL]


def test_a_trial_that_is_given_up_keeps_its_callers_turn():
    bench = warm_bench("a", parallel=None)
    running = bench.ask()
    bench.server_model("a").slots.try_at = bench.now + 1
    trial, later = bench.ask(caller="ann"), bench.ask(caller="bob")
    bench.wait(5)
    assert trial.lease.extra
    trial.lease.patience = 3
    bench.fails(trial, Ending.NEUTRAL)
    bench.done(running)
    assert (where(trial), where(later)) == ("a", None)


@pytest.mark.parametrize("slowdown", [0.0, 0.6])
def test_the_slowdown_is_learned_apart_from_the_speed(slowdown):
    bench, rng = warm_bench("a", parallel=4), random.Random(1)
    for _ in range(40):
        tickets = [bench.ask() for _ in range(rng.randint(1, 4))]
        seconds = 5 * (1 + slowdown * (len(tickets) - 1))
        bench.wait(seconds)
        for ticket in tickets:
            bench.done(ticket, 100, prompt=0.01, output=seconds)
    speed = bench.server_model("a").speed
    assert speed.slowdown == pytest.approx(slowdown, abs=0.05)
    assert speed.seconds(OUTPUT) == pytest.approx(0.05, rel=0.1)


def test_answers_of_a_few_tokens_teach_no_slowdown():
    bench = warm_bench("a", parallel=2)
    speed = bench.server_model("a").speed
    before = speed.slowdown
    for seconds in (0.001, 0.004):
        ticket = bench.ask()
        bench.wait(1)
        bench.done(ticket, 3, prompt=0.01, output=seconds)
        bench.ask()  # which runs beside the next
    assert speed.slowdown == before


def test_an_absurd_count_of_tokens_breaks_nothing_and_is_soon_forgotten():
    bench = Bench("a", "b")
    bench.sees("a", "m")
    bench.done(bench.ask(), 50, prompt=0.1, output=1)
    bench.done(bench.ask(max_output=1), 2**62, prompt=0.1)
    model = bench.server_model("a").model
    assert model.capacity > 0
    for _ in range(200):
        bench.done(bench.ask(max_output=50), 50, prompt=0.1, output=1)
    assert model.demand.output < 100


def test_requests_spread_over_servers_that_all_have_free_slots():
    bench = warm_bench(*"abcd", parallel=4)
    assert sorted(where(bench.ask()) for _ in range(4)) == list("abcd")


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize("kept", [1, 4])
def test_how_many_prompts_a_server_keeps_is_learned(kept, reports):
    bench, recent, rng = warm_bench("a"), [], random.Random(1)
    for _ in range(80):
        chat = rng.randrange(8)
        share = 0.99 if chat in recent[-kept:] else 0.0
        recent = [other for other in recent if other != chat] + [chat]
        reported = {"cached_share": share} if reports else {}
        bench.done(bench.ask(prompt=text(chat)), prompt=2 * (1 - share), **reported)
    assert bench.hosts["a"].runners[bench.server_model("a").model].prompts_kept == kept


def test_a_chat_returns_to_the_server_that_keeps_its_displaced_prompt():
    bench, homes = warm_bench("a", "b"), {}
    for chat in [*range(6)] * 3:
        ticket = bench.ask(prompt=text(chat))
        is_home = homes.get(chat) == where(ticket)
        homes.setdefault(chat, bench.done(ticket, prompt=0.1 if is_home else 2, cached_share=0.99 * is_home))
        assert ticket.seen_before == 0 or is_home


def test_a_title_request_spares_the_chat_that_it_follows_rather_than_an_earlier_one():
    bench = warm_bench("a", "b")
    for chat in range(5):
        for earlier in [bench.ask(prompt=text(f"{chat} {other}", 16_000)) for other in (1, 2)]:
            bench.done(earlier, prompt=4)
        home = bench.done(bench.ask(prompt=text(chat)), prompt=2)
        for task in ("title", "tags"):
            assert bench.done(bench.ask(prompt=text(f"{task} {chat}"), streams=False), prompt=2) != home
        assert bench.done(bench.ask(prompt=text(chat, 8400)), prompt=0.1) == home


def test_a_title_request_spares_a_chat_whose_end_is_not_yet_known():
    """Another replica's report of the end can come after the front end's request."""
    bench = warm_bench("a", "b", parallel=None)
    for earlier in [bench.ask(prompt=text(other)) for other in "xy"]:
        bench.done(earlier, prompt=2)
    bench.wait(6)
    chat = bench.ask(prompt=text("chat", 4000), max_output=1)
    bench.wait(1)
    assert where(bench.ask(prompt=text("title", 400), streams=False)) not in (None, where(chat))


def test_only_the_request_that_began_a_load_times_it():
    bench = Bench("a", parallel=2)
    first = bench.ask()
    bench.wait(8)
    bench.done(bench.ask(), load=0.01, prompt=0.1)
    bench.done(first, load=8, prompt=0.1)
    assert bench.server_model("a").speed.seconds(LOAD) == 8


def test_a_model_that_its_client_unloads_shows_no_lack_of_room():
    bench = Bench("a")
    bench.sees("a", "x")
    ticket = bench.ask("y")
    bench.scheduler.unloaded(bench.server_model("a", "y"), bench.now)
    bench.starts(ticket)
    bench.sees("a", "x")
    bench.done(ticket)
    bench.sees("a", "x")
    assert (bench.hosts["a"].fits, len(bench.hosts["a"].runners)) == (None, 1)


@pytest.mark.parametrize(("listed", "then"), [(("x", "y"), "loaded"), (("y",), "cold load")])
def test_a_model_that_a_load_may_have_evicted_waits_for_the_probe(listed, then):
    bench = Bench("a")
    bench.sees("a", "x")
    running, load = bench.ask("x"), bench.ask("y")
    bench.done(running)
    again = bench.ask("x")
    assert (where(load), where(again), bench.hosts["a"].needs_probe) == ("a", None, True)
    bench.done(load)
    bench.sees("a", *listed)
    assert again.lease.reason == then


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5), st.booleans()), max_size=30))
def test_displaced_prompts_know_their_depths_and_the_longest_match(steps):
    displaced = DisplacedPrompts()
    for preamble, chat, returns in steps:
        prefix = Prefix(text(preamble, 1000) + text(100 + chat, 500 * chat + 1))
        match = displaced.longest_match(prefix)
        most = max((prefix.shared(prompt.prefix) for prompt in displaced.prompts), default=0)
        assert abs((prefix.shared(match.prefix) if match else 0) - most) <= 128
        if match and returns:
            displaced.remove(match)
        else:
            displaced.add(Prompt(prefix, prefix.size / 4), CacheSize(most=2000))
        for at, prompt in enumerate(displaced.prompts):
            assert displaced.depth(prompt) == sum(newer.tokens for newer in displaced.prompts[at:])


def test_no_trial_is_made_while_a_free_server_is_nearly_as_good():
    bench = warm_bench("a", "b", parallel=None)
    for ticket in [bench.ask(prompt=text(chat, 24_000)) for chat in (1, 2)]:
        bench.done(ticket)
    pair = [bench.ask(prompt=text(0, 8000) + text(chat, 2000), max_output=10) for chat in (3, 4)]
    assert [ticket.lease and ticket.lease.extra for ticket in pair] == [False, None]
