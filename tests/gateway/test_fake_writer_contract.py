"""The fake's `Writer` is rendered, parsed and counted as a real model with the same template is."""

import json

import httpx
import pytest

from tests.gateway.prompts import TOOL
from tests.lab.fake_ollama import FakeOllama, Template, Writer
from tests.lab.fake_ollama.templates import ASSISTANT
from tests.lab.ollama import Ollama

TEMPLATES = {
    "open": Template(),
    "closed": Template(leaves_open=False),
    "bare": Template(tool_tag=""),
    "digits": Template(tool_tag="777"),  # a tag that JSON can have outside a string
    "thinks": Template(opens_thinking="model"),
    "prompted": Template(opens_thinking="prompt"),
}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"name": "weather", "arguments": {"city": "Bern"}}
USER = {"role": "user", "content": "What is the capital of France?"}
BEGUN = {"role": "assistant", "content": "It is"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    writers = {f"{name}:latest": Writer(template=template) for name, template in TEMPLATES.items()}
    with (
        Ollama(tmp_path_factory.mktemp("templates"), models=["smol"]) as real,
        FakeOllama(models=[*writers], writers=writers, profile="0.24") as fake,
    ):
        for name, template in TEMPLATES.items():
            made = post(real, "/api/create", {"model": name, "from": "smol", "template": template.source})
            assert made[-1] == {"status": "success"}
        yield real, fake


def post(server, path, body):
    reply = httpx.post(server.url + path, json=body, timeout=120, trust_env=False)
    return [json.loads(line) for line in reply.text.splitlines()]


def ask(server, model, options=None, **fields):
    path = "/api/chat" if "messages" in fields else "/api/generate"
    return post(server, path, {"model": model, "options": {"temperature": 0, **(options or {})}, **fields})


def rendered(server, model, **fields):
    [reply] = ask(server, model, _debug_render_only=True, **fields)
    return reply.get("error") or (reply["_debug_info"], reply["done"])


def said(lines):
    """The thinking, the content and the calls."""
    parts = [line.get("message", line) for line in lines]
    return (
        "".join(part.get("thinking", "") for part in parts),
        "".join(part.get("content", part.get("response")) for part in parts),
        [call["function"] for part in parts for call in part.get("tool_calls", ())],
    )


@pytest.mark.parametrize("model", TEMPLATES)
def test_the_template_and_its_capabilities_are_shown(servers, model):
    real, fake = (post(server, "/api/show", {"model": model})[0] for server in servers)
    assert fake["template"] == real["template"]
    assert {*fake["capabilities"]} - {"vision"} == {*real["capabilities"]}


HISTORY = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "thinking": "Hm.\n", "tool_calls": [{"function": CALL}]},
    {"role": "tool", "content": "Mild"},
]
RENDERED = {
    "a chat": {"messages": [USER]},
    "no thinking": {"messages": [USER], "think": False},
    "thinking": {"messages": [USER], "think": True},
    "a history": {"messages": HISTORY, "tools": TOOLS},
    "a begun answer": {"messages": [USER, BEGUN | {"thinking": "Hm.\n"}]},
    "an answer in two messages": {"messages": [USER, BEGUN, BEGUN]},
    "too long a chat": {"messages": [USER | {"content": "7" * 5000}, BEGUN, USER]},
    "too long a chat, kept whole": {
        "messages": [USER | {"content": "7" * 5000}, BEGUN, USER],
        "truncate": False,
    },
    "a prompt": {"prompt": "Horses", "system": "Be brief."},
    "a raw prompt": {"prompt": "Horses", "raw": True},
    "a raw prompt with a template": {"prompt": "Horses", "raw": True, "template": "{{ .Prompt }}"},
    "its own template": {"prompt": " Horses\n", "system": "No.", "template": "{{ .Prompt }}", "context": []},
}


@pytest.mark.parametrize("fields", RENDERED.values(), ids=RENDERED)
def test_a_request_is_rendered_alike(servers, fields):
    real, fake = servers
    for model in TEMPLATES:
        assert rendered(fake, model, **fields) == rendered(real, model, **fields), model


def test_a_context_is_the_prompt_and_the_answer_and_goes_before_the_next_prompt(servers):
    for server in servers:
        first = rendered(server, "open", prompt="Horses")[0]["rendered_template"]
        lines = ask(server, "open", {"num_predict": 3}, prompt="Horses")
        second = rendered(server, "open", prompt="Horses", context=lines[-1]["context"])[0]
        assert second["rendered_template"] == first + said(lines)[1] + first
        assert "context" not in ask(server, "open", {"num_predict": 1}, prompt=first, raw=True)[-1]


def test_an_answer_goes_on_from_its_prompt_and_the_counts_add_up(servers):
    """They do for these common words. A real model may write a rare one in other tokens than it reads."""
    for server in servers:
        whole, start = (ask(server, "open", {"num_predict": n}, messages=[USER]) for n in (6, 3))
        prompt = rendered(server, "open", messages=[USER])[0]["rendered_template"] + said(start)[1]
        ways = [
            {"prompt": prompt, "raw": True},
            {"prompt": prompt, "template": "{{ .Prompt }}", "context": []},
            {"messages": [USER, BEGUN | {"content": said(start)[1]}]},
        ]
        for way in ways:
            rest = ask(server, "open", {"num_predict": 3}, **way)
            assert said(start)[1] + said(rest)[1] == said(whole)[1]
            assert rest[-1]["prompt_eval_count"] == whole[-1]["prompt_eval_count"] + 3
            assert (rest[-1]["eval_count"], rest[-1]["done_reason"]) == (3, "length")


def forced(servers, model, value, options=None, **fields):
    """Each server's lines for a model that writes this JSON, which a grammar makes the real one do."""
    real, fake = servers
    prompt = rendered(real, model, **fields)[0]["rendered_template"]
    grammar = {"const": value}
    text = said(ask(real, model, prompt=prompt, raw=True, think=False, format=grammar))[1]
    fake.writers[f"{model}:latest"] = Says(text, template=TEMPLATES[model])
    try:
        return [ask(server, model, options, format=grammar, **fields) for server in servers]
    finally:
        fake.writers[f"{model}:latest"] = Writer(template=TEMPLATES[model])


class Says(Writer):
    def rest(self, prompt, images=()):
        return self.text


THOUGHT = "so 1 < 2 </think>  yes"
PARSED = {
    "a prompt opens thinking": ("prompted", THOUGHT, {"prompt": "Horses"}, ('"so 1 < 2 ', 'yes"', 0)),
    "a raw one too": ("thinks", THOUGHT, {"prompt": "<think>\n", "raw": True}, ('"so 1 < 2 ', 'yes"', 0)),
    "thinking that has begun is content": (
        "thinks",
        THOUGHT,
        {"prompt": f"{ASSISTANT}<think>\nWell,", "raw": True},
        ("", f'"{THOUGHT}"', 0),
    ),
    "a tagged call": ("digits", ["a", 777, CALL, "more"], {"messages": [USER]}, ("", '["a",', 1)),
    "a call with no tag is text": ("open", CALL, {"messages": [USER]}, ("", json.dumps(CALL), 0)),
    "a bare call": ("bare", CALL, {"messages": [USER]}, ("", "", 1)),
    "JSON after text is text": ("bare", [1, CALL], {"messages": [USER]}, ("", json.dumps([1, CALL]), 0)),
    "but not after the prompt's text": ("bare", CALL, {"messages": [USER, BEGUN]}, ("", "", 1)),
    "other JSON is text": ("bare", {"a": 1}, {"messages": [USER]}, ("", '{"a": 1}', 0)),
}


@pytest.mark.parametrize(("model", "value", "fields", "expected"), PARSED.values(), ids=PARSED)
def test_the_parsers_start_afresh(servers, model, value, fields, expected):
    tools = {"tools": TOOLS} if "messages" in fields else {}
    replies = forced(servers, model, value, **fields, **tools)
    real, fake = map(said, replies)
    assert fake == real
    if tools:  # a chat has no line for a token that a parser has kept
        assert all(any(said([line])) for lines in replies for line in lines[:-1])
    thinking, content, calls = expected
    assert (real[0], "".join(real[1].split()), len(real[2])) == (thinking, content.replace(" ", ""), calls)


def test_the_start_of_a_stop_sequence_is_held_back(servers):
    for lines in forced(servers, "open", "one two six two ten end", {"stop": [" two ten"]}, prompt="Count"):
        assert (said(lines)[1], lines[-1]["done_reason"]) == ('"one two six', "stop")
        assert not any(line["response"].endswith(" two") for line in lines)


def test_a_chunk_may_hold_several_tokens_and_the_end_counts_as_one(servers):
    for lines in forced(servers, "open", "a 🐎 b", prompt="Horses"):
        assert said(lines)[1].strip() == '"a 🐎 b"'
        assert lines[-1]["eval_count"] > len(lines)
    for lines in forced(servers, "open", 7, prompt="Horses"):
        assert (lines[-1]["eval_count"], lines[-1]["done_reason"]) == (len(lines), "stop")
