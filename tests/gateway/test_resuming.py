"""A client gets the rest of an answer whose stream was cut, as if nothing had happened."""

import pytest

from tests.gateway.pools import bearer, key, route
from tests.gateway.prompts import CHAT_ROUTES, ROUTES, TOOL
from tests.gateway.resuming import (
    QUESTION,
    ask,
    counting,
    error_of,
    frames,
    said,
    streams,
    two_servers,
    wait_until_idle,
)
from tests.lab.fake_ollama import Fault
from tests.lab.fake_ollama.writer import LOST

PICTURE = "iVBORw0KGgo="


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    manifests = [
        route("alias", "m", options={"num_predict": 12, "top_k": 7}),
        key("ann"),
        key("metered", tokensPerMinute="600", requestsPerMinute="3"),
    ]
    with two_servers(tmp_path_factory.mktemp("resuming"), *manifests) as pool:
        pool.http.headers.update(bearer("ann"))
        yield pool


@pytest.fixture
def pool(shared):
    shared.faults.clear()
    for server in shared.servers:
        server.seen.clear()
        server.renders = True
    return shared


def compare(pool, faults, *args, **fields):
    """The frames of an answer with these faults, those of the same with none, and the outcomes counted."""
    whole = ask(pool, *args, **fields)
    assert whole.status_code == 200, whole.text
    assert LOST not in whole.text
    pool.faults += faults
    with counting(pool) as outcomes:
        cut = ask(pool, *args, **fields)
    assert not pool.faults
    return frames(cut.text), frames(whole.text), outcomes


def resumes(pool, faults, *args, **fields):
    """Asserts that the faults change nothing for the client, and returns its frames."""
    cut, whole, outcomes = compare(pool, faults, *args, **fields)
    assert cut == whole
    assert outcomes == {"resumed": len(faults)}
    return cut


@pytest.mark.parametrize("how", ["reset", "closed", "ended", "crashed"])
def test_an_answer_goes_on_however_its_stream_fails(pool, how):
    lines = resumes(pool, [Fault(how, lines=4, bytes=0 if how == "crashed" else 30)], text=how)
    assert "馬は草を食べる 🐎" in said(lines)[1]
    assert [len(streams(server)) for server in pool.servers] == [2, 1]
    wait_until_idle(pool)


@pytest.mark.parametrize("path", ROUTES)
def test_each_dialect_has_the_frames_of_an_uninterrupted_answer(pool, path):
    """It is cut inside its thinking, and then in its text."""
    resumes(pool, [Fault(lines=8), Fault(lines=24)], path, "thinks")


@pytest.mark.parametrize("path", CHAT_ROUTES)
def test_an_answer_with_tools_goes_on_after_its_thinking_and_ends_in_its_call(pool, path):
    assert "weather" in str(resumes(pool, [Fault(lines=28)], path, "agent", tools=[TOOL]))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["reset", "ended"])
def test_a_line_may_be_cut_at_any_byte(pool, how):
    lines = ask(pool).content.splitlines(keepends=True)
    number = next(number for number, line in enumerate(lines) if "馬".encode() in line)
    for offset in range(len(lines[number]) + 1):
        resumes(pool, [Fault(how, number, offset)])


def test_an_answer_that_lacks_only_its_last_line_gets_that(pool):
    resumes(pool, [Fault(lines=len(ask(pool).text.splitlines()) - 1)])


def test_an_answer_about_an_image_goes_on_with_the_image(pool):
    request = {"model": "m", "messages": [{"role": "user", "content": QUESTION, "images": [PICTURE]}]}
    whole = pool.http.post("/api/chat", json=request)
    pool.faults.append(Fault(lines=3))
    assert frames(pool.http.post("/api/chat", json=request).text) == frames(whole.text)
    assert streams(pool.servers[1])[0].body["messages"][0]["images"] == [PICTURE]


def test_a_prompt_keeps_its_system_text_and_its_context(pool):
    context = frames(ask(pool, "/api/generate").text)[-1]["context"]
    last = resumes(pool, [Fault(lines=3)], "/api/generate", system="Be brief.", context=context)[-1]
    assert last["context"][: len(context)] == context


def test_a_raw_prompt_stays_raw(pool):
    last = resumes(pool, [Fault(lines=3)], "/api/generate", text="<|im_start|>assistant\n", raw=True)[-1]
    assert "context" not in last


@pytest.mark.parametrize("path", ["/api/generate", "/v1/messages"])
def test_the_token_limit_holds_over_the_cut(pool, path):
    resumes(pool, [Fault(lines=9)], path, longest=15)
    # Nine chunks have held twelve tokens.
    assert streams(pool.servers[1])[0].body["options"]["num_predict"] == 3


def test_an_answer_that_was_cut_at_its_token_limit_gets_no_more(pool):
    last = resumes(pool, [Fault(lines=4)], longest=4)[-1]
    assert (last["done_reason"], last["eval_count"], streams(pool.servers[1])) == ("length", 4, [])


def test_a_stop_sequence_holds_over_the_cut(pool):
    lines = resumes(pool, [Fault(lines=2, bytes=20)], options={"stop": [" eat oats", " hay, 馬"]})
    assert said(lines)[1].endswith(" eat")


@pytest.mark.parametrize("tools", [[], [TOOL]], ids=["raw", "as a message"])
def test_the_rest_is_sampled_as_the_start_was(pool, tools):
    options = {"temperature": 0.9, "top_p": 0.5, "seed": 7, "repeat_penalty": 1.2, "stop": ["END"]}
    resumes(pool, [Fault(lines=3)], options=options, tools=tools, keep_alive="7m")
    rest = streams(pool.servers[1])[0].body
    assert (rest["options"], rest["keep_alive"], rest["truncate"]) == (options, "7m", False)


def test_the_defaults_of_v1_and_a_routes_options_and_name_hold_for_the_rest(pool):
    chunks = resumes(pool, [Fault(lines=3)], "/v1/chat/completions", "alias")
    assert {chunk["model"] for chunk in chunks[:-1]} == {"alias"}
    start, rest = (streams(server)[-1].body["options"] for server in pool.servers)
    assert (start["top_k"], start["num_predict"]) == (7, 12)
    assert rest == start | {"num_predict": 9}


def test_a_resumed_answer_is_counted_and_charged_once(pool):
    last = frames(ask(pool).text)[-1]
    used = {"prompt": last["prompt_eval_count"], "completion": last["eval_count"]}
    pool.faults += [Fault(lines=20), Fault(lines=5)]
    with (
        counting(pool, "corral_tokens_total", "type") as tokens,
        counting(pool, "corral_tokens_total", "source") as sources,
        counting(pool, "corral_requests_total", "status") as requests,
    ):
        assert frames(ask(pool, headers=bearer("metered")).text)[-1] == last
    assert (tokens, requests, "estimated" in sources) == (used, {"200": 1}, False)
    # Quotas refill with time, so a second charge is all that these can rule out.
    left = ask(pool, headers=bearer("metered"), longest=1).headers
    assert int(left["x-ratelimit-remaining-requests"]) >= 1
    assert int(left["x-ratelimit-remaining-tokens"]) >= 600 - sum(used.values()) - 30


REFUSALS = {
    "a format": ("format", "m", 3, {"format": "json"}),
    "a tool call was sent": ("tool_call", "calls", -1, {"tools": [TOOL]}),
    "inside thinking with tools": ("template", "agent", 3, {"tools": [TOOL]}),
    "a template that closes the turn": ("template", "closed", 3, {"tools": [TOOL]}),
    "a bare tool call": ("template", "bare", 2, {"tools": [TOOL]}),
}


@pytest.mark.parametrize(("outcome", "model", "lines", "fields"), REFUSALS.values(), ids=REFUSALS)
def test_an_answer_that_cannot_provably_go_on_ends_in_an_error(pool, outcome, model, lines, fields):
    cut, whole, outcomes = compare(pool, [Fault(lines=lines)], model=model, **fields)
    assert "the connection was cut; the answer was not resumed, as" in error_of(cut, whole)
    assert (outcomes, streams(pool.servers[1])) == ({outcome: 1}, [])
    wait_until_idle(pool)


def test_a_server_that_does_not_render_is_asked_for_no_answer(pool):
    pool.servers[1].renders = False
    cut, whole, outcomes = compare(pool, [Fault(lines=3)])
    assert "does not render" in error_of(cut, whole)
    assert outcomes == {"unsupported": 1}
    assert {seen.body["options"]["num_predict"] for seen in pool.servers[1].seen} == {1}


def test_an_answer_is_resumed_twice_at_most(pool):
    cut, whole, outcomes = compare(pool, [Fault(lines=2)] * 3, text="Three times")
    assert "not resumed" in error_of(cut, whole)
    assert (len(cut), outcomes) == (7, {"resumed": 2, "limit": 1})
    wait_until_idle(pool)
