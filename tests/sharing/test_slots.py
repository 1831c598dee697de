"""What three gateways share while Valkey is up."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.gateway.pools import HELLO, bearer, key_of, served_by
from tests.lab.fake_ollama import PROMPT_TOKENS, Script
from tests.lab.processes import wait_for
from tests.lab.valkey import PASSWORD
from tests.sharing.replicas import PARALLEL, Load


def test_a_server_gets_no_more_than_its_slots_and_every_gateway_has_turns(replicas):
    def measure():
        replicas.server.script, replicas.server.most_at_once = Script(pause=0.01), 0
        with Load(replicas.gateways, 4) as load:
            load.wait_for_more(15)
        return replicas.server.most_at_once

    assert replicas.undisturbed(measure) == PARALLEL


def test_a_keys_requests_take_turns_across_gateways(replicas):
    def measure():
        wait_for(lambda: not replicas.in_valkey("open"), "no open request")
        *running, last = replicas.gateways
        with ThreadPoolExecutor() as threads, ExitStack() as streams, replicas.gate():
            opened = [streams.enter_context(g.stream(headers=bearer("few"))) for g in running]
            # Its servers are idle, so only the key holds it back.
            third = threads.submit(last.chat, "chat", headers=bearer("few"))
            wait_for(lambda: third.done() or last.metric("corral_queue_depth"), "the third to arrive")
            assert last.chat("chat", headers=bearer("free")).is_success
            waited = not third.done()
            opened[0].close()
            return [response.status_code for response in (*opened, third.result(30))], waited

    assert replicas.undisturbed(measure) == ([200, 200, 200], True)


def test_a_keys_backlog_on_each_gateway_starves_none_and_keeps_to_the_limit(replicas):
    def measure():
        replicas.server.script, replicas.server.most_at_once = Script(pause=0.01), 0
        with Load(replicas.gateways, 3, caller="single") as load:
            load.wait_for_more(10)
        return replicas.server.most_at_once

    assert replicas.undisturbed(measure) == 1


@pytest.mark.parametrize(("caller", "limit", "cost"), [("slow", 40, 1), ("short", 2000, PROMPT_TOKENS + 39)])
def test_a_rate_holds_across_gateways(replicas, caller, limit, cost):
    replicas.server.script = Script(tokens=39)

    def until_refused(gateway):
        served = 0
        while (reply := gateway.chat(headers=bearer(caller), options={"num_predict": 39})).is_success:
            served += 1
        assert reply.status_code == 429
        return served

    def measure():
        with replicas.valkey.client() as client:
            client.delete(*client.keys("corral:quota:*"), "none")
        began = time.monotonic()
        with ThreadPoolExecutor(6) as threads:
            served = sum(threads.map(until_refused, replicas.gateways * 2))
        return served * cost, limit * (time.monotonic() - began) / 60

    used, refilled = replicas.undisturbed(measure)
    assert 0.95 * limit <= used <= 1.05 * (limit + refilled)


def test_clients_that_leave_at_any_moment_leave_nothing_held(replicas):
    replicas.server.script = Script(pause=0.01)
    body = json.dumps({"model": "m", "messages": HELLO})
    head = (
        "POST /api/chat HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: {}\r\n\r\n"
    )
    for number in range(120):
        with socket.create_connection(("127.0.0.1", replicas.gateways[number % 3].port)) as client:
            client.sendall((head.format(key_of(("few", "free")[number % 2]), len(body)) + body).encode())
            time.sleep(number % 7 / 1000)
    with replicas.valkey.client() as client:
        wait_for(lambda: not client.keys("corral:[hot]*"), "no slot, open request or turn on record")
    for gateway in replicas.gateways:
        wait_for(lambda gateway=gateway: gateway.chat(headers=bearer("few")).is_success, "an answer")


def test_a_chat_that_moves_between_gateways_returns_to_its_server(replicas):
    topics = iter(range(1000))

    def servers_of_a_chat():
        messages, servers = [{"role": "system", "content": f"Topic {next(topics)}. " * 2000}], set()
        for gateway in replicas.gateways:
            messages.append(HELLO[0])
            reply = gateway.chat("chat", headers=bearer("free"), messages=messages)
            servers.add(served_by(reply))
            wait_for(lambda: not replicas.in_valkey("held"), "the end to be told")
        return len(servers), reply.headers["x-corral-reason"]

    assert replicas.undisturbed(lambda: {servers_of_a_chat() for _ in range(6)}) == {(1, "cached prefix")}


def test_a_swap_on_one_gateway_is_not_starved_by_the_others(replicas):
    first, *others = replicas.gateways
    for model in "yx" * 3:  # they learn that loads are quick, which shortens the time given to grouping
        assert first.chat(model, headers=bearer("other")).is_success
    replicas.swapper.script = Script(pause=0.05)

    def measure():
        with Load(others, 4, "x") as load:
            load.wait_for_more(2)
            status = first.chat("y", headers=bearer("other")).status_code
            load.wait_for_more(2)
        return status

    assert replicas.undisturbed(measure) == 200


@pytest.mark.parametrize("options", [{"num_ctx": 10**30}, {"num_ctx": 1e300}, {"num_predict": 10**30}])
def test_odd_numbers_from_a_client_do_not_stop_sharing(replicas, options):
    replicas.gateways[0].chat("chat", headers=bearer("free"), options=options)
    for gateway in replicas.gateways:
        assert gateway.chat(headers=bearer("free")).is_success
        assert "sharing failed" not in gateway.log()


def test_valkey_sees_no_prompt_answer_or_key(replicas):
    replicas.server.script = Script(text="marmalade{}".format)
    messages = [{"role": "user", "content": "gooseberry " * 100}]

    def measure():
        with replicas.valkey.client() as client, client.monitor() as monitor:
            for gateway in replicas.gateways:
                assert "marmalade" in gateway.chat(headers=bearer("few"), messages=messages).text
                wait_for(lambda: not replicas.in_valkey("open"), "the request to be settled")
            client.echo("the-end")
            seen = b""
            while b"the-end" not in seen:
                seen += monitor.connection.read_response()
        return seen.decode()

    seen = replicas.undisturbed(measure)
    assert "PUBLISH" in seen
    assert "corral:quota:" in seen
    assert not [word for word in ("gooseberry", "marmalade", key_of("few")) if word in seen]
    assert not [gateway for gateway in replicas.gateways if PASSWORD in gateway.log()]
