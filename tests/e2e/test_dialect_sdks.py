"""Responses, Anthropic's messages, tools and thinking: the official SDKs through a gateway to real Ollama."""

import json

import anthropic
import ollama as ollama_sdk
import openai
import pytest

from tests.e2e.test_sdks import MESSAGES, PROMPT, metered, openai_client
from tests.gateway.pools import Pool, bearer, endpoint, key, key_of, route

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": PARAMETERS}
CALL = {"name": "weather", "arguments": {"city": "Paris"}}
# A model this small calls a tool only when a schema leaves it no choice.
FORCED_CALL = {
    "type": "object",
    "properties": {
        "name": {"const": "weather"},
        "arguments": PARAMETERS | {"properties": {"city": {"const": "Paris"}}},
    },
    "required": ["name", "arguments"],
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, ollama):
    manifests = [
        endpoint("a", ollama),
        key("app"),
        route("chat", "smol"),
        route("short", {"model": "smol", "options": {"num_predict": 3, "temperature": 0}}),
        route("tools", {"model": "smol-tools", "options": {"temperature": 0}}),
        route("thinker", {"model": "smol-think", "options": {"temperature": 0}}),
    ]
    with Pool(tmp_path_factory.mktemp("dialect-sdks"), manifests) as gateway:
        yield gateway


@pytest.fixture
def native(gateway):
    with ollama_sdk.Client(gateway.url, headers=bearer("app"), trust_env=False) as client:
        yield client


@pytest.fixture
def v1(gateway):
    with openai_client(gateway.url, key_of("app")) as client:
        yield client


@pytest.fixture
def claude(gateway):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=gateway.url, api_key=key_of("app"), max_retries=0, http_client=transport
    ) as client:
        yield client


def respond(gateway, v1, stream, **ask):
    """The whole response, once its model and its counts are checked."""
    with metered(gateway) as charged:
        reply = v1.responses.create(stream=stream, **ask)
        if stream:
            first, *_, last = reply
            assert (first.response.model, last.type) == (ask["model"], f"response.{last.response.status}")
            reply = last.response
    assert reply.model == ask["model"]
    assert charged.tokens == (reply.usage.input_tokens, reply.usage.output_tokens)
    return reply


def message(gateway, claude, stream, **ask):
    """The whole message, once its model and its counts are checked."""
    with metered(gateway) as charged:
        if stream:
            with claude.messages.stream(**ask) as events:
                reply = events.get_final_message()
        else:
            reply = claude.messages.create(**ask)
    assert reply.model == ask["model"]
    assert charged.tokens == (reply.usage.input_tokens, reply.usage.output_tokens)
    return reply


def chat(gateway, native, stream, **ask):
    """The messages of the reply, once its counts are checked."""
    with metered(gateway) as charged:
        reply = native.chat(messages=MESSAGES, stream=stream, **ask)
        parts = list(reply) if stream else [reply]
    assert charged.tokens == (parts[-1].prompt_eval_count, parts[-1].eval_count)
    return [part.message for part in parts]


def complete(gateway, v1, stream, **ask):
    """The messages or deltas of the reply, once its counts are checked."""
    if stream:
        ask |= {"stream": True, "stream_options": {"include_usage": True}}
    with metered(gateway) as charged:
        reply = v1.chat.completions.create(messages=MESSAGES, **ask)
        parts = list(reply) if stream else [reply]
    assert charged.tokens == (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens)
    return [choice.delta if stream else choice.message for part in parts for choice in part.choices]


@both_ways
def test_responses_keep_to_the_routes_options(gateway, v1, stream):
    reply = respond(gateway, v1, stream, model="short", input=PROMPT, max_output_tokens=50)
    assert reply.output_text and (reply.usage.output_tokens, reply.status) == (3, "incomplete")


@both_ways
def test_responses_call_a_tool(gateway, v1, stream):
    text = {"format": {"type": "json_schema", "name": "call", "schema": FORCED_CALL}}
    tools = [{"type": "function", **FUNCTION}]
    reply = respond(
        gateway, v1, stream, model="tools", input=PROMPT, tools=tools, text=text, max_output_tokens=60
    )
    (call,) = [item for item in reply.output if item.type == "function_call"]
    assert {"name": call.name, "arguments": json.loads(call.arguments)} == CALL


@both_ways
def test_responses_think(gateway, v1, stream):
    reply = respond(
        gateway, v1, stream, model="thinker", input=PROMPT, reasoning={"effort": "low"}, max_output_tokens=6
    )
    assert reply.output[0].type == "reasoning" and reply.output[0].summary[0].text


@both_ways
def test_messages_keep_to_the_routes_options(gateway, claude, stream):
    reply = message(gateway, claude, stream, model="short", messages=MESSAGES, max_tokens=50)
    assert reply.content[0].text and (reply.usage.output_tokens, reply.stop_reason) == (3, "max_tokens")


@both_ways
def test_messages_call_a_tool(gateway, claude, stream):
    """With no schema, the model is shown the call until it copies it."""
    question = {"role": "user", "content": "What is the weather in Paris?"}
    use = {"type": "tool_use", "id": "call_1", "name": "weather", "input": CALL["arguments"]}
    turns = [question, {"role": "assistant", "content": [use]}] * 3 + [question]
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}]
    reply = message(gateway, claude, stream, model="tools", messages=turns, tools=tools, max_tokens=30)
    call = reply.content[-1]
    assert (reply.stop_reason, {"name": call.name, "arguments": call.input}) == ("tool_use", CALL)


@both_ways
def test_messages_think(gateway, claude, stream):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = message(
        gateway, claude, stream, model="thinker", messages=MESSAGES, thinking=thinking, max_tokens=6
    )
    assert reply.content[0].type == "thinking" and reply.content[0].thinking


def test_count_tokens_is_near_the_real_count(claude):
    ask = {"model": "chat", "messages": [{"role": "user", "content": f"{PROMPT} " * 8}]}
    real = claude.messages.create(max_tokens=1, **ask).usage.input_tokens
    assert claude.messages.count_tokens(**ask).input_tokens == pytest.approx(real, rel=0.3)


def test_errors_raise_in_each_sdk(claude, v1):
    with pytest.raises(anthropic.NotFoundError, match="not found"):
        claude.messages.create(model="nothing", messages=MESSAGES, max_tokens=1)
    with pytest.raises(anthropic.BadRequestError, match="max_tokens is required") as refused:
        claude.messages.create(model="chat", messages=MESSAGES, max_tokens=0)
    assert refused.value.body["type"] == "error"
    with pytest.raises(openai.BadRequestError, match="does not support thinking"):
        v1.responses.create(model="chat", input=PROMPT, reasoning={"effort": "low"})


def test_a_model_that_cannot_hear_invents_no_transcript(v1):
    with pytest.raises(openai.BadRequestError, match="does not support audio"):
        v1.audio.transcriptions.create(model="chat", file=("a.wav", b"RIFF"))


@both_ways
def test_ollama_chat_calls_a_tool(gateway, native, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    parts = chat(
        gateway, native, stream, model="tools", tools=tools, format=FORCED_CALL, options={"num_predict": 60}
    )
    assert [call.function.model_dump() for part in parts for call in part.tool_calls or ()] == [CALL]


@both_ways
def test_ollama_chat_thinks(gateway, native, stream):
    parts = chat(gateway, native, stream, model="thinker", think=True, options={"num_predict": 6})
    assert any(part.thinking for part in parts)


@both_ways
def test_openai_chat_calls_a_tool(gateway, v1, stream):
    tools = [{"type": "function", "function": FUNCTION}]
    forced = {"type": "json_schema", "json_schema": {"name": "call", "schema": FORCED_CALL}}
    parts = complete(gateway, v1, stream, model="tools", tools=tools, response_format=forced, max_tokens=60)
    (call,) = [call.function for part in parts for call in part.tool_calls or ()]
    assert {"name": call.name, "arguments": json.loads(call.arguments)} == CALL


@both_ways
def test_openai_chat_thinks(gateway, v1, stream):
    parts = complete(gateway, v1, stream, model="thinker", reasoning_effort="low", max_tokens=6)
    assert any(getattr(part, "reasoning", None) for part in parts)
