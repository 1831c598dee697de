"""What a gateway believes is loaded, once another has loaded a model."""

from corral_gateway.sharing.mirror import PeerMirror
from corral_gateway.sharing.peer_messages import SlotAcquired, SlotReleased
from tests.gateway.pools import Pool, endpoint
from tests.lab.fake_ollama import FakeOllama, Runners
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey
from tests.scheduling.bench import Bench, warm_bench, where


def _peer_loads(mirror, bench, model, evicts):
    bench.server_model("a", model)
    mirror.apply(b"peer", [SlotAcquired(1, ("a", model), (), [], 0, 10, 10, evicts)], [], None, bench.now)


def test_a_runner_that_took_a_request_as_a_peer_evicted_it_gets_no_more():
    bench = warm_bench("a", "b", max_loaded=1)
    mirror, ours = PeerMirror(bench.scheduler), bench.ask()
    assert where(ours) == "a"
    _peer_loads(mirror, bench, "other", evicts="m")
    bench.done(ours)
    mirror.apply(b"peer", [], [SlotReleased(1, done=True)], None, bench.now)
    assert [where(bench.ask()), where(bench.ask())] == ["b", None]


def test_a_peers_swap_holds_up_no_model_but_its_victim():
    bench = Bench("a", max_loaded=2)
    bench.sees("a", "victim", "bystander")
    bench.server_model("a", "new")
    mirror = PeerMirror(bench.scheduler)
    mirror.apply(b"peer", [SlotAcquired(1, ("a", "victim"), (), [], 0, 10, 10, None)], [], None, bench.now)
    swap = SlotAcquired(2, ("a", "new"), (), [], 0, 10, 10, "victim")
    mirror.apply(b"peer", [swap], [SlotReleased(1, done=True)], None, bench.now)
    assert [where(bench.ask("bystander")), where(bench.ask("victim"))] == ["a", None]


def test_a_peers_load_on_a_full_server_with_no_victim_named_puts_every_runner_at_risk():
    bench = warm_bench("a", "b", max_loaded=1)
    _peer_loads(PeerMirror(bench.scheduler), bench, "other", evicts=None)
    assert [where(bench.ask()), where(bench.ask())] == ["b", None]


def test_a_peers_eviction_counts_though_its_model_still_looks_loaded():
    bench = Bench("a")
    bench.sees("a", "x", "y")
    _peer_loads(PeerMirror(bench.scheduler), bench, "x", evicts="y")
    [(model, runner)] = bench.hosts["a"].runners.items()
    assert model.weights == "x" and runner.loading_since is not None


def test_a_gateway_probes_a_server_after_anothers_load(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from corral_gateway.inventory import watcher\nwatcher.INTERVAL = 3600\n"
    )
    holds_one = FakeOllama(["x:latest", "y:latest"], ["x:latest"], runners=Runners(evicts_at=1))
    with Valkey(tmp_path) as valkey, holds_one as server:
        setup = [endpoint("one", server)], "--valkey", valkey.url
        with (
            Pool(tmp_path / "loads", *setup) as loads,
            Pool(tmp_path / "hears", *setup, env={"PYTHONPATH": str(tmp_path)}) as hears,
        ):
            wait_for(lambda: all(g.metric("corral_valkey_up") for g in (loads, hears)), "Valkey")
            assert hears.chat("x").is_success
            assert loads.chat("y").is_success

            def listed():
                return [model["name"] for model in hears.http.get("/api/ps").json()["models"]]

            wait_for(lambda: listed() == ["y:latest"], "the other gateway to list the model")
