"""Valkey or a gateway goes away."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.gateway.pools import bearer
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.lab.valkey import PASSWORD
from tests.sharing.replicas import PARALLEL, Load


@contextmanager
def killed(valkey):
    valkey.kill()
    yield
    valkey.start()


@contextmanager
def stopped(valkey):
    valkey.stop()
    yield
    valkey.start()


@contextmanager
def frozen(valkey):
    os.kill(valkey.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(valkey.pid, signal.SIGCONT)


@contextmanager
def holding_every_slot(replicas, gateway):
    """With all the requests that the key `few` may have open."""
    wait_for(lambda: gateway.metric("corral_valkey_up") and not replicas.in_valkey("open"), "a clean start")
    with ExitStack() as streams, replicas.gate():
        for _ in range(PARALLEL):
            assert streams.enter_context(gateway.stream(headers=bearer("few"))).status_code == 200
        wait_for(lambda: replicas.in_valkey("held") == replicas.in_valkey("open") == PARALLEL, "the record")
        yield


@pytest.mark.parametrize("outage", [killed, frozen, stopped])
def test_no_request_fails_while_valkey_is_away(replicas, outage):
    replicas.server.script = Script(pause=0.01)
    with Load(replicas.gateways, 3) as load:
        load.wait_for_more()
        with outage(replicas.valkey):
            replicas.wait_until_sharing(up=False)
            load.wait_for_more()
        replicas.wait_until_sharing()
        load.wait_for_more()

        def most_at_once():
            load.wait_for_more(2)
            replicas.server.most_at_once = 0
            load.wait_for_more()
            return replicas.server.most_at_once

        assert replicas.undisturbed(most_at_once) == PARALLEL
    assert not [gateway for gateway in replicas.gateways if PASSWORD in gateway.log()]


def test_without_valkey_each_gateway_has_its_share_of_a_limit(replicas):
    gateway = replicas.gateways[0]
    with killed(replicas.valkey):
        replicas.wait_until_sharing(up=False)
        with ThreadPoolExecutor() as threads:
            with replicas.gate(), gateway.stream(headers=bearer("few")) as first:
                assert first.status_code == 200
                second = threads.submit(gateway.chat, "chat", headers=bearer("few"))
                wait_for(lambda: gateway.metric("corral_queue_depth") == 1, "the second to wait")
                assert gateway.chat("chat", headers=bearer("free")).is_success
                assert not second.done()
            assert second.result().status_code == 200


def test_requests_that_wait_for_their_key_outlast_an_outage(replicas):
    replicas.server.script = Script(pause=0.01)
    with Load(replicas.gateways, 3, caller="single") as load:
        load.wait_for_more(2)
        with killed(replicas.valkey):
            replicas.wait_until_sharing(up=False)
            load.wait_for_more(4)
        replicas.wait_until_sharing()
        load.wait_for_more(4)


def test_what_ended_during_a_freeze_is_not_left_on_record(replicas):
    with ExitStack() as requests:
        requests.enter_context(holding_every_slot(replicas, replicas.gateways[0]))
        with frozen(replicas.valkey):
            replicas.wait_until_sharing(up=False)
            requests.close()
            wait_for(lambda: not replicas.gateways[0].metric("corral_inflight_requests"), "them to end")
    replicas.wait_until_sharing()
    wait_for(lambda: replicas.gateways[1].chat(headers=bearer("few")).is_success, "the key to be admitted")


def test_a_restarted_valkey_learns_what_is_held(replicas):
    with holding_every_slot(replicas, replicas.gateways[0]):
        replicas.valkey.kill()
        replicas.valkey.start()
        wait_for(lambda: replicas.in_valkey("held") == replicas.in_valkey("open") == PARALLEL, "the record")


def test_what_a_killed_gateway_held_comes_back(replicas):
    victim, survivor, _ = replicas.gateways
    with holding_every_slot(replicas, victim):
        victim.kill()
    wait_for(lambda: survivor.chat(headers=bearer("few")).is_success, "the key to be admitted")
    with holding_every_slot(replicas, survivor):
        assert replicas.running() == PARALLEL


def test_a_gateway_that_stops_hands_back_its_place(replicas):
    leaver = replicas.gateways[2]

    def measure():
        with replicas.valkey.client() as client:
            wait_for(lambda: client.zcard("corral:gateways") == 3, "three gateways")
            leaver.stop()
            left = client.zcard("corral:gateways"), leaver.returncode
        leaver.start()
        return left

    assert replicas.undisturbed(measure) == (2, 0)
