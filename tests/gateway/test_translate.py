"""Translation between Ollama's dialect and OpenAI's, with no server."""

import base64
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.wire import operations
from corral_gateway.wire.dialect import Destination
from tests.gateway.pools import HELLO

DONE = b"data: [DONE]\n\n"


def outbound(path="/api/chat", fixed=None, **fields):
    operation = operations.OPERATIONS[path]
    body = {"model": "Asked", "messages": HELLO, "prompt": "Hello"} | fields
    ask = operation.read(json.dumps(body).encode(), b"application/json")
    return operations.outbound(operation, ask, Destination("sent", "OpenAI", fixed or {}, None, "low"))


def sent(*args, **fields):
    return json.loads(outbound(*args, **fields).body)


def event(content):
    return b"data: %s\n\n" % json.dumps(content, ensure_ascii=False).encode()


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def fragment(index, arguments, name=None, id=None):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


def translated(reply, *pieces):
    lines = [json.loads(line) for line in b"".join(map(reply.feed, pieces)).splitlines()]
    for line in lines:
        assert line.pop("created_at").endswith("Z")
    return lines


def calls_in(lines):
    calls = [call["function"] for line in lines for call in line["message"].get("tool_calls", ())]
    return [(call["name"], call["arguments"]) for call in calls]


def calling(*names, **extra):
    calls = [{"function": {"name": name, "arguments": {"city": "Århus"}}, **extra} for name in names]
    return {"role": "assistant", "tool_calls": calls}


def test_tool_call_arguments_are_a_string_for_openai_and_an_object_for_ollama():
    out = outbound(messages=[calling("weather")], stream=False)
    [message] = json.loads(out.body)["messages"]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city":"Århus"}'
    answer = {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
    back = json.loads(out.reply.plain(json.dumps(answer).encode()))
    assert calls_in([back]) == [("weather", {"city": "Århus"})]
    assert back["done_reason"] == "stop"


@pytest.mark.parametrize(
    ("results", "order"),
    [
        ([{}, {}, {}], [0, 1, 2]),
        ([{"tool_name": "b"}, {"tool_name": "a"}, {"tool_name": "a"}], [1, 0, 2]),
        ([{"tool_name": "b", "tool_call_id": "lost"}, {}, {"tool_name": "a"}], [1, 0, 2]),
    ],
)
def test_results_are_matched_to_their_calls(results, order):
    history = [calling("a"), calling("a", "b", "a"), *({"role": "tool", **result} for result in results)]
    unanswered, asked, *answered = sent(messages=history)["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert len({*ids, unanswered["tool_calls"][0]["id"]}) == 4
    assert [message["tool_call_id"] for message in answered] == [ids[number] for number in order]


def test_a_clients_own_ids_win_over_the_order():
    calls = [*calling("a", id="x")["tool_calls"], *calling("a", id="y")["tool_calls"]]
    results = [{"role": "tool", "tool_name": "a", "tool_call_id": id} for id in "yx"]
    asked, *answered = sent(messages=[{"role": "assistant", "tool_calls": calls}, *results])["messages"]
    assert [call["id"] for call in asked["tool_calls"]] == ["x", "y"]
    assert [message["tool_call_id"] for message in answered] == ["y", "x"]


def test_messages_and_tools_are_read_as_go_reads_and_writes_them():
    tool = {"function": {"name": "now", "parameters": {"type": "", "properties": None}}}
    body = sent(messages=[{"Role": "USER", "Content": "Hi", "images": None}], tools=[tool])
    assert body["messages"] == [{"role": "user", "content": "Hi"}]
    assert body["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"\x89PNG\r\n", "png"),
        (b"\xff\xd8\xff\xe0", "jpeg"),
        (b"GIF89a", "gif"),
        (b"RIFF\n\0\0\0WEBP", "webp"),
    ],
)
def test_an_image_gets_its_media_type(start, kind):
    image = start + bytes(90)
    body = sent("/api/generate", system="Be brief", images=[base64.encodebytes(image).decode()])
    url = f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hello"}]
    assert body["messages"] == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}]


def test_empty_fields_add_nothing():
    empty = {"suffix": "", "system": "", "template": "", "options": None, "format": "", "context": []}
    assert sent("/api/generate", stream=False, **empty) == {
        "model": "sent",
        "stream": False,
        "messages": HELLO,
    }


def test_options():
    options = {"temperature": 1, "top_k": 5.0, "num_predict": 9, "seed": -1, "stop": ["x"], "num_ctx": 4096}
    body = sent(options=options, fixed={"temperature": 0, "num_predict": -1}, stream=False)
    assert body == {
        "model": "sent",
        "stream": False,
        "messages": HELLO,
        "temperature": 0,
        "top_k": 5,
        "stop": ["x"],
    }


@pytest.mark.parametrize(
    ("think", "effort"),
    [(None, None), (True, "low"), (False, "none"), ("medium", "medium"), ("max", "high"), ("new", "new")],
)
def test_think(think, effort):
    assert sent(think=think).get("reasoning_effort") == effort


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1]}, "context"),
        ({"suffix": "}"}, "suffix"),
        ({"raw": True, "format": "json"}, "format"),
        ({"raw": True, "system": "x"}, "system"),
        ({"images": ["é"]}, "not base64"),
        ({"images": ["AAAA"]}, "not PNG"),
        ({"format": "yaml"}, "format"),
        ({"think": ["hard"]}, "think"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"top_logprobs": 21}, "top_logprobs"),
    ],
)
def test_what_cannot_be_translated_is_named(fields, named):
    with pytest.raises(GatewayError, match=named) as refused:
        outbound("/api/generate", **fields)
    assert refused.value.status == 400


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
@pytest.mark.parametrize(
    ("keep_alive", "reason"), [(None, "load"), ("5m", "load"), (0, "unload"), ("0s", "unload")]
)
def test_load_and_unload_need_no_server(path, keep_alive, reason):
    answer = json.loads(outbound(path, messages=[], prompt="", keep_alive=keep_alive))
    assert (answer["model"], answer["done"], answer["done_reason"]) == ("Asked", True, reason)


def test_counters_that_the_server_did_not_report_are_absent():
    assert translated(outbound("/api/generate").reply, delta(content="Hi"), delta("stop"), DONE) == [
        {"model": "Asked", "response": "Hi", "done": False},
        {"model": "Asked", "response": "", "done": True, "done_reason": "stop"},
    ]


@pytest.mark.parametrize(
    "stream",
    [
        [fragment(0, "{", "a", "x"), fragment(1, "", "b", "y"), fragment(0, '"n":\n[\n1]}')],
        [fragment(0, '{"n":[1]}', "a", "x"), fragment(0, "{}", "b", "y")],
        [fragment(None, '{"n":', "a"), fragment(None, "[1]}"), fragment(None, "{}", "b")],
    ],
)
def test_each_way_of_numbering_fragments(stream):
    assert calls_in(translated(outbound().reply, *stream, DONE)) == [("a", {"n": [1]}), ("b", {})]


@pytest.mark.parametrize("arguments", ["", '{"n":'])
def test_a_call_cut_by_the_token_limit_is_left_out(arguments):
    lines = translated(outbound().reply, fragment(0, arguments, "a"), delta("length"), DONE)
    assert (calls_in(lines), lines[-1]["done_reason"]) == ([], "length")


@pytest.mark.parametrize(
    ("frame", "failure"),
    [
        (event({"error": {"message": "out of memory"}}), "out of memory"),
        (delta("abort"), "gave up"),
        (fragment(0, "[1]", "a"), "not a JSON object"),
        (b"data: {\n\n", "malformed"),
    ],
)
def test_a_failed_stream_never_ends_in_done(frame, failure):
    reply = outbound().reply
    assert [line["done"] for line in translated(reply, delta(content="Hi"), frame, DONE)] == [False]
    assert failure in reply.failure and not reply.finished


def test_an_endless_tool_call_is_cut_off():
    reply, piece = outbound().reply, fragment(0, "x" * limits.MIB)
    with pytest.raises(UpstreamError, match="exceed"):
        translated(reply, *[piece] * (limits.UPSTREAM_LINE_BYTES // limits.MIB + 1))


def test_vectors_are_ordered_cut_and_normalised():
    data = [{"index": 1, "embedding": [0, 2, 9]}, {"index": 0, "embedding": [3, 4, 9]}]
    body = json.dumps({"data": data}).encode()
    answer = outbound("/api/embed", input=["a", "b"], dimensions=2).reply.plain(body)
    assert json.loads(answer) == {"model": "Asked", "embeddings": [[0.6, 0.8], [0, 1]]}
    with pytest.raises(UpstreamError, match="2 vectors for 1 inputs"):
        outbound("/api/embed", input="a").reply.plain(body)


words = st.lists(st.text('aé🐎 \n"\\\u2028', min_size=1, max_size=4), max_size=4)


@given(
    thoughts=words,
    texts=words,
    values=words,
    thinking_field=st.sampled_from(["reasoning", "reasoning_content"]),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    data=st.data(),
)
def test_translation_and_counts_do_not_depend_on_where_bytes_are_split(
    thoughts, texts, values, thinking_field, newline, data
):
    frames = [b": ping\n\n", *(delta(**{thinking_field: thought}) for thought in thoughts)]
    frames += [delta(content=text) for text in texts]
    for index, value in enumerate(values):
        arguments = json.dumps({"v": value}, ensure_ascii=False)
        cut = data.draw(st.integers(0, len(arguments)))
        frames += [fragment(index, arguments[:cut], "f", f"id{index}"), fragment(index, arguments[cut:])]
    frames += [
        delta("stop"),
        event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}),
        DONE,
    ]
    stream = b"".join(frames).replace(b"\n", newline)

    def outcome(cuts):
        reply = outbound().reply
        lines = translated(reply, *(stream[a:b] for a, b in itertools.pairwise([0, *cuts, len(stream)])))
        return (
            lines,
            reply.finished,
            reply.usage.prompt,
            reply.usage.completion,
            reply.usage.estimated_completion,
        )

    whole = outcome([])
    assert outcome(sorted(data.draw(st.lists(st.integers(0, len(stream)))))) == whole
    assert outcome(range(len(stream))) == whole  # which cuts inside every character
    lines = whole[0]
    assert whole[1:4] == (True, 7, 3)
    assert "".join(line["message"]["content"] for line in lines) == "".join(texts)
    assert "".join(line["message"].get("thinking", "") for line in lines) == "".join(thoughts)
    assert calls_in(lines) == [("f", {"v": value}) for value in values]
    assert lines[-1]["message"] == {"role": "assistant", "content": ""}
