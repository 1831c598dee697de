"""When a model gets a further runner in place of another model's."""

from tests.scheduling.bench import Bench, text, where


def _two_models(**options):
    """Each server holds one of two models that load in a second, and both have been in steady use."""
    bench = Bench("a", "b", **{"max_loaded": 1} | options)
    for _ in range(60):
        tickets = [bench.ask("x"), bench.ask("y")]
        bench.wait(0.5)
        homes = [bench.done(ticket, 16, load=1, prompt=0.1, output=0.4) for ticket in tickets]
        bench.sees("a", "x")
        bench.sees("b", "y")
        bench.wait(0.5)
    assert homes == ["a", "b"]
    return bench


def test_chats_that_displace_each_other_get_the_server_of_a_model_that_has_gone_quiet():
    bench, rereads = _two_models(), 0
    for turn in range(6):
        for chat in (1, 2):
            ticket = bench.ask("x", text(chat, 3000 + 100 * turn))
            for load in bench.preloads:
                bench.done(load)
            is_cached = ticket.lease.reason == "cached prefix"
            rereads += turn > 0 and not is_cached
            bench.wait(0.25 if is_cached else 3)
            bench.done(ticket, 16, load=1, prompt=0.05 if is_cached else 3, output=0.2)
    assert rereads <= 2  # of ten
    assert [model.weights for model in bench.hosts["b"].runners] == ["x"]


def test_a_wait_that_no_forecast_foresaw_ends_in_a_load_on_the_idle_server():
    bench = _two_models()
    bench.ask("x")
    waiting = bench.ask("x")
    bench.wait(1)
    assert (where(waiting), bench.preloads) == (None, [])
    bench.wait(5)
    assert [model.weights for model in bench.hosts["b"].runners] == ["x"]


def test_two_busy_models_do_not_take_turns():
    bench = _two_models()
    tickets = {model: [bench.ask(model) for _ in range(4)] for model in "xy"}
    for _ in range(200):
        bench.wait(0.5)
        for model, home in (("x", "a"), ("y", "b")):
            assert bench.done(tickets[model].pop(0), 16, load=0, prompt=0.1, output=0.4) == home
            tickets[model].append(bench.ask(model))
    assert bench.preloads == []


def test_a_spare_runner_that_is_never_idle_is_drained_for_a_model_with_a_backlog():
    bench = Bench("a", "b", "c", max_loaded=1, parallel=4)
    for host, model in zip("abc", "xyy", strict=True):
        bench.sees(host, model)
    light = [bench.ask("y") for _ in range(4)]
    heavy = [bench.ask("x") for _ in range(20)]
    for _ in range(12):
        bench.wait(1.25)
        heavy += [bench.ask("x"), bench.ask("x")]
        light.append(bench.ask("y"))
        for tickets in (light, heavy):
            bench.done(tickets.pop(0), 200, prompt=0.1, output=4.9)
    assert bench.server_model("a", "x").model.slots == 8


def test_chats_that_share_a_preamble_and_a_slot_spread_to_an_idle_server():
    bench, homes = Bench("a", "b"), {}
    bench.sees("a", "m")
    for turn in range(8):
        for chat in (1, 2):
            ticket = bench.ask(prompt=text(0, 8000) + text(chat, 2000 + 100 * turn))
            seconds = ticket.lease.uncached / 1000
            bench.wait(seconds + 0.25)
            homes[chat] = bench.done(ticket, 16, load=600, prompt=seconds, output=0.2)
        bench.sees("b", "m")
    assert sorted(homes.values()) == ["a", "b"]


def test_the_first_requests_for_a_model_do_not_put_every_runner_of_another_at_risk():
    bench = Bench("a", "b")
    for host in "ab":
        bench.sees(host, "old")
    for _ in range(10):
        tickets = [bench.ask("old"), bench.ask("old")]
        bench.wait(2)
        for ticket in tickets:
            bench.done(ticket, 16, load=1, prompt=0.1, output=0.4)
    for _ in range(2):
        bench.ask("new", max_output=16)
    assert bench.server_model("a", "new").model.slots == 1
