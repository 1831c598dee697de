"""Each official SDK runs a tool loop on each kind of real server.

So small a model calls a tool, and repeats its result, only by following the examples in its history.
"""

import json
from contextlib import ExitStack

import anthropic
import ollama as ollama_sdk
import pytest

from tests.e2e.test_llama_server import TEMPLATE, WEATHER
from tests.e2e.test_sdks import openai_client
from tests.gateway.pools import Pool, endpoint, route
from tests.lab.chat_only import chat_only_proxy
from tests.lab.llama_server import LlamaServer

SERVERS = ("ollama", "llama", "chat-only")
FUNCTION = WEATHER["function"]
EXAMPLES = {"Oslo": "snow", "Lima": "fog", "Cairo": "sun"}
CITY, RESULT = "Paris", "rain"

pytestmark = [
    pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"]),
    pytest.mark.parametrize("model", SERVERS),
]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, ollama):
    """It has a route of the same name for each of SERVERS."""
    workdir = tmp_path_factory.mktemp("tool-loops")
    (workdir / "template.jinja").write_text(TEMPLATE)
    flags = ["--ctx-size", "1024", "--chat-template-file", workdir / "template.jinja", "--reasoning", "off"]
    with ExitStack() as stack:
        llama = stack.enter_context(LlamaServer(workdir, "smol-q8", "gguf", *flags))
        proxy = stack.enter_context(chat_only_proxy(llama.url))
        manifests = [
            endpoint("ollama", ollama, {"kind": "ollama"}),
            endpoint("llama", llama, {"kind": "llama"}, protocol="OpenAI"),
            endpoint("chat-only", proxy, {"kind": "chat-only"}, protocol="OpenAI"),
        ]
        for name in SERVERS:
            backend = {"model": "smol-tools" if name == "ollama" else "gguf"}
            backend["endpointSelector"] = {"matchLabels": {"kind": name}}
            manifests.append(route(name, backend, options={"temperature": 0, "num_predict": 30}))
        yield stack.enter_context(Pool(workdir, manifests))


def history(calling, result):
    """The examples, and then the question. The arguments write a call and its result in the SDK's dialect."""
    turns = []
    for city, weather in EXAMPLES.items():
        call = calling(f"call_{city}", {"city": city})
        answer = {"role": "assistant", "content": f"It has {weather}."}
        turns += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            call,
            result(f"call_{city}", weather),
            answer,
        ]
    return [*turns, {"role": "user", "content": f"What is the weather in {CITY}?"}]


def test_ollama(gateway, model, stream):
    def calling(_, arguments):
        return {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
        }

    def result(_, weather):
        return {"role": "tool", "tool_name": "weather", "content": weather}

    def ask(messages):
        reply = client.chat(model, messages, tools=[WEATHER], stream=stream)
        parts = [part.message for part in (reply if stream else [reply])]
        calls = [call for part in parts for call in part.tool_calls or ()]
        return ollama_sdk.Message(
            role="assistant", content="".join(p.content for p in parts), tool_calls=calls
        )

    with ollama_sdk.Client(gateway.url, trust_env=False) as client:
        messages = history(calling, result)
        first = ask(messages)
        [call] = first.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", {"city": CITY})
        assert RESULT in ask([*messages, first, result(None, RESULT)]).content


def test_openai_chat(gateway, model, stream):
    def calling(id, arguments):
        function = {"name": "weather", "arguments": json.dumps(arguments)}
        return {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}

    def result(id, weather):
        return {"role": "tool", "tool_call_id": id, "content": weather}

    def ask(messages):
        request = {"model": model, "messages": messages, "tools": [WEATHER]}
        if not stream:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    with openai_client(gateway.url, "-") as client:
        messages = history(calling, result)
        first = ask(messages)
        [call] = first.message.tool_calls
        assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": CITY})
        # With every null that the SDK's own dump has.
        second = ask([*messages, first.message.model_dump(), result(call.id, RESULT)])
        assert second.finish_reason == "stop" and RESULT in second.message.content


def test_openai_responses(gateway, model, stream):
    def calling(id, arguments):
        return {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps(arguments)}

    def result(id, weather):
        return {"type": "function_call_output", "call_id": id, "output": weather}

    def ask(items):
        request = {"model": model, "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return client.responses.create(**request)
        *_, last = client.responses.create(**request, stream=True)
        return last.response

    with openai_client(gateway.url, "-") as client:
        # llama.cpp's own route wants the type.
        items = [{"type": "message"} | item for item in history(calling, result)]
        [call] = ask(items).output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": CITY})
        second = ask([*items, call, result(call.call_id, RESULT)])
        assert second.status == "completed" and RESULT in second.output_text


def test_anthropic(gateway, model, stream):
    def calling(id, arguments):
        use = {"type": "tool_use", "id": id, "name": "weather", "input": arguments}
        return {"role": "assistant", "content": [use]}

    def result(id, weather):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": weather}]}

    def ask(messages):
        tool = {"name": "weather", "input_schema": FUNCTION["parameters"]}
        request = {"model": model, "messages": messages, "tools": [tool], "max_tokens": 30}
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=gateway.url, api_key="-", max_retries=0, http_client=transport
    ) as client:
        messages = history(calling, result)
        first = ask(messages)
        [call] = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": CITY})
        second = ask([*messages, {"role": "assistant", "content": first.content}, result(call.id, RESULT)])
        assert second.stop_reason == "end_turn" and RESULT in second.content[0].text
