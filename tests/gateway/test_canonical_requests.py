"""What each kind of server is sent for a request under /v1, with no server."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.errors import GatewayError
from corral_gateway.wire import operations
from tests.gateway.pools import HELLO
from tests.gateway.translating import CHAT, MESSAGES, PROTOCOLS, RESPONSES, VALID, outbound, parsed, sent

PNG = base64.b64encode(b"\x89PNG\r\n" + b"\xff" * 30).decode()
WAV = base64.b64encode(b"RIFF\0\0\0\0WAVEfmt ").decode()
PNG_URL = f"data:image/png;base64,{PNG}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Now", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": '{"city":"Århus"}'}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
ATTRIBUTION = "x-anthropic-billing-header: cc_version=2.1; cch=%s;"


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


# One conversation, in each dialect.
CONVERSATION = {
    CHAT: {
        "tools": TOOLS,
        "messages": [
            message("developer", "Be brief"),
            message("user", "Hello"),
            message("assistant", "Wait", reasoning_content="Hm", tool_calls=[{"id": "c", "function": CALL}]),
            message("tool", [text("sun"), {"type": "image_url", "image_url": PNG_URL}], tool_call_id="c"),
        ],
    },
    MESSAGES: {
        "tools": [
            {"name": "weather", "description": "Now", "input_schema": SCHEMA, "cache_control": {}},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "system": [text("Be "), text("brief", cache_control={"type": "ephemeral"})],
        "messages": [
            message("user", "Hello"),
            message(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm", "signature": ""},
                    text("Wait"),
                    {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Århus"}},
                ],
            ),
            message("user", [{"type": "tool_result", "tool_use_id": "c", "content": [text("sun"), IMAGE]}]),
        ],
    },
    RESPONSES: {
        "tools": [{"type": "function", "strict": False, **FUNCTION}, {"type": "web_search"}],
        "instructions": "Be brief",
        "input": [
            message("user", [text("Hello", "input_text")], type="message"),
            {"type": "web_search_call", "status": "completed", "action": {}},
            {"type": "reasoning", "summary": [text("Hm", "summary_text")], "content": None},
            {"type": "function_call", "call_id": "c", **CALL},
            message("assistant", [text("Wait", "output_text")]),
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [text("sun", "input_text"), {"type": "input_image", "image_url": PNG_URL}],
            },
        ],
    },
}


@pytest.mark.parametrize("path", CONVERSATION)
def test_a_conversation_is_the_same_to_ollama_from_any_dialect(path):
    out = outbound(path, "Ollama", **CONVERSATION[path])
    call = {"id": "c", "function": {"name": "weather", "arguments": {"city": "Århus"}}}
    assert (out.path, json.loads(out.body)["tools"]) == ("/api/chat", TOOLS)
    assert json.loads(out.body)["messages"] == [
        message("system", "Be brief"),
        message("user", "Hello"),
        message("assistant", "Wait", thinking="Hm", tool_calls=[call]),
        message("tool", "sun", images=[PNG], tool_name="weather", tool_call_id="c"),
    ]


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_conversation_is_the_same_to_chat_completions_from_any_dialect(path):
    out = outbound(path, "OpenAI", **CONVERSATION[path])
    call = {"id": "c", "type": "function", "function": CALL}
    assert (out.path, json.loads(out.body)["tools"]) == (CHAT, TOOLS)
    assert json.loads(out.body)["messages"] == [
        message("system", "Be brief"),
        message("user", "Hello"),
        message("assistant", "Wait", reasoning="Hm", reasoning_content="Hm", tool_calls=[call]),
        message("tool", "sun", tool_call_id="c"),
        message("user", [{"type": "image_url", "image_url": {"url": PNG_URL}}]),
    ]


def test_only_a_missing_route_that_can_be_translated_is():
    helped = {path for path, each in operations.OPERATIONS.items() if operations.can_translate(each)}
    assert helped == {MESSAGES, RESPONSES}
    assert outbound(MESSAGES, "OpenAI", lacks_route=False).path == MESSAGES
    assert outbound("/v1/completions", "OpenAI").path == "/v1/completions"


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (CHAT, {"temperature": 1, "top_p": 1}),
        ("/v1/completions", {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}),
        (RESPONSES, {"temperature": 1}),
        (MESSAGES, {"num_predict": 9}),
    ],
)
def test_ollamas_defaults_hold_unless_the_route_has_its_own(path, options):
    assert sent(path, "Ollama")["options"] == options
    fixed = {"temperature": 0.2, "num_ctx": 8192}
    assert sent(path, "Ollama", fixed=fixed)["options"] == options | fixed


def test_parts_keep_their_order_and_a_sound_goes_as_each_server_takes_it():
    parts = [text("a"), {"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}}, text("b")]
    assert sent(CHAT, "Ollama", messages=[message("user", parts)])["messages"] == [
        message("user", "a"),
        message("user", "", images=[WAV]),
        message("user", "b"),
    ]
    [heard] = sent("/api/chat", "OpenAI", messages=[message("user", "", images=[WAV])])["messages"]
    assert heard["content"] == [parts[1]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_image_may_have_escaped_slashes(protocol):
    body = VALID[RESPONSES] | {"input": [message("user", [{"type": "input_image", "image_url": PNG_URL}])]}
    out = outbound(RESPONSES, protocol, written=json.dumps(body).replace("/", "\\/"))
    assert PNG in json.dumps(json.loads(out.body))


def test_a_document_is_read_if_it_is_text_and_mentioned_if_not():
    sources = [{"type": "text", "data": "Moo."}, {"type": "base64", "data": "JVBERi0="}]
    blocks = [{"type": "document", "source": source} for source in sources]
    [read] = sent(MESSAGES, "Ollama", messages=[message("user", blocks)])["messages"]
    assert read["content"].startswith("Moo.\n\n[A document")


def test_the_opening_system_messages_are_one_for_an_openai_style_server():
    turns = [message("developer", "Two"), *HELLO, message("developer", "Three")]
    assert sent(RESPONSES, "OpenAI", instructions="One", input=turns)["messages"] == [
        message("system", "One\n\nTwo"),
        *HELLO,
        message("system", "Three"),
    ]


@pytest.mark.parametrize(
    ("path", "choice", "mode", "offered"),
    [
        (MESSAGES, {"type": "auto"}, None, "ab"),
        (MESSAGES, {"type": "any"}, "required", "ab"),
        (MESSAGES, {"type": "tool", "name": "b"}, "required", "b"),
        (MESSAGES, {"type": "none"}, "none", "ab"),
        (RESPONSES, "required", "required", "ab"),
        (RESPONSES, {"type": "function", "name": "b"}, "required", "b"),
        (RESPONSES, "none", "none", "ab"),
    ],
)
def test_tool_choice(path, choice, mode, offered):
    body = sent(path, "OpenAI", tools=two_tools(path), tool_choice=choice)
    assert (body.get("tool_choice"), tool_names(body)) == (mode, offered)
    body = sent(path, "Ollama", tools=two_tools(path), tool_choice=choice)
    assert tool_names(body) == ("" if mode == "none" else offered)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(("name", "offered"), [("b", "b"), ("unknown", "ab")])
def test_ollama_is_offered_the_named_tool_alone_if_there_is_one(path, name, offered):
    named = {"function": {"name": name}} if path == CHAT else {"name": name}
    choice = {"type": "tool" if path == MESSAGES else "function", **named}
    assert tool_names(sent(path, "Ollama", tools=two_tools(path), tool_choice=choice)) == offered


def two_tools(path):
    return [{"type": "function", "function": {"name": n}} if path == CHAT else {"name": n} for n in "ab"]


def tool_names(body):
    return "".join(tool["function"]["name"] for tool in body.get("tools", ()))


@pytest.mark.parametrize(
    ("path", "fields", "capabilities", "think"),
    [
        (CHAT, {"reasoning_effort": "none"}, [], False),
        (CHAT, {"reasoning_effort": "minimal"}, [], "low"),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}, [], "max"),
        (RESPONSES, {"reasoning": {"effort": "new"}}, [], "new"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, [], False),
        (MESSAGES, {"thinking": {"type": "enabled"}}, [], None),
        (MESSAGES, {"output_config": {"effort": "low"}}, [], None),
        (MESSAGES, {"output_config": {"effort": "low"}}, ["thinking"], "low"),
    ],
)
def test_think(path, fields, capabilities, think):
    assert sent(path, "Ollama", capabilities=capabilities, **fields).get("think") == think


@pytest.mark.parametrize(
    ("path", "asking"),
    [
        ("/api/chat", lambda schema: {"format": schema}),
        (
            CHAT,
            lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        ),
        (RESPONSES, lambda schema: {"text": {"format": {"type": "json_schema", "schema": schema}}}),
        (MESSAGES, lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
        (MESSAGES, lambda schema: {"output_format": {"type": "json_schema", "schema": schema}}),
    ],
)
def test_an_output_schema(path, asking):
    def found(fields):
        return operations.output_schema(operations.OPERATIONS[path], parsed(path, **fields))

    assert json.loads(found(asking(SCHEMA))) == sent(path, "Ollama", **asking(SCHEMA))["format"] == SCHEMA
    assert sent(path, "OpenAI", **asking(SCHEMA))["response_format"]["json_schema"]["schema"] == SCHEMA
    assert found({}) == found(asking("json")) == found(asking([7])) == b""


@pytest.mark.parametrize(
    ("protocol", "lacks_route"), [("Ollama", False), ("OpenAI", True), ("OpenAI", False)]
)
@pytest.mark.parametrize(
    ("system", "kept"),
    [
        (lambda line: [text(line), text("Be brief")], [text("Be brief")]),
        (
            lambda line: [{"cache_control": {}} | text(f"{line}\nBe brief")],
            [text("Be brief", cache_control={})],
        ),
        (lambda line: f"{line}\n\nBe brief", "Be brief"),
    ],
)
def test_claude_codes_attribution_reaches_neither_the_server_nor_the_prompt(
    system, kept, protocol, lacks_route
):
    turns = [system(ATTRIBUTION % turn) for turn in ("0a1b2", "ffff")]
    assert len({parsed(MESSAGES, system=each).prompt for each in turns}) == 1
    assert b"billing" not in parsed(MESSAGES, system=turns[0]).prompt
    assert sent(MESSAGES, protocol, lacks_route=lacks_route, system=turns[0]) == sent(
        MESSAGES, protocol, lacks_route=lacks_route, system=kept
    )


def test_a_prompt_that_only_mentions_the_attribution_stays_whole():
    system = f"Explain this line:\n{ATTRIBUTION}"
    assert sent(MESSAGES, "Ollama", system=system)["messages"][0]["content"] == system


def test_a_relayed_request_loses_the_nulls_that_are_not_data():
    schema = {"properties": {"a": {"default": None}}}
    call = {"id": "c", "function": {"name": "f", "arguments": "null"}}
    body = sent(
        CHAT,
        "OpenAI",
        seed=None,
        tools=[{"function": {"name": "f", "description": None, "parameters": schema}}],
        messages=[message("assistant", None, name=None, tool_calls=[call | {"index": None}])],
    )
    assert body == {
        "model": "sent",
        "tools": [{"function": {"name": "f", "parameters": schema}}],
        "messages": [message("assistant", None, tool_calls=[call])],
    }


@pytest.mark.parametrize("lacks_route", [False, True])
@pytest.mark.parametrize("path", ["/api/chat", CHAT, MESSAGES])
def test_an_empty_assistant_message_at_the_end_is_left_out(path, lacks_route):
    def last(content):
        turns = [*HELLO, message("assistant", content)]
        return sent(path, "OpenAI", lacks_route=lacks_route, messages=turns)["messages"][-1]

    assert (last(""), last("It is")) == (HELLO[0], message("assistant", "It is"))


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        (RESPONSES, {"input": [message("user", [{"type": "input_image", "file_id": "f"}])]}, "image_url"),
        (RESPONSES, {"input": [{"type": "function_call", "arguments": "[" * 100_000}]}, "arguments"),
        (RESPONSES, {"tools": [{"name": "a"}], "tool_choice": {"name": "b"}}, "tool_choice"),
        (MESSAGES, {"tools": [{"name": "a", "input_schema": []}]}, "tools"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}, "compaction"),
        (RESPONSES, {"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "namespace"}]}]}, "namespace"),
        (MESSAGES, {"system": 7}, "system"),
        (MESSAGES, {"stop_sequences": [7]}, "stop_sequences"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_translated_is_named(path, fields, named):
    with pytest.raises(GatewayError, match=named) as refused:
        outbound(path, "OpenAI", **fields)
    assert refused.value.status == 400


def places(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


ODD_VALUES = [None, True, -1, 1.5, "", 'é"\n', [], [None], [[]], [{}], {}, {"type": None}, {"type": "text"}]
SETTINGS = dict.fromkeys(
    """stop stop_sequences tool_choice response_format text reasoning thinking output_config logprobs include
    top_logprobs stream_options temperature""".split()  # noqa: SIM905
)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("path", CONVERSATION)
@given(data=st.data())
def test_a_damaged_request_gives_json_or_a_400(path, protocol, data):
    fields = json.loads(json.dumps(CONVERSATION[path] | SETTINGS))
    for holder, key in data.draw(st.lists(st.sampled_from(places(fields)), min_size=1, max_size=2)):
        holder[key] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        assert sent(path, protocol, **fields)["model"] == "sent"
    except GatewayError as error:
        assert error.status == 400


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(texts=st.lists(st.text(min_size=1), min_size=1, max_size=3), ascii_only=st.booleans())
def test_texts_arrive_as_they_were_written(protocol, texts, ascii_only):
    body = VALID[MESSAGES] | {"messages": [message("user", [text(each) for each in texts])]}
    out = outbound(MESSAGES, protocol, written=json.dumps(body, ensure_ascii=ascii_only, indent=1))
    assert json.loads(out.body)["messages"] == [message("user", "".join(texts))]
