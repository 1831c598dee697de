"""Answers of a real llama.cpp that stop short, read with the official SDKs."""

import asyncio
import json
from contextlib import aclosing

import aiohttp
import anthropic
import httpx
import ollama
import openai
import pytest
from aiohttp import web

from corral_pool.probe import probe_for
from corral_pool.snapshot import Endpoint, Server
from tests.e2e.test_llama_server import WEATHER
from tests.e2e.test_sdks import openai_client
from tests.gateway.pools import Pool, endpoint, route
from tests.lab.fake_engine import CLOSE, FakeEngine
from tests.lab.fake_ollama import FakeOllama
from tests.lab.llama_server import LlamaServer, weights_file
from tests.lab.templates import jinja_template

# As Qwen3's does, it writes an empty thought where thinking is off. With `bare` it does not.
TEMPLATE = jinja_template("{%- if enable_thinking %}<think>{% elif not bare %}<think></think>{% endif %}")
# The model is sure of each token of these answers, so a colder cache does not change them.
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9"
ASK = {"role": "user", "content": "Count."}
SAID = {"role": "assistant", "content": f"<think></think>{COUNTING}"}
MESSAGES = [ASK, SAID, ASK, SAID, ASK]
THOUGHT = SAID | {"content": COUNTING, "reasoning_content": "I will count to nine."}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
LIMIT = 12
USUAL = {"model": "smol", "temperature": 0}


class Cutter:
    """An `intercept` that forwards to llama.cpp, and breaks one stream after so many events.

    Ending the stream here, and not at a time, makes the cut the same however busy the machine is.
    """

    def __init__(self, llama):
        self.llama = llama
        self.events, self.kills = None, False
        self.hidden = ("/v1/messages", "/v1/responses")  # so that they are translated
        self._restart = None

    async def __call__(self, request):
        if request.path in self.hidden:
            return web.Response(status=404, text="Not Found")
        try:
            return await self._forward(request)
        except aiohttp.ClientError:
            request.transport.close()
            return web.Response()

    async def _forward(self, request):
        url, body = self.llama.url + request.path, await request.read()
        async with aiohttp.request(request.method, url, data=body) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for line in reply.content:
                await response.write(line)
                if self.events and line == b"\n":
                    self.events -= 1
                    if not self.events:
                        break
            else:
                return response
            if self.kills:
                if self._restart:
                    await self._restart
                self.llama.kill()
                self._restart = asyncio.get_running_loop().run_in_executor(None, self.llama.start)
        request.transport.close()
        return response


@pytest.fixture(scope="module")
def cutter(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("llama")
    (workdir / "template.jinja").write_text(TEMPLATE)
    flags = ["--ctx-size", "1024", "--chat-template-file", workdir / "template.jinja", "--reasoning", "off"]
    with LlamaServer(workdir, "smol-q8", "smol", *flags) as llama:
        yield Cutter(llama)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, cutter):
    with FakeOllama(intercept=cutter) as proxy:
        manifests = [
            endpoint("llama", proxy, protocol="OpenAI"),
            route("smol", "smol", timeouts={"unavailable": "2m"}),
        ]
        with Pool(tmp_path_factory.mktemp("gateway"), manifests) as pool:
            yield pool


@pytest.fixture
def v1(gateway):
    with openai_client(gateway.url, "-") as client:
        yield client


@pytest.fixture
def cut(gateway, cutter):
    """Reads an answer whole, and then cut after so many events. The two must be equal."""

    def read(ask, events, *, kills=False):
        whole, before = ask(), gateway.metric("corral_resumes_total", outcome="resumed")
        cutter.events, cutter.kills = events, kills
        assert ask() == whole
        assert gateway.metric("corral_resumes_total", outcome="resumed") == before + 1
        return whole

    return read


def chat(v1, messages=MESSAGES, limit=LIMIT, **fields):
    counts = {"include_usage": True}
    stream = v1.chat.completions.create(
        **USUAL, messages=messages, max_tokens=limit, stream=True, stream_options=counts, extra_body=fields
    )
    *chunks, last = stream
    choices = [chunk.choices[0] for chunk in chunks]
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert [choice.delta.role for choice in choices if choice.delta.role] == ["assistant"]
    return (
        "".join(choice.delta.content or "" for choice in choices),
        "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices),
        [choice.finish_reason for choice in choices if choice.finish_reason],
        (last.usage.prompt_tokens, last.usage.completion_tokens),
    )


def test_a_chat_outlives_a_kill(cut, v1):
    text, _, reasons, (_, written) = cut(lambda: chat(v1), 5, kills=True)
    assert (text, reasons, written) == (COUNTING[:LIMIT], ["length"], LIMIT)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for this route
def test_a_completion_outlives_a_kill(cut, v1):
    def ask():
        *chunks, last = v1.completions.create(
            **USUAL, prompt="1, 2, 3, 4,", stop=["9"], stream=True, stream_options={"include_usage": True}
        )
        assert len({chunk.id for chunk in [*chunks, last]}) == 1
        return "".join(chunk.choices[0].text for chunk in chunks), last.usage.total_tokens

    assert cut(ask, 4, kills=True)[0] == " 5, 6, 7, 8, "


def test_ollamas_chat_outlives_a_kill(cut, gateway):
    def ask():
        with ollama.Client(gateway.url, trust_env=False) as client:
            options = {"temperature": 0, "num_predict": LIMIT}
            parts = [*client.chat("smol", MESSAGES, stream=True, options=options)]
        [last] = [part for part in parts if part.done]
        return "".join(part.message.content for part in parts), last.prompt_eval_count, last.eval_count

    assert cut(ask, 5, kills=True)[::2] == (COUNTING[:LIMIT], LIMIT)


def message(gateway):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with (
        anthropic.Anthropic(
            base_url=gateway.url, api_key="-", max_retries=0, http_client=transport
        ) as claude,
        claude.messages.stream(
            model="smol", messages=MESSAGES, max_tokens=LIMIT, extra_body={"temperature": 0}
        ) as events,
    ):
        reply = events.get_final_message()
    return [block.text for block in reply.content], reply.stop_reason, reply.usage.output_tokens


def test_a_relayed_message_ends_in_an_error(cutter, tmp_path):
    relay = Cutter(cutter.llama)
    relay.hidden, relay.events = (), 5
    with (
        FakeOllama(intercept=relay) as proxy,
        Pool(tmp_path, [endpoint("llama", proxy, protocol="OpenAI")]) as pool,
        pytest.raises(anthropic.APIError, match="was not resumed"),
    ):
        message(pool)


def test_a_translated_message_goes_on(cut, gateway):
    assert cut(lambda: message(gateway), 5) == ([COUNTING[:LIMIT]], "max_tokens", LIMIT)


def test_a_translated_response_goes_on(cut, v1):
    def ask():
        with v1.responses.stream(**USUAL, input=MESSAGES, max_output_tokens=LIMIT) as stream:
            events = [*stream]
        assert [event.sequence_number for event in events] == [*range(len(events))]
        return events[-1].response.output_text, events[-1].response.usage.output_tokens

    assert cut(ask, 5) == (COUNTING[:LIMIT], LIMIT)


def test_it_goes_on_with_tools(cut, v1):
    assert cut(lambda: chat(v1, tools=[WEATHER]), 5)[0] == COUNTING[:LIMIT]


@pytest.mark.parametrize("events", [3, 10], ids=["inside", "after"])
def test_thinking_stays_apart_from_the_text(cut, v1, events):
    messages = [ASK, THOUGHT, ASK, THOUGHT, ASK]
    text, thinking, *_ = cut(lambda: chat(v1, messages, 18, tools=[WEATHER], **THINKING), events)
    assert thinking == THOUGHT["reasoning_content"]
    assert text and COUNTING.startswith(text)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"chat_template_kwargs": {"bare": True}}, "template does not continue"),
        ({"grammar": 'root ::= "a b c d e f"'}, "grammar"),
        # Of "<<", llama.cpp would stream the last again, as it might begin a call's tag.
        ({"tools": [WEATHER], "logit_bias": [["<", 100]]}, "parser would not go on"),
    ],
)
def test_what_would_go_on_wrongly_ends_in_an_error(v1, cutter, fields, why):
    cutter.events, cutter.kills = 3, False
    with pytest.raises(openai.APIError, match=why):
        chat(v1, **fields)


@pytest.mark.parametrize(
    ("start", "answer"),
    [
        ([], f"b{CLOSE}"),
        ([{"role": "assistant", "content": "", "reasoning_content": "a \n"}], f"a \nb{CLOSE}"),
        ([{"role": "assistant", "content": " a", "reasoning_content": "a \n"}], f"a \n{CLOSE} ab"),
    ],
)
def test_the_fake_renders_and_repeats_a_start_as_llama_cpp_does(cutter, start, answer):
    body = {"messages": [ASK, *start], "max_tokens": 1, "logit_bias": [["b", 100]], **THINKING}

    def said(post):
        plain = json.loads(post("/v1/chat/completions", body | {"stream": False}))["choices"][0]["message"]
        events = post("/v1/chat/completions", body | {"stream": True}).split(b"\n\n")
        deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events[:3]]
        prompt = json.loads(post("/apply-template", body))
        return prompt, plain["content"], plain["reasoning_content"], deltas

    def real(path, body):
        return httpx.post(cutter.llama.url + path, json=body, trust_env=False, timeout=120).content

    assert said(FakeEngine(answer=answer).reply) == said(real)


def test_llama_cpp_tells_the_name_of_its_models_file(cutter):
    async def engines():
        server = Server(name="llama", url=cutter.llama.url)
        async with aclosing(probe_for(Endpoint(name="llama", protocol="OpenAI"), server)) as probe:
            await probe.models()
            return await probe.engines()

    assert asyncio.run(engines())["smol"].file == weights_file("smol-q8").name
