"""Continuing on llama.cpp and vLLM, with no gateway: what the client gets, wherever the stream is cut."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway.errors import CannotResume
from corral_gateway.wire.body import encode
from corral_gateway.wire.continuation import cut_answer
from corral_gateway.wire.continuation.templates import ModelFormat
from tests.gateway.pools import HELLO
from tests.gateway.translating import CHAT, MESSAGES, RESPONSES, outbound
from tests.lab.fake_engine import CALL, CLOSE, FakeEngine

COMPLETIONS = "/v1/completions"
ENGINES = ("llamacpp", "vllm")
TEXT, THOUGHT = 'é "🐎"\n', f"hm \n{CLOSE}ok"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
_OWN = re.compile(r'"(?:id|item_id|created)":("[^"]*"|\d+)')
_TIMES = re.compile(r',?"(?:(?:\w+_at|\w+_duration)":(?:"[^"]*"|\d+)|timings":\{[^}]*\})')


class Stream:
    """One request to a fake, whose stream can be cut."""

    def __init__(self, engine, path=CHAT, **fields):
        self.engine, self._path = engine, path
        self._fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
        self._fields |= {"prompt": "Say:"} if path == COMPLETIONS else {}
        self._fields |= {"max_tokens": 99} | fields if path == MESSAGES else {}
        self.served = self._serve(self._request())
        self.whole = self._request().reply.feed(self.served)

    def _request(self):
        return outbound(self._path, "OpenAI", **self._fields)

    def _serve(self, request):
        return self.engine.reply(request.path, json.loads(request.body))

    def after(self, marker):
        """The offset at the end of the first event with this in it."""
        return self.served.index(b"\n\n", self.served.index(marker.encode())) + 2

    def resumed(self, *cuts, served=None):
        """What the client gets if the stream, and then each continuation, is cut at these offsets."""

        async def ask(path, fields):
            return self.engine.reply(path, json.loads(encode(fields)))

        reader = first = self._request().reply
        out, served = b"", served or self.served
        for cut in cuts:
            out += reader.feed(served[:cut])
            if reader.finished:
                return out
            answer = cut_answer(self._request(), first, ModelFormat(engine=self.engine.name))
            with pytest.raises(StopIteration) as returned:  # as the fake never waits
                answer.continuation(ask).send(None)
            if isinstance(rest := returned.value.value, bytes):
                return out + rest
            reader, served = rest.reply, self._serve(rest)
        out += reader.feed(served)
        assert reader.finished
        return out

    def assert_whole(self, *cuts):
        assert comparable(self.resumed(*cuts)) == comparable(self.whole), cuts

    def refusal(self, cut):
        with pytest.raises(CannotResume) as refused:
            self.resumed(cut)
        return refused.value.outcome


def comparable(stream):
    """Without its times, and with its ids numbered in their order, so that a second id still shows."""
    numbers = {}
    text = _TIMES.sub("", stream.decode())
    text = _OWN.sub(lambda own: f'"own":{numbers.setdefault(own[1], len(numbers))}', text)
    return [json.loads(line[line.index("{") :]) if "{" in line else line for line in text.split("\n")]


def chunks(stream):
    return [json.loads(line[6:]) for line in stream.decode().split("\n") if line.startswith("data: {")]


def text_of(stream):
    choices = [choice for chunk in chunks(stream) for choice in chunk["choices"]]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/api/chat", MESSAGES, RESPONSES])
def test_a_cut_at_any_byte_changes_nothing_for_the_client(name, path):
    stream = Stream(FakeEngine(name, "é 🐎"), path)
    for cut in range(len(stream.served)):
        stream.assert_whole(cut)


@settings(max_examples=150)
@given(
    path=st.sampled_from([CHAT, "/api/chat", MESSAGES, RESPONSES]),
    answer=st.sampled_from([TEXT, THOUGHT]),
    limit=st.none() | st.integers(1, 14),
    cuts=st.lists(st.integers(0, 1800), min_size=1, max_size=2),
)
def test_two_cuts_keep_the_thinking_the_limit_and_the_counts(path, answer, limit, cuts):
    names = ("max_tokens", "max_output_tokens")
    limits = dict.fromkeys(names, limit) | {"options": {"num_predict": limit}} if limit else {}
    stream = Stream(FakeEngine(answer=answer), path, **limits)
    resumed, whole = (comparable(each) for each in (stream.resumed(*cuts), stream.whole))
    # An answer that ended inside the closing tag has tokens that no count of its text can show.
    is_countable = answer == TEXT or not limit or not 4 < limit <= 4 + len(CLOSE)
    assert resumed == whole if is_countable else len(resumed) == len(whole)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_each_name_of_the_limit_holds(name):
    stream = Stream(FakeEngine(), **{"max_tokens": 12, name: 5})
    stream.assert_whole(stream.after('"r"'))
    assert text_of(stream.whole) == "Paris"


def test_the_default_limit_of_vllms_completions_holds():
    stream = Stream(FakeEngine("vllm", "abcdefghijklmnopqrstuvwxyz"), COMPLETIONS)
    stream.assert_whole(stream.after('"f"'))
    assert len(text_of(stream.whole)) == 16


def test_a_client_that_asked_for_no_counts_gets_none():
    stream = Stream(FakeEngine(), stream_options={})
    for marker in ('"r"', '"stop"'):
        assert b"usage" not in stream.resumed(stream.after(marker))


def test_the_timings_are_those_of_the_whole_answer():
    stream = Stream(FakeEngine())
    assert chunks(stream.resumed(stream.after('"r"')))[-1]["timings"] == chunks(stream.whole)[-1]["timings"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(("stop", "text"), [("ris", "Par"), ("risk", "Paris is big."), ("big", "Paris is ")])
def test_a_stop_sequence_holds_over_the_cut(path, stop, text):
    unstopped = Stream(FakeEngine(), path)
    out = Stream(FakeEngine(), path, stop=[stop]).resumed(unstopped.after('"r"'), served=unstopped.served)
    assert text_of(out) == text
    assert [out.count(each) for each in (b'"finish_reason":"stop"', b'"usage"', b"[DONE]")] == [1, 1, 1]


def test_an_answer_that_the_client_began_goes_on():
    stream = Stream(FakeEngine(), messages=[*HELLO, {"role": "assistant", "content": "Pa"}])
    stream.assert_whole(stream.after('"s"'))
    assert text_of(stream.whole) == "ris is big."


def test_with_tools_it_goes_on_until_a_call_has_begun():
    for path in (CHAT, "/api/chat"):
        stream = Stream(FakeEngine(answer=f"{THOUGHT}{CALL}{{}}"), path, tools=TOOLS)
        stream.assert_whole(stream.after('"h"'))
        stream.assert_whole(stream.after('"o"'))
        assert b"tool_calls" in stream.whole
        assert stream.refusal(stream.after("tool_calls")) == "tool_call"


def test_a_chunk_that_failed_is_written_again():
    stream = Stream(FakeEngine("vllm"), "/api/chat")
    aborted = stream.served.replace(b'"i"},"finish_reason":null', b'"i"},"finish_reason":"abort"')
    assert aborted != stream.served
    assert comparable(stream.resumed(len(aborted), served=aborted)) == comparable(stream.whole)


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"n": 2}, "unsupported"),
        ({"echo": True}, "unsupported"),
        ({"logprobs": True}, "unsupported"),
        ({"logprobs": 0}, "unsupported"),
        ({"min_tokens": 5}, "unsupported"),
        ({"include_reasoning": False}, "unsupported"),
        ({"response_format": {"type": "json_object"}}, "format"),
        ({"grammar": 'root ::= "a"'}, "format"),
        ({"json_schema": {}}, "format"),
        ({"structured_outputs": {"regex": "a"}}, "format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "format"),
    ],
)
def test_a_request_that_cannot_be_continued_asks_no_server(fields, outcome):
    stream = Stream(FakeEngine(), **fields)
    assert (stream.refusal(stream.after('"r"')), len(stream.engine.seen)) == (outcome, 1)


def test_the_usual_values_of_those_fields_are_no_obstacle():
    stream = Stream(FakeEngine(), n=1, echo=False, logprobs=False, response_format={"type": "text"})
    stream.assert_whole(stream.after('"r"'))


def test_a_format_begins_anew_if_nothing_of_it_was_sent():
    stream = Stream(FakeEngine(), response_format={"type": "json_object"})
    stream.assert_whole(stream.after("role"))


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        *((FakeEngine(name, closes_turn=True), {}) for name in ENGINES),
        *((FakeEngine(name, misreads=True), {}) for name in ENGINES),
        (FakeEngine(repeats_start=True), {}),
        (FakeEngine("vllm", hidden_tokens=3), {}),
        (FakeEngine("vllm"), {"tools": TOOLS}),
        (FakeEngine("vllm", f"Paris{CLOSE}."), {}),
    ],
)
def test_a_server_that_would_go_on_wrongly_is_not_used(engine, fields):
    stream = Stream(engine, **fields)
    assert stream.refusal(stream.after('"r"')) == "template"


def test_the_line_break_that_a_template_puts_after_thinking_is_not_doubled():
    stream = Stream(FakeEngine(answer=f"hm\n{CLOSE}ok", after_thinking="\n"))
    stream.assert_whole(stream.after('"o"'))


def test_vllm_goes_on_after_thinking():
    stream = Stream(FakeEngine("vllm", THOUGHT))
    stream.assert_whole(stream.after('"o"'))
