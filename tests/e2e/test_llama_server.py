"""Ollama's CLI and the official SDKs, through a gateway to real llama.cpp servers."""

import base64
import json
import math

import httpx
import ollama as ollama_sdk
import pytest

from tests.gateway.pools import Pool, endpoint, lines, route
from tests.lab.llama_server import LlamaServer
from tests.lab.processes import run
from tests.lab.templates import jinja_template
from tests.lab.tools import program

PROMPT = "Name three animals that live on a farm."
MESSAGES = [{"role": "user", "content": PROMPT}]
OPTIONS = {"temperature": 0, "num_predict": 6}
V1_OPTIONS = {"temperature": 0, "max_tokens": 6}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
# llama.cpp learns from the template how a model marks its thinking and its tool calls.
TEMPLATE = jinja_template("{%- if enable_thinking %}<think>{% endif %}")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("llama")
    (workdir / "template.jinja").write_text(TEMPLATE)
    template = ["--chat-template-file", workdir / "template.jinja", "--reasoning", "off"]
    with LlamaServer(workdir, "smol-q8", "smol", "--ctx-size", "1024", *template) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, llama):
    workdir = tmp_path_factory.mktemp("gateway")
    with LlamaServer(workdir, "minilm", "minilm", "--embeddings") as embedder:
        manifests = [
            endpoint("llama", llama.url + "/v1", protocol="OpenAI"),
            endpoint("embedder", embedder, protocol="OpenAI"),
            route("short", "smol", options=OPTIONS),
        ]
        with Pool(workdir, manifests) as pool:
            yield pool


@pytest.fixture
def native(gateway):
    with ollama_sdk.Client(gateway.url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def direct(llama):
    def post(path, **body):
        reply = httpx.post(llama.url + path, json=V1_OPTIONS | body, trust_env=False, timeout=120)
        return reply.raise_for_status().json()

    return post


@pytest.fixture(scope="module")
def expected(direct):
    reply = direct("/v1/chat/completions", messages=MESSAGES)
    assert reply["choices"][0]["message"]["content"]
    return reply["choices"][0]["message"]["content"], reply["usage"]


def as_parts(reply, stream):
    return list(reply) if stream else [reply]


def test_the_cli(gateway, expected, tmp_path):
    def cli(*words):
        return run([program("ollama"), *words], env={"OLLAMA_HOST": gateway.url, "HOME": str(tmp_path)})

    listed = {line.split()[0].removesuffix(":latest") for line in cli("list").splitlines()[1:]}
    assert listed == {"smol", "minilm", "short"}
    assert "completion" in cli("show", "smol")
    assert cli("run", "short", PROMPT).strip() == expected[0].strip()
    assert [line.split()[0] for line in cli("ps").splitlines()] == ["NAME"]
    cli("stop", "short")


def test_show_has_the_servers_context_length(native):
    info = native.show("smol").modelinfo
    assert info[info["general.architecture"] + ".context_length"] == 1024


@pytest.mark.parametrize("stream", [False, True])
def test_chat_gives_the_servers_text_and_counts(gateway, native, expected, stream):
    text, usage = expected
    before = gateway.metric("corral_tokens_total", source="reported")
    parts = as_parts(native.chat("smol", MESSAGES, options=OPTIONS, stream=stream), stream)
    last = parts[-1]
    assert "".join(part.message.content for part in parts) == text
    assert (last.model, last.done, last.done_reason) == ("smol", True, "length")
    assert (last.prompt_eval_count, last.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert gateway.metric("corral_tokens_total", source="reported") - before == usage["total_tokens"]


def test_an_answer_that_the_client_began_is_continued_and_not_repeated(native):
    messages = [*MESSAGES, {"role": "assistant", "content": "Three farm animals are"}]
    streamed = "".join(part.message.content for part in native.chat("short", messages, stream=True))
    assert streamed and native.chat("short", messages).message.content == streamed


def test_the_servers_own_name_for_the_token_limit_does_not_beat_the_route(gateway):
    reply = gateway.chat("short", "/v1/chat/completions", messages=MESSAGES, n_predict=12)
    assert reply.json()["usage"]["completion_tokens"] == OPTIONS["num_predict"]


def test_suffix_is_refused_because_the_server_drops_it(direct, native):
    plain, with_suffix = (
        direct("/v1/completions", prompt="def f(", max_tokens=1, **more) for more in ({}, {"suffix": "a + b"})
    )
    assert with_suffix["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
    with pytest.raises(ollama_sdk.ResponseError, match="'suffix'"):
        native.generate("smol", "def f(", suffix="a + b")


def test_generate_streams_by_default_and_the_routes_options_win(gateway, expected):
    body = {"model": "short", "prompt": PROMPT, "options": {"num_predict": 50, "temperature": 2}}
    reply = gateway.http.post("/api/generate", json=body)
    *parts, last = lines(reply)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(part["response"] for part in parts) == expected[0]
    assert (last["response"], last["done"], last["eval_count"]) == ("", True, 6)


@pytest.mark.parametrize("stream", [False, True])
def test_a_raw_prompt_gets_no_template(native, direct, stream):
    want = direct("/v1/completions", prompt="One, two,")
    parts = as_parts(native.generate("smol", "One, two,", raw=True, options=OPTIONS, stream=stream), stream)
    assert "".join(part.response for part in parts) == want["choices"][0]["text"]
    assert parts[-1].prompt_eval_count == want["usage"]["prompt_tokens"]


def test_stop(native, expected):
    word = expected[0].split()[2]
    reply = native.generate("smol", PROMPT, options=OPTIONS | {"stop": [word]})
    assert (reply.response, reply.done_reason) == (expected[0].partition(word)[0], "stop")


def test_format(native):
    schema = {"type": "object", "properties": {"animal": {"enum": ["yak"]}}, "required": ["animal"]}
    options = OPTIONS | {"num_predict": 40}
    reply = native.chat("smol", MESSAGES, format=schema | {"additionalProperties": False}, options=options)
    assert json.loads(reply.message.content) == {"animal": "yak"}
    assert native.generate("smol", PROMPT, format="json", options=OPTIONS).response.lstrip().startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking(native, stream):
    parts = as_parts(native.chat("smol", MESSAGES, think=True, options=OPTIONS, stream=stream), stream)
    assert "".join(part.message.thinking or "" for part in parts)
    reply = native.chat("smol", MESSAGES, think=False, options=OPTIONS)
    assert reply.message.content and not reply.message.thinking


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_and_their_history(native, stream):
    """So small a model calls a tool only by following the examples in its history."""
    history = []
    for city in ("Oslo", "Lima", "Cairo"):
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        history += [
            {"role": "user", "content": city},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "weather", "content": "sun"},
        ]
    history.append({"role": "user", "content": "Paris"})
    reply = native.chat(
        "smol", history, tools=[WEATHER], options=OPTIONS | {"num_predict": 40}, stream=stream
    )
    parts = as_parts(reply, stream)
    calls = [call.function for part in parts for call in part.message.tool_calls or ()]
    assert [(call.name, call.arguments) for call in calls] == [("weather", {"city": "Paris"})], parts
    assert parts[-1].done_reason == "stop"


def test_logprobs(native):
    reply = native.generate("smol", PROMPT, options=OPTIONS, logprobs=True, top_logprobs=2)
    assert "".join(entry.token for entry in reply.logprobs) == reply.response
    assert {len(entry.top_logprobs) for entry in reply.logprobs} == {2}


def test_embeddings_agree_with_ollamas(native, ollama):
    texts = ["a horse", "a herd of cattle"]
    with ollama_sdk.Client(ollama.url, trust_env=False) as real:
        for dimensions in (None, 16):
            got, want = (client.embed("minilm", texts, dimensions=dimensions) for client in (native, real))
            assert got.embeddings == [pytest.approx(vector, abs=5e-3) for vector in want.embeddings]
            assert math.hypot(*got.embeddings[0]) == pytest.approx(1)
            assert got.prompt_eval_count > 0
    assert len(native.embeddings("minilm", "a horse").embedding) == 384


def test_a_prompt_that_is_too_long_is_the_clients_mistake(native):
    with pytest.raises(ollama_sdk.ResponseError, match="context") as refused:
        native.generate("smol", "horse " * 2000)
    assert refused.value.status_code == 400


def test_an_input_that_the_model_cannot_take_is_refused_with_the_reason(gateway):
    image = base64.b64encode(b"\x89PNG" + bytes(20)).decode()
    for path, body, reason in [
        ("/api/generate", {"model": "smol", "prompt": "Hi", "images": [image]}, "image input"),
        ("/api/embed", {"model": "minilm", "input": "horse " * 2000}, "2002 tokens > 512 maximum"),
        ("/api/embed", {"model": "smol", "input": "horse"}, "does not support embeddings"),
    ]:
        reply = gateway.http.post(path, json=body)
        assert reply.is_error and reason in reply.json()["error"]


def test_v1_routes_are_relayed(gateway, expected):
    text = expected[0]
    chat = gateway.chat("short", "/v1/chat/completions", messages=MESSAGES).json()
    assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("short", text)
    message = gateway.chat("short", "/v1/messages", messages=MESSAGES, max_tokens=50).json()
    assert (message["model"], message["content"][0]["text"]) == ("short", text)
    response = gateway.http.post("/v1/responses", json={"model": "short", "input": PROMPT}).json()
    assert (response["model"], response["output"][0]["content"][0]["text"]) == ("short", text)
    vectors = gateway.http.post("/v1/embeddings", json={"model": "minilm", "input": "a horse"}).json()
    assert len(vectors["data"][0]["embedding"]) == 384


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_v1_streams_are_relayed_and_counted(gateway, expected, path):
    before = gateway.metric("corral_tokens_total", source="reported")
    prompt = {"input": PROMPT} if path == "/v1/responses" else {"messages": MESSAGES, "max_tokens": 50}
    reply = gateway.http.post(path, json={"model": "short", "stream": True, **prompt})
    assert reply.headers["content-type"] == "text/event-stream"
    assert '"error":{' not in reply.text
    assert gateway.metric("corral_tokens_total", source="reported") - before == expected[1]["total_tokens"]


def test_a_null_is_an_absent_field(gateway, expected):
    body = {"model": "minilm", "input": "a horse", "encoding_format": None, "dimensions": None}
    assert len(gateway.http.post("/v1/embeddings", json=body).json()["data"][0]["embedding"]) == 384
    messages = [MESSAGES[0] | dict.fromkeys(("name", "tool_call_id", "reasoning_content"))]
    nulls = dict.fromkeys(("tools", "stop", "response_format", "chat_template_kwargs", "logit_bias"))
    reply = gateway.chat("short", "/v1/chat/completions", messages=messages, **nulls)
    assert reply.json()["choices"][0]["message"]["content"] == expected[0]


def test_an_empty_assistant_message_at_the_end_changes_nothing(gateway, native, expected):
    messages = [*MESSAGES, {"role": "assistant", "content": ""}]
    assert native.chat("short", messages).message.content == expected[0]
    reply = gateway.chat("short", "/v1/chat/completions", messages=messages)
    assert reply.json()["choices"][0]["message"]["content"] == expected[0]
