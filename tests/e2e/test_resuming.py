"""Answers go on when a real Ollama dies under them: the official SDKs, through a gateway.

The model recites a given answer, with margins that no CPU's rounding closes. So every resumed answer must
equal the uninterrupted one to its end, which for `STORY` is over 20 tokens past the cut.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import psutil
import pytest

from benchmarks.common.servers import unload_all
from tests.e2e.answers import (
    Answer,
    Question,
    anthropic_messages,
    ask,
    chat_session,
    ollama_chat,
    ollama_generate,
    openai_chat,
    openai_completions,
    openai_responses,
)
from tests.gateway.pools import Pool, endpoint, route
from tests.gateway.prompts import TOOL
from tests.lab.holding_proxy import HoldingProxy
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for
from tests.lab.templates import CUE, STORY, TEMPLATES, create, messages_for, prompt_for

# The openai SDK marks /v1/completions as deprecated, but Ollama serves it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

THOUGHT = "My friend wants a short story about animals."
SHORT_STORY = "Seven brown horses left."
# Tokens to cut after. Each is in the answer once.
IN_THOUGHT = ["My", " friend", " wants", " short", " animals"]
IN_STORY = ["Seven", " brown", " horses", " left", " farm", " at", " dawn"]

WEIGHTS = "smol-q8"  # the quickest
PLAIN = Question(WEIGHTS, prompt_for(STORY))
WITH_TOOLS = Question("open-tools", prompt_for(STORY), tools=(TOOL,))
# Ollama drops the white space after each tag, so the client never sees it.
THINKING_ANSWER = f"<think>\n{THOUGHT}</think>\n\n{STORY}"
THINKING = Question("open-think", prompt_for(THINKING_ANSWER), think=True)

CHATS = [ollama_chat, openai_chat, openai_responses, anthropic_messages]
STOPPED = {openai_responses: "completed", anthropic_messages: "end_turn"}
PARSERS = ["qwen3.5", "nemotron-3-nano"]
STORED = [WEIGHTS, "smol-tools"]
MODELS = [*STORED, *TEMPLATES, "closed-tools", "harmony", *PARSERS]
# After an open template, this closes a last assistant message, as the templates of the stored models do.
CLOSING = "{{ if gt (len .Messages) 1 }}<|im_end|>\n<|im_start|>assistant\n{{ end }}"


@contextmanager
def server_with_models(workdir):
    with Ollama(workdir, models=STORED) as server:
        for name in TEMPLATES:
            create(server, name, WEIGHTS)
        create(server, "closed-tools", WEIGHTS, template=TEMPLATES["open-tools"] + CLOSING)
        create(server, "harmony", WEIGHTS, parser="harmony")
        for name in PARSERS:
            create(server, name, WEIGHTS, renderer=name, parser=name)
        yield server


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    with server_with_models(tmp_path_factory.mktemp("survivor")) as server:
        yield server


@pytest.fixture(scope="module")
def mortal(tmp_path_factory):
    with server_with_models(tmp_path_factory.mktemp("victim")) as server:
        yield server


@pytest.fixture
def victim(mortal):
    return mortal.start()


@pytest.fixture
def proxy(victim):
    with HoldingProxy(victim.port) as proxy:
        yield proxy


def gateway_of(workdir, *endpoints, models=MODELS, **spec):
    settings = {"options": {"temperature": 0}, "queue": {"overflowAfter": "1h"}, **spec}
    return Pool(workdir, [*endpoints, *(route(name, name, **settings) for name in models)], sessions=True)


@pytest.fixture
def gateway(tmp_path, proxy, survivor):
    """It sends every request to the victim, for as long as that is up."""
    endpoints = endpoint("victim", proxy, parallel=16), endpoint("survivor", survivor, priority=1)
    with gateway_of(tmp_path, *endpoints) as gateway:
        gateway.wait_until_up("victim")
        gateway.wait_until_up("survivor")
        yield gateway


@dataclass
class Stream:
    dialect: object
    question: Question
    cut: str  # the last token that the first server sends


def streams(dialects, question, cuts):
    return [Stream(dialect, question, cut) for dialect, cut in zip(dialects, cuts, strict=False)]


def interrupt(gateway, proxy, streams, fault):
    """Starts the streams, holds each at its cut, calls `fault`, and returns the answers."""
    with ThreadPoolExecutor(len(streams)) as threads:
        running = []
        try:
            for stream in streams:
                held = proxy.hold_after(f'{stream.cut}"')
                running.append(threads.submit(ask, stream.dialect, gateway.url, stream.question))
                wait_for(lambda held=held: held.is_set() or running[-1].done(), "the cut", 120)
                assert held.is_set(), running[-1].result()
            fault()
            return [answer.result(240) for answer in running]
        except BaseException:
            gateway.kill()  # which ends the threads
            raise


def uninterrupted(server, question, dialect=ollama_chat):
    """The answer of a server that no gateway stands before."""
    answer = ask(dialect, server.url, question)
    assert answer.error is None, answer
    return answer


def assert_whole(streams, answers, expected):
    for stream, answer in zip(streams, answers, strict=True):
        ending = STOPPED.get(stream.dialect, "stop")
        assert replace(answer, context=None) == replace(expected, endings=[ending]), stream.dialect.__name__


def resumes(gateway, outcome="resumed"):
    wait_for(lambda: gateway.metric("corral_inflight_requests") == 0, "requests to end")
    return gateway.metric("corral_resumes_total", outcome=outcome)


def test_every_dialect_gets_its_whole_answer_when_the_server_is_killed(gateway, proxy, victim, survivor):
    cut = streams([ollama_generate, *CHATS, openai_completions, chat_session], PLAIN, IN_STORY)
    answers = interrupt(gateway, proxy, cut, victim.kill)
    expected = uninterrupted(survivor, PLAIN, ollama_generate)
    assert expected.text == STORY
    assert answers[0].context == expected.context
    assert_whole(cut, answers, replace(expected, context=None))
    assert resumes(gateway) == len(cut)
    charged = [gateway.metric("corral_tokens_total", type=kind) for kind in ("prompt", "completion")]
    assert charged == [len(cut) * tokens for tokens in expected.usage]


def test_with_tools_offered(gateway, proxy, victim, survivor):
    cut = streams(CHATS, WITH_TOOLS, IN_STORY)
    answers = interrupt(gateway, proxy, cut, victim.kill)
    expected = uninterrupted(survivor, WITH_TOOLS)
    assert (expected.text, expected.calls) == (STORY, [])
    assert_whole(cut, answers, expected)
    assert resumes(gateway) == len(cut)


@pytest.mark.parametrize("cuts", [IN_THOUGHT, IN_STORY], ids=["inside", "after"])
def test_with_thinking(gateway, proxy, victim, survivor, cuts):
    cut = streams([ollama_generate, *CHATS], THINKING, cuts)
    answers = interrupt(gateway, proxy, cut, victim.kill)
    expected = uninterrupted(survivor, THINKING, ollama_generate)
    assert (expected.thinking, expected.text) == (THOUGHT, STORY)
    assert answers[0].context == expected.context
    assert_whole(cut, answers, replace(expected, context=None))
    assert resumes(gateway) == len(cut)


def test_after_thinking_with_tools_offered(gateway, proxy, victim, survivor):
    # The template writes the tags this time, so the tokens are the model's only if it spaces them alike.
    question = replace(THINKING, prompt=prompt_for(f"<think>{THOUGHT}</think>{STORY}"), tools=(TOOL,))
    cut = streams([openai_responses, anthropic_messages], question, IN_STORY)
    answers = interrupt(gateway, proxy, cut, victim.kill)
    expected = uninterrupted(survivor, question)
    assert (expected.thinking, expected.text) == (THOUGHT, STORY)
    assert_whole(cut, answers, expected)
    assert resumes(gateway) == len(cut)


def test_a_tool_call_after_the_cut_arrives_as_a_call(gateway, proxy, victim):
    call = '<tool_call>{"name":"weather","arguments":{"city":"Bern"}}</tool_call>'
    question = replace(WITH_TOOLS, prompt=prompt_for(SHORT_STORY + call))
    for answer in interrupt(gateway, proxy, streams(CHATS, question, IN_STORY), victim.kill):
        assert (answer.error, answer.text) == (None, SHORT_STORY)
        assert (answer.calls, len(answer.endings)) == ([("weather", {"city": "Bern"})], 1)
    assert resumes(gateway) == len(CHATS)


def test_models_with_a_built_in_parser(gateway, proxy, victim):
    """qwen3.5 leaves a last assistant message open, and nemotron closes it. Both trim their thinking."""
    prompt = prompt_for(f"<think>\n{THOUGHT}\n</think>\n\n{SHORT_STORY}")
    qwen, nemotron = (Question(model, prompt, think=True) for model in PARSERS)
    cut = [*streams([ollama_chat] * 2, qwen, [" friend", " brown"]), Stream(ollama_chat, nemotron, " brown")]
    answers = interrupt(gateway, proxy, cut, victim.kill)
    for stream, answer in zip(cut, answers, strict=True):
        assert (answer.thinking, answer.text) == (THOUGHT, SHORT_STORY)
        assert answer == ask(ollama_chat, gateway.url, stream.question)
    assert resumes(gateway) == len(cut)


def test_a_built_in_parser_with_tools_and_no_thinking(gateway, proxy, victim):
    """qwen3.5 ends such a prompt with empty thinking, which it repeats only when it is told to think."""
    text = "7 brown horses left the farm at dawn."
    question = Question("qwen3.5", prompt_for(f"<think>\n\n</think>\n\n{text}"), tools=(TOOL,))
    [answer] = interrupt(gateway, proxy, [Stream(anthropic_messages, question, " brown")], victim.kill)
    assert (answer.error, answer.thinking, answer.text) == (None, "", text)
    assert resumes(gateway) == 1


def test_what_cannot_be_continued_rightly_ends_in_an_error(gateway, proxy, victim):
    cut = [
        *streams(CHATS, replace(WITH_TOOLS, model="closed-tools"), IN_STORY),
        Stream(ollama_chat, replace(WITH_TOOLS, model="smol-tools"), " brown"),
        Stream(ollama_chat, replace(WITH_TOOLS, model="open-bare"), " brown"),
        Stream(ollama_chat, replace(THINKING, tools=(TOOL,)), " friend"),
        # Its parser drops the header, so the prompt and the text sent are not what the model had before it.
        Stream(
            ollama_chat, Question("harmony", prompt_for(f"<|channel|>final<|message|> {STORY}")), " brown"
        ),
    ]
    for stream, answer in zip(cut, interrupt(gateway, proxy, cut, victim.kill), strict=True):
        assert "the answer was not resumed" in str(answer.error), answer
        said = THOUGHT if stream.question.think else STORY
        assert (answer.thinking + answer.text).lstrip() == said[: said.index(stream.cut) + len(stream.cut)]
        assert answer.endings == []
    assert (resumes(gateway), resumes(gateway, "template")) == (0, len(cut))


def test_limits_hold_when_the_server_is_stopped(gateway, proxy, victim):
    """By SIGTERM, as in a rollout."""
    cut = [
        Stream(ollama_chat, replace(PLAIN, longest=8), " brown"),
        Stream(ollama_chat, replace(PLAIN, stop=" horses left"), " brown"),
    ]
    limited, stopped = interrupt(gateway, proxy, cut, victim.stop)
    assert (limited.text, limited.endings) == ("Seven brown horses left the farm at dawn", ["length"])
    assert limited.usage[1] == 8
    assert (stopped.text, stopped.endings) == ("Seven brown", ["stop"])
    assert resumes(gateway) == len(cut)


def test_the_only_server_is_restarted(tmp_path, proxy, victim):
    def restart():
        victim.kill()
        gateway.wait_until_up("victim", False)
        victim.start()

    cut = [Stream(openai_chat, PLAIN, " brown")]
    with gateway_of(tmp_path, endpoint("victim", proxy), timeouts={"unavailable": "3m"}) as gateway:
        assert_whole(cut, interrupt(gateway, proxy, cut, restart), uninterrupted(victim, PLAIN))
        assert resumes(gateway) == 1


def test_the_runner_crashes(tmp_path, victim):
    """Ollama's own error line has to follow the crash, so no proxy holds this stream."""

    def ask_and_crash():
        answer = Answer()
        with ThreadPoolExecutor(1) as thread:
            asked = thread.submit(ask, ollama_chat, gateway.url, PLAIN, answer)
            while not (answer.text or asked.done()):
                time.sleep(0.005)
            for runner in psutil.Process(victim.pid).children():
                with suppress(psutil.NoSuchProcess):
                    runner.kill()
        return answer if answer.error or resumes(gateway) else None

    with gateway_of(tmp_path, endpoint("victim", victim)) as gateway:
        # On a fast machine an answer may end before the signal lands. Then another is asked for.
        answer = wait_for(ask_and_crash, "a crash in mid-answer", 120)
        assert answer == uninterrupted(victim, PLAIN)
        assert resumes(gateway) == 1


def test_reasoning_that_fills_its_context_ends_in_an_answer(tmp_path, survivor):
    # The model holds the examples, so the gateway cannot see how little room they leave.
    roomy = Question("recites", CUE, think=True)
    create(survivor, "recites", "open-think", messages=messages_for(THINKING_ANSWER))
    expected = uninterrupted(survivor, roomy)
    create(survivor, "tight", "recites", parameters={"num_ctx": expected.usage[0] + 6})
    tight = replace(roomy, model="tight")
    unload_all(survivor.url)  # a larger context that is loaded would serve
    with gateway_of(tmp_path, endpoint("survivor", survivor), models=["tight"]) as gateway:
        answer = ask(ollama_chat, gateway.url, tight)
        assert (answer.thinking, answer.text) == (THOUGHT, STORY)
        assert answer == expected
        assert resumes(gateway, "grown") == 1
