"""What a scheduler makes of another gateway's requests."""

from corral_gateway.sharing.mirror import PeerMirror
from corral_gateway.sharing.peer_messages import SlotAcquired, SlotReleased
from tests.scheduling.bench import warm_bench


def _peer_runs_one(mirror, bench, slots):
    acquired = SlotAcquired(1, ("a", "m"), (), [], 0, 10, 10, None, slots=slots)
    mirror.apply(b"peer", [acquired], [SlotReleased(1, done=True)], None, bench.now)


def _runs_one_by_one(bench, count):
    for ticket in [bench.ask(streams=False) for _ in range(count)]:
        bench.wait(1)
        bench.done(ticket, 40, load=0.0, prompt=0.1, output=0.9, total=bench.now - ticket.lease.began)


def test_a_count_of_slots_that_a_peer_has_raised_again_falls_at_the_next_wait():
    bench = warm_bench("a", parallel=None)
    mirror, server_model = PeerMirror(bench.scheduler), bench.server_model("a")
    _peer_runs_one(mirror, bench, 4)
    assert server_model.parallel == 4
    _runs_one_by_one(bench, 4)
    assert server_model.parallel == 1
    _peer_runs_one(mirror, bench, 4)
    assert server_model.parallel == 4
    _runs_one_by_one(bench, 2)
    assert server_model.parallel == 1


def test_valkey_is_told_of_no_more_slots_than_are_asked_for():
    """Or one would be left over for us, though it is kept for a peer that needs the runner idle."""
    bench = warm_bench("a", ahead=3)
    first, *_ = [bench.ask(max_output=0) for _ in range(2)]
    bench.done(first)
    assert bench.ask(max_output=0).lease.extra
    assert bench.server_model("a").shared_limit == 2
