"""What a client gets for each kind of server's reply. The official SDKs put the streams together."""

import itertools
import json

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.errors import PromptTooLong, UpstreamError
from corral_gateway.wire import responses
from tests.gateway import streams
from tests.gateway.pools import HELLO
from tests.gateway.streams import compact, data
from tests.gateway.translating import CHAT, MESSAGES, PROTOCOLS, RESPONSES, outbound

DONE = b"data: [DONE]\n\n"
PAIRS = [(CHAT, "Ollama"), *itertools.product((MESSAGES, RESPONSES), PROTOCOLS)]
# Each client of an OpenAI-style server, and whether the reply is translated for it.
SSE_CLIENTS = [("/api/chat", True), (CHAT, False), *itertools.product((MESSAGES, RESPONSES), (False, True))]
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 5}}
COUNTS = {"prompt_eval_count": 7, "eval_count": 3, "prompt_eval_cached_count": 5}


def from_ollama(thoughts, texts, calls, reason, stream):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    last = {"done": True, "done_reason": reason, **COUNTS}
    if not stream:
        whole = {"thinking": "".join(thoughts), "content": "".join(texts), "tool_calls": calls}
        return compact({"message": whole, **last})
    parts = [{"thinking": each} for each in thoughts] + [{"content": each} for each in texts]
    parts += [{"tool_calls": [call]} for call in calls]
    return b"".join(compact(line) + b"\n" for line in [*({"message": part} for part in parts), last])


def from_openai(thoughts, texts, calls, reason, stream):
    calls = [
        {"index": index, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    if not stream:
        whole = {"reasoning": "".join(thoughts), "content": "".join(texts), "tool_calls": calls}
        return compact({"choices": [{"message": whole, "finish_reason": reason}], "usage": USAGE})
    parts = [{"reasoning": each} for each in thoughts] + [{"content": each} for each in texts]
    parts += [{"tool_calls": [call]} for call in calls]
    chunks = [data(choices=[{"delta": part}]) for part in parts]
    return b"".join([b": hi\n\n", *chunks, data(choices=[{"finish_reason": reason}], usage=USAGE), DONE])


SERVERS = {"Ollama": from_ollama, "OpenAI": from_openai}


@pytest.fixture(scope="module")
def read():
    """Has an SDK read a body. Gives the thinking, text, calls, whether it was cut, and the counts."""
    bodies = []

    def answer(request):
        kind = "application/json" if bodies[-1].startswith(b"{") else "text/event-stream"
        return httpx2.Response(200, content=bodies.pop(), headers={"content-type": kind})

    with httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False) as http:
        own = {"base_url": "http://127.0.0.1", "api_key": "-", "http_client": http}
        v1, claude = openai.OpenAI(**own), anthropic.Anthropic(**own)
        readers = {CHAT: (read_chat, v1), RESPONSES: (read_response, v1), MESSAGES: (read_message, claude)}

        def read(path, body, stream):
            bodies.append(body)
            reader, client = readers[path]
            return reader(client, stream)

        yield read


def read_chat(v1, stream):
    if stream:
        with v1.chat.completions.stream(model="m", messages=HELLO) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = v1.chat.completions.create(model="m", messages=HELLO)
    [choice], usage = reply.choices, reply.usage
    message, calls = choice.message, choice.message.tool_calls or []
    assert (reply.model, message.role, len({call.id for call in calls})) == ("Asked", "assistant", len(calls))
    assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
    return (
        getattr(message, "reasoning", ""),
        message.content,
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        choice.finish_reason == "length",
        (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
    )


def read_response(v1, stream):
    if stream:
        with v1.responses.stream(model="m", input="Hello") as stream_:
            events = list(stream_)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        assert [e.item.id for e in events if e.type.endswith("item.done")] == [
            item.id for item in reply.output
        ]
    else:
        reply = v1.responses.create(model="m", input="Hello")
    usage = reply.usage
    assert reply.model == "Asked"
    return (
        "".join(item.summary[0].text for item in reply.output if item.type == "reasoning"),
        reply.output_text,
        [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"],
        reply.status == "incomplete" and reply.incomplete_details.reason == "max_output_tokens",
        (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
    )


def read_message(claude, stream):
    if stream:
        with claude.messages.stream(model="m", messages=HELLO, max_tokens=9) as events:
            reply = events.get_final_message()
    else:
        reply = claude.messages.create(model="m", messages=HELLO, max_tokens=9)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    assert (reply.model, len({call.id for call in calls})) == ("Asked", len(calls))
    assert reply.stop_reason in ("max_tokens", "tool_use" if calls else "end_turn")
    return (
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        "".join(block.text for block in reply.content if block.type == "text"),
        [(call.name, call.input) for call in calls],
        reply.stop_reason == "max_tokens",
        (
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
        ),
    )


words = st.lists(st.text('aé🐎 \n\r"\\%\u2028', min_size=1, max_size=4), max_size=3)
calls = st.lists(st.tuples(st.sampled_from("fg"), st.fixed_dictionaries({"v": words})), max_size=2)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
@pytest.mark.parametrize(("path", "protocol"), PAIRS)
@settings(max_examples=25)
@given(thoughts=words, texts=words, calls=calls, cut=st.booleans(), size=st.integers(1, 200))
def test_the_sdk_reads_what_the_model_wrote(read, path, protocol, stream, thoughts, texts, calls, cut, size):
    reply = outbound(path, protocol, stream=stream, stream_options={"include_usage": True}).reply
    given = SERVERS[protocol](thoughts, texts, calls, "length" if cut else "stop", stream)
    pieces = [given[start : start + size] for start in range(0, len(given), size)]
    body = b"".join(map(reply.feed, pieces)) if stream else reply.plain(given)
    assert read(path, body, stream) == ("".join(thoughts), "".join(texts), calls, cut, (7, 5, 3))
    assert (reply.finished, reply.usage.prompt, reply.usage.completion) == (True, 7, 3)


@pytest.mark.parametrize(("path", "protocol"), PAIRS)
def test_a_client_that_asked_for_a_stream_gets_one_from_a_plain_reply(read, path, protocol):
    reply = outbound(path, protocol, stream=True, stream_options={"include_usage": True}).reply
    body = reply.plain(SERVERS[protocol](["Hm"], ["Hi"], [], "stop", stream=False))
    assert (reply.plain_type, read(path, body, True)[:2]) == (b"text/event-stream", ("Hm", "Hi"))


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", MESSAGES, RESPONSES])
def test_ollamas_durations_errors_and_repeats_are_seen_through_any_dialect(path):
    timed, failed, repeating = (outbound(path, "Ollama", stream=True).reply for _ in range(3))
    timed.feed(b'{"done":true,"load_duration":1000000000,"prompt_eval_duration":2000000000}\n')
    assert timed.usage.durations == (1, 2, 0)
    assert (failed.feed(b'{"error":"no room"}\n'), failed.failure) == (b"", "no room")
    repeating.feed(b"".join(streams.ollama_chat(["1"] * 30)[:-1]))
    assert repeating.usage.repeating and not repeating.finished


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_come_back_as_they_were_declared(stream):
    patch = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: /x/"}}
    tools = [
        patch,
        {"type": "namespace", "name": "mcp__farm__", "tools": [{"type": "function", "name": "feed"}]},
    ]
    out = outbound(RESPONSES, "Ollama", tools=tools, stream=stream)
    custom, member = (tool["function"] for tool in json.loads(out.body)["tools"])
    assert "start: /x/" in custom["description"] and member["name"] == "mcp__farm__feed"

    made = [("patch", {"input": "x\n"}), (member["name"], {"n": 1})]
    given = from_ollama([], [], made, "stop", stream)
    last = json.loads(out.reply.feed(given).split(b"data: ")[-1] if stream else out.reply.plain(given))
    first, second = items = last.get("response", last)["output"]
    assert (first["type"], first["name"], first["input"]) == ("custom_tool_call", "patch", "x\n")
    assert (second["type"], second["namespace"], second["name"]) == ("function_call", "mcp__farm__", "feed")

    [turn] = json.loads(outbound(RESPONSES, "Ollama", input=items).body)["messages"]
    assert [tuple(call["function"].values()) for call in turn["tool_calls"]] == made


def test_a_response_repeats_its_settings_on_one_line():
    body = {"model": "m", "input": "Hi", "stream": True, "tools": [{"name": "f", "parameters": {"a": [1]}}]}
    reply = outbound(RESPONSES, "Ollama", written=json.dumps(body, indent=1).replace("\n", "\r\n")).reply
    created = reply.feed(streams.ollama_chat(["a"])[0]).splitlines()[1]
    assert json.loads(created.removeprefix(b"data: "))["response"]["tools"][0]["parameters"] == {"a": [1]}


def test_logprobs_reach_a_response():
    out = outbound(RESPONSES, "Ollama", stream=True, top_logprobs=1)
    entries = [{"token": token, "logprob": -1.0} for token in "ab"]
    lines = [{"message": {"content": entry["token"]}, "logprobs": [entry]} for entry in entries]
    frames = out.reply.feed(b"".join(compact(line) + b"\n" for line in [*lines, {"done": True}]))
    assert json.loads(out.body)["logprobs"]
    assert (
        json.loads(frames.split(b"data: ")[-1])["response"]["output"][0]["content"][0]["logprobs"] == entries
    )


def test_an_endless_response_is_cut_off():
    reply, line = outbound(RESPONSES, "Ollama", stream=True).reply, streams.ollama_chat(["x" * limits.MIB])[0]
    with pytest.raises(UpstreamError, match="exceeds"):
        for _ in range(limits.UPSTREAM_LINE_BYTES // limits.MIB + 1):
            reply.feed(line)


@pytest.mark.parametrize(("path", "lacks_route"), SSE_CLIENTS)
@pytest.mark.parametrize(
    "error",
    [
        b'error: {"code":400,"message":"no room"}\n\n',
        b'error: {"error":{"message":"no room"}}\n',
        b"error: no room\n\n",
        b'event: error\ndata: {"message":"no room"}\n\n',
        b'data: {"error":"no room"}\n\n',
    ],
)
def test_an_error_before_done_is_that_error(path, lacks_route, error):
    reply = outbound(path, "OpenAI", lacks_route=lacks_route, stream=True).reply
    assert (reply.feed(error + DONE), reply.failure, reply.finished) == (b"", "no room", False)


@pytest.mark.parametrize(("path", "lacks_route"), SSE_CLIENTS)
def test_a_comment_passes_and_is_no_output(path, lacks_route):
    reply = outbound(path, "OpenAI", lacks_route=lacks_route, stream=True).reply
    out = reply.feed(b": no error so far\n\n")
    if path == "/api/chat":
        assert (json.loads(out)["message"]["content"], json.loads(out)["done"]) == ("", False)
    else:
        assert out == b": no error so far\n\n"
    assert (reply.keep_alive_size, reply.usage.pieces, reply.failure) == (len(out), 0, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ({"city": "Århus"}, '{"city":"Århus"}'),
        (None, "{}"),
        ('{"n": 0.10000000000000000001, "m": 123456789012345678901234}', None),
        ('{"text": "a\nb"}', '{"text":"a\\nb"}'),
    ],
)
def test_each_form_of_a_calls_arguments(arguments, written, stream):
    message = {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    reply = outbound("/api/chat", "OpenAI", stream=stream).reply
    if stream:
        out = reply.feed(data(choices=[{"delta": message}]) + DONE)
    else:
        out = reply.plain(compact({"choices": [{"message": message}]}))
    assert f'"arguments":{written or arguments.replace(" ", "")}'.encode() in out


@pytest.mark.parametrize("same", [{"index": 0}, {"id": "call"}])
def test_the_calls_of_a_plain_reply_stay_apart(same):
    calls = [same | {"function": {"name": name, "arguments": "{}"}} for name in "fg"]
    reply = outbound("/api/chat", "OpenAI", stream=False).reply
    answer = json.loads(reply.plain(compact({"choices": [{"message": {"tool_calls": calls}}]})))
    assert [call["function"]["name"] for call in answer["message"]["tool_calls"]] == ["f", "g"]


def test_reasoning_beside_content_in_parts():
    message = {"content": [{"type": "text", "text": "Hi"}], "reasoning": "Hm"}
    reply = outbound("/api/chat", "OpenAI", stream=False).reply
    assert (
        json.loads(reply.plain(compact({"choices": [{"message": message}]})))["message"]["thinking"] == "Hm"
    )


def test_an_overflow_keeps_its_code_in_a_responses_stream():
    frame = responses.DIALECT.error_frame(PromptTooLong(9, 8))
    assert json.loads(frame.split(b"data: ")[1])["code"] == "context_length_exceeded"


def test_content_in_parts():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Hi"},
    ]
    reply = outbound("/api/chat", "OpenAI", stream=False).reply
    answer = json.loads(reply.plain(compact({"choices": [{"message": {"content": parts}}]})))
    assert answer["message"] == {"role": "assistant", "content": "Hi", "thinking": "Hm"}


@pytest.mark.parametrize("reason", [None, "stop"])
def test_a_stream_without_an_end_marker_is_whole_only_if_it_gave_a_reason(reason):
    reply = outbound(MESSAGES, "OpenAI", stream=True).reply
    reply.feed(data(choices=[{"delta": {"content": "Hi"}, "finish_reason": reason}]))
    assert (b"message_stop" in reply.end()) == reply.finished == bool(reason)
