import pytest

from corral_gateway.scheduling.warming import LIVE_SECONDS
from tests.scheduling.bench import Bench, where


@pytest.mark.parametrize("max_loaded", [1, None])
def test_a_warm_model_waits_until_live_work_has_gone_quiet(max_loaded):
    bench = Bench("a", max_loaded=max_loaded)
    ticket = bench.ask("live")
    assert bench.warm("a", "m") is None
    bench.done(ticket)
    bench.sees("a", "live")
    assert bench.warm("a", "m") is None
    bench.wait(LIVE_SECONDS + 1)
    assert where(bench.warm("a", "m")) == "a"


def test_a_warm_model_takes_free_room_at_once():
    bench = Bench("a", max_loaded=2)
    bench.sees("a", "live")
    bench.ask("live")
    assert where(bench.warm("a", "m")) == "a"


def test_two_warm_models_do_not_take_turns_in_one_place():
    bench = Bench("a", max_loaded=1)
    bench.sees("a")
    bench.done(bench.warm("a", "x"))
    bench.sees("a", "x")
    bench.wait(LIVE_SECONDS + 1)
    assert bench.warm("a", "y") is None
    assert where(bench.ask("y")) == "a"


def test_a_draining_server_is_not_warmed():
    bench = Bench("a", drain=True)
    bench.sees("a")
    assert bench.warm("a", "m") is None
