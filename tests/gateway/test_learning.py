"""What a gateway finds out about servers of which it is told only the URL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from tests.gateway.pools import endpoint, lines, route
from tests.lab.fake_ollama import Runners, Script, Slots
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey
from tests.sharing.replicas import Load

M = ["m:latest"]


def server_status(pool):
    [server] = pool.http.get(f"{pool.admin_url}/status").json()["servers"]
    return server


def slots_of(pool):
    [slots] = server_status(pool)["slots"]
    return slots["total"], slots["total_source"]


def slots_learned(pool, ask, least):
    """Asks until so many slots are known. A trial may prove nothing, and the next can be 30 s away."""
    wait_for(lambda: ask() or slots_of(pool)[0] >= least, f"{least} slots to be known", 120)
    return slots_of(pool)


def waiting(pool):
    return pool.metric("corral_queue_depth")


@contextmanager
def held_chats(server, pool, count):
    """Chats that stall after a token until the block ends, and then must succeed."""
    server.script.gate = gate = Event()
    with ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(pool.chat) for _ in range(count)]
        try:
            yield
        finally:
            gate.set()
    assert [lines(call.result())[-1].get("done") for call in calls] == [True] * count


def test_four_slots_are_learned_from_streams_that_overlap(fake, serve):
    server = fake(loaded=M, slots=Slots(4))
    pool = serve(endpoint("a", server, parallel=None))
    with held_chats(server, pool, 8):
        wait_for(lambda: slots_of(pool) == (4, "learned") and len(server.seen) == 5, "a fifth to be tried")
        wait_for(lambda: waiting(pool) == 3, "the rest to wait")


def test_a_single_slot_stays_one_and_gets_one_request_too_many_at_most(fake, serve):
    server = fake(loaded=M, slots=Slots(1))
    pool = serve(endpoint("a", server, parallel=None))
    with held_chats(server, pool, 6):
        wait_for(lambda: len(server.seen) == 2 and waiting(pool) == 4, "a second to be tried")
    assert (slots_of(pool), server.most_at_once) == ((1, "learned"), 2)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 2])
def test_plain_replies_show_the_slots_by_their_durations(fake, serve, slots):
    server = fake(loaded=M, slots=Slots(slots), script=Script(tokens=5, pause=0.1))
    pool = serve(endpoint("a", server, parallel=None))

    def ask():
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(lambda _: pool.chat(stream=False).is_success, range(12)))

    assert slots_learned(pool, ask, slots) == (slots, "learned")


def test_a_declared_number_wins(fake, serve):
    server = fake(loaded=M, slots=Slots(4))
    pool = serve(endpoint("a", server, parallel=2))
    with held_chats(server, pool, 6):
        wait_for(lambda: len(server.seen) == 2 and waiting(pool) == 4, "the rest to wait")
    assert (slots_of(pool), server.most_at_once) == ((2, "declared"), 2)


@pytest.mark.slow
def test_two_gateways_learn_together(fake, serve, tmp_path):
    server = fake(loaded=M, slots=Slots(4), script=Script(tokens=10, pause=0.1))
    with Valkey(tmp_path) as valkey:
        flags = "--valkey", valkey.url, "--replicas", "2"
        pools = [serve(endpoint("a", server, parallel=None), args=flags) for _ in range(2)]
        wait_for(lambda: all(pool.metric("corral_valkey_up") for pool in pools), "both to share")
        with Load(pools, 6) as load:
            wait_for(lambda: [*map(slots_of, pools)] == [(4, "learned")] * 2, "both to know of four")
            load.wait_for_more()
            assert max(total for total, _ in map(slots_of, pools)) == 4


@pytest.mark.parametrize("stream", [True, False])
def test_a_trial_that_waits_past_its_deadline_is_placed_again_and_blames_nobody(fake, serve, stream):
    server = fake(loaded=M, slots=Slots(1), script=Script(gate=Event()))
    hasty = route("hasty", "m", timeouts={"firstByte": "1s", "plainReply": "1s"})
    pool = serve(endpoint("a", server, parallel=None), hasty)
    with ThreadPoolExecutor() as threads:
        try:
            long = threads.submit(pool.chat)
            wait_for(lambda: server.seen and server.seen[0].sent_tokens, "the long answer")
            trial = threads.submit(pool.chat, "hasty", stream=stream)
            wait_for(lambda: len(server.seen) > 1 and not server.seen[1].open, "the trial to be given up")
            assert server_status(pool)["state"] == "up"
        finally:
            server.script.gate.set()
    assert lines(long.result())[-1]["done"] and lines(trial.result())[-1]["done"]
    assert pool.metric("corral_retries_total") == 0


def test_a_wait_inside_the_server_counts_against_the_queue_timeout(fake, serve):
    server = fake(loaded=M, slots=Slots(1))
    hasty = route("hasty", "m", timeouts={"firstByte": "1s", "queue": "1s"})
    pool = serve(endpoint("a", server, parallel=None), hasty)
    with held_chats(server, pool, 1):
        wait_for(lambda: server.seen and server.seen[0].sent_tokens, "the long answer")
        refusal = pool.chat("hasty")
        assert (refusal.status_code, len(server.seen)) == (503, 2)
        assert "queue timeout" in refusal.json()["error"]
        assert server_status(pool)["state"] == "up"


def test_a_short_prompt_overtakes_a_long_one(fake, serve):
    server = fake(loaded=M, script=Script(gate=Event()))
    pool = serve(endpoint("a", server))
    prompts = ["first", "long " * 2000, "short"]
    with ThreadPoolExecutor() as threads:
        try:
            for ahead, prompt in enumerate(prompts):
                threads.submit(pool.chat, messages=[{"role": "user", "content": prompt}])
                wait_for(lambda ahead=ahead: server.seen and waiting(pool) == ahead, "it to arrive")
        finally:
            server.script.gate.set()
    assert [seen.body["messages"][0]["content"][:5] for seen in server.seen] == ["first", "short", "long "]


LEAVINGS = {
    "the client's keep_alive": ({"keep_alive": 0}, None),
    "the route's keepAlive": ({"model": "brief"}, None),
    "a call to unload": ({"keep_alive": "0s", "messages": []}, None),
    "an eviction": ({}, 1),
}


@pytest.mark.parametrize(("fields", "fit"), LEAVINGS.values(), ids=LEAVINGS)
def test_only_an_eviction_is_read_as_a_lack_of_memory(fake, serve, fields, fit):
    runners = Runners(gate=Event(), evicts_at=fit)
    server = fake(models=[*M, "n:latest"], loaded=M, profile="0.24", runners=runners)
    pool = serve(endpoint("a", server), route("brief", "m", keepAlive="0s"))
    with ThreadPoolExecutor() as threads:
        try:
            loading = threads.submit(pool.chat, "n")
            wait_for(lambda: runners.loading, "the load of the other model")
            assert pool.chat(**fields).is_success
        finally:
            runners.gate.set()
    assert loading.result().is_success
    wait_for(lambda: [slots["model"] for slots in server_status(pool)["slots"]] == ["n:latest"], "a probe")
    status = server_status(pool)
    assert (status["models_fit"], status["models_fit_source"]) == (fit, fit and "learned")
