"""An answer that fills its context goes on in a larger one, where one is allowed."""

import pytest

from tests.gateway.pools import endpoint, route
from tests.gateway.prompts import ROUTES, TOOL
from tests.gateway.resuming import Faults, ask, counting, frames, mostly_slow, said, streams, wait_until_idle
from tests.lab.fake_ollama import Fault, Runners, Script, Template, Writer
from tests.lab.fake_ollama.writer import LOST

DEFAULT = 512
ROOMY = {"options": {"num_ctx": 8192}}
WRITERS = {
    "m:latest": Writer(text="So" + " # hay" * 300),
    "thinks:latest": Writer(thought="Hm" + " # hay" * 300, template=Template(opens_thinking="model")),
    "closed:latest": Writer(text="So" + " # hay" * 300, template=Template(leaves_open=False)),
}


@pytest.fixture
def start(fake, serve):
    """Starts a pool of one server, whose default context holds only a part of each answer."""

    def start(*manifests, writers=WRITERS, runners=None, **spec):
        faults, runners = Faults(), runners or Runners(default_context=DEFAULT, trained=2**17)
        server = fake(
            models=[*writers], loaded=[*writers], writers=writers, runners=runners, script_for=faults
        )
        pool = serve(endpoint("a", server, **spec), route("roomy", "m", **ROOMY), *manifests)
        pool.faults = faults
        return server, pool

    return start


def contexts(server):
    return [seen.context for seen in streams(server)]


@pytest.mark.parametrize("model", mostly_slow(["thinks", "m"]))
def test_a_stream_goes_on_in_a_larger_context(start, model):
    server, pool = start()
    with counting(pool) as outcomes:
        grown = frames(ask(pool, model=model).text)
    assert grown == frames(ask(pool, model=model, **ROOMY).text)
    assert (grown[-1]["done_reason"], outcomes) == ("stop", {"grown": 1})
    assert contexts(server)[0] == DEFAULT < contexts(server)[1]
    assert not any(seen.shifted or seen.cut for seen in server.seen)


@pytest.mark.slow
@pytest.mark.parametrize("path", ROUTES)
def test_each_dialect_has_one_ending_when_its_context_grows(start, path):
    _, pool = start()
    with counting(pool) as outcomes:
        grown = ask(pool, path).text
    assert frames(grown) == frames(ask(pool, path, "roomy").text.replace('"roomy"', '"m"'))
    assert outcomes == {"grown": 1}


def test_a_plain_reply_is_asked_for_again_and_charged_once(start):
    _, pool = start()
    with counting(pool, "corral_tokens_total", "type") as tokens:
        reply = ask(pool, stream=False).json()
    assert (reply["done_reason"], said([reply])[1].count("hay")) == ("stop", 300)
    assert tokens == {"prompt": reply["prompt_eval_count"], "completion": reply["eval_count"]}


@pytest.mark.slow
def test_the_token_limit_holds_in_the_larger_context(start):
    server, pool = start()
    last = frames(ask(pool, longest=550).text)[-1]
    assert (last["done_reason"], last["eval_count"], len(streams(server))) == ("length", 550, 2)


@pytest.mark.slow
def test_an_answer_that_grew_can_still_be_resumed_twice(start):
    _, pool = start()
    pool.faults += [Fault("paused"), Fault(lines=5), Fault(lines=5)]
    with counting(pool) as outcomes:
        grown = frames(ask(pool).text)
    assert grown == frames(ask(pool, **ROOMY).text)
    assert outcomes == {"grown": 1, "resumed": 2}


@pytest.mark.slow
def test_a_stop_sequence_that_the_contexts_end_divides_still_ends_the_answer(start):
    """A runner sends what it has held back when its context is full, so the client has had that part."""
    text = ",".join(map(str, range(1000, 1300)))
    _, pool = start(
        route("fixed", "m", options={"num_ctx": DEFAULT}), writers={"m:latest": Writer(text=text)}
    )
    cut = len(said(frames(ask(pool, model="fixed").text))[1])
    lines = frames(ask(pool, options={"stop": [text[cut - 5 : cut + 5]]}).text)
    assert (said(lines)[1], lines[-1]["done_reason"]) == (text[:cut], "stop")
    assert cut < lines[-1]["eval_count"] <= cut + 5  # no server has counted the sequence's end


FULL = {
    "the endpoint allows no more": ({"maxContext": DEFAULT}, "m", {}),
    "the route fixes it": ({}, "fixed", {}),
    "a format": ({}, "m", {"format": "json"}),
    "tools, and a template that closes the turn": ({}, "closed", {"tools": [TOOL]}),
    "there is no memory for more": ({"runners": Runners(DEFAULT, out_of_memory_at=DEFAULT + 1)}, "m", {}),
}


@pytest.mark.parametrize("why", mostly_slow(FULL))
def test_an_answer_that_cannot_have_more_room_ends_in_length(start, why):
    spec, model, fields = FULL[why]
    server, pool = start(route("fixed", "m", options={"num_ctx": DEFAULT}), **spec)
    lines = frames(ask(pool, model=model, **fields).text)
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (lines[-1]["done_reason"], lines[-1]["eval_count"]) == ("length", len(lines) - 1)
    assert {*contexts(server)} == {DEFAULT}
    assert pool.metric("corral_requests_total", status="200") == 1
    assert pool.metric("corral_tokens_total", type="completion") == lines[-1]["eval_count"]
    wait_until_idle(pool)


@pytest.mark.slow
def test_a_plain_reply_ends_in_length_if_there_is_no_memory_for_more(start):
    _, pool = start(runners=Runners(DEFAULT, out_of_memory_at=DEFAULT + 1))
    assert ask(pool, stream=False).json().get("done_reason") == "length"


@pytest.mark.parametrize("status", mostly_slow([500, 400]))
def test_a_plain_reply_ends_in_length_if_its_second_try_fails(start, status):
    server, pool = start()
    server.script_for = lambda request: Script(status=status) if "num_ctx" in str(request) else None
    with counting(pool, "corral_tokens_total", "type") as tokens:
        reply = ask(pool, stream=False).json()
    assert (reply.get("done_reason"), len(server.seen) > 1) == ("length", True)
    assert tokens == {"prompt": reply["prompt_eval_count"], "completion": reply["eval_count"]}
    wait_until_idle(pool)


@pytest.mark.slow
def test_an_endless_answer_grows_three_times(start):
    server, pool = start(writers={"m:latest": Writer(text="7" * 100_000)}, maxContext=2**17)
    lines = frames(ask(pool).text)
    assert (lines[-1]["done_reason"], lines[-1]["eval_count"]) == ("length", len(lines) - 1)
    assert LOST not in said(lines)[1]
    assert len({*contexts(server)}) == len(contexts(server)) == 4
