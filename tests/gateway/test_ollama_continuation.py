"""The request for an answer's rest, for kinds of template and parser that the fake Ollama does not have."""

import json
from dataclasses import dataclass, replace

import pytest

from corral_gateway.errors import CannotResume
from corral_gateway.wire.body import encode
from corral_gateway.wire.continuation import cut_answer
from corral_gateway.wire.continuation.templates import ModelFormat
from tests.gateway.prompts import TOOL
from tests.gateway.resuming import frames, said
from tests.gateway.translating import outbound
from tests.lab.fake_ollama import Template

HEAD, EMPTY = "<user>Hi<bot>", "<think>\n\n</think>\n\n"
GO = ModelFormat(True, True, Template(opens_thinking="model").source)
PARSER = ModelFormat(True, True, "{{ .Prompt }}", has_parser=True)
JINJA = ModelFormat(True, True, "{% for message in messages %}")


@dataclass
class Model:
    """It writes `tokens` after HEAD. A last message renders as `turn`: after its |, with no thinking."""

    format: ModelFormat
    tokens: tuple = ("<think>", "\n", "Hm", "\n", "</think>", "\n\n", "So", " it", " is")
    opening: str = ""  # what a prompt has after HEAD
    turn: str = "{content}<end>"

    def render(self, fields):
        if "prompt" in fields:
            return fields["prompt"]
        last = fields["messages"][-1]
        if last["role"] == "user":
            return HEAD + self.opening
        return HEAD + (self.turn.format(**last) if "thinking" in last else self._without_thinking(last))

    def _without_thinking(self, message):
        return self.turn.rpartition("|")[2].format(**message)

    async def ask(self, path, fields):
        fields = json.loads(encode(fields))
        prompt = self.render(fields)
        if fields.get("_debug_render_only"):
            return encode({"_debug_info": {"rendered_template": prompt}})
        starts = (HEAD + "".join(self.tokens[:at]) for at in range(len(self.tokens)))
        token = next(
            (token for start, token in zip(starts, self.tokens, strict=True) if start == prompt), "?"
        )
        return encode({"response": token, "prompt_eval_count": len(prompt)})

    async def rest(self, thinking, text, **fields):
        fields = {"messages": [{"role": "user", "content": "Hi"}], "stream": True} | fields
        original = outbound("/api/chat", "Ollama", **fields)
        original.reply.feed(line(text, thinking))
        return await cut_answer(original, original.reply, self.format).continuation(self.ask)

    async def prompt(self, thinking, text, **fields):
        """The path of the continuation, and what its prompt has after HEAD."""
        rest = await self.rest(thinking, text, **fields)
        return rest.path, self.render(json.loads(rest.body)).removeprefix(HEAD)


def line(text="", thinking="", **fields):
    return encode({"message": {"content": text, "thinking": thinking}, "done": bool(fields)} | fields) + b"\n"


def raw(*tokens, **ending):
    lines = [*({"response": token, "done": False} for token in tokens), {"done": True} | ending]
    return b"".join(encode(each) + b"\n" for each in lines)


@pytest.mark.parametrize("kind", [GO, PARSER, JINJA])
async def test_the_tags_of_an_empty_thinking_stay_in_the_prompt(kind):
    model = Model(kind, ("<think>", "\n\n", "</think>", "\n\n", "So"))
    assert await model.prompt("", "So") == ("/api/generate", EMPTY + "So")


@pytest.mark.parametrize("kind", [GO, PARSER, JINJA])
@pytest.mark.parametrize("text", ["So", "Well", "<b>"])
async def test_a_model_that_skips_its_thinking_gets_no_tags(kind, text):
    model = Model(kind, ("<",) if text == "<b>" else ("So",))
    assert await model.prompt("", text) == ("/api/generate", text)


@pytest.mark.parametrize("kind", [PARSER, JINJA])
@pytest.mark.parametrize("first", ["<|channel|>", ""])
@pytest.mark.parametrize(("thinking", "text"), [("", "So"), ("Hm", ""), ("Hm", "So")])
async def test_an_answer_after_unknown_markup_does_not_go_on_raw(kind, first, thinking, text):
    with pytest.raises(CannotResume, match="tags are not known"):
        await Model(kind, (first, "final")).rest(thinking, text)


@pytest.mark.parametrize("kind", [PARSER, JINJA])
@pytest.mark.parametrize("opening", ["", "<think>\n"])
async def test_the_usual_tags_are_known_from_the_prompt_or_the_first_token(kind, opening):
    assert await Model(kind, opening=opening).prompt("Hm", "") == ("/api/generate", "<think>\nHm")


async def test_a_parsers_model_goes_on_as_a_message_if_that_is_left_open():
    model = Model(PARSER, turn="<analysis>{thinking}<final>|{content}")
    assert await model.prompt("Hm", "So", raw=True) == ("/api/chat", "<analysis>Hm<final>|So")


async def test_a_jinja_template_does_not_go_on_with_tools():
    with pytest.raises(CannotResume, match="tells a tool call from text"):
        await Model(JINJA, turn="{content}").rest("", "So", tools=[TOOL])


async def test_with_tools_the_message_has_the_empty_thinking_that_only_the_prompt_had():
    model = Model(GO, opening=EMPTY, turn="{content}")
    assert await model.prompt("", "So", tools=[TOOL], think=False) == ("/api/chat", EMPTY + "So")


async def test_with_tools_the_message_has_the_thinking_that_the_prompt_opened():
    model = Model(GO, opening="<think>\n", turn="<think>{thinking}</think>|{content}")
    assert await model.prompt("Hm\n", "So", tools=[TOOL]) == ("/api/chat", "<think>\nHm\n</think>\n\nSo")


async def test_with_tools_the_message_lacks_the_space_that_the_template_adds():
    model = Model(replace(GO, thinks=False), (" So",), turn=" {content}")
    assert await model.prompt("", " So", tools=[TOOL]) == ("/api/chat", " So")
    with pytest.raises(CannotResume, match="does not continue"):
        await model.rest("", "So", tools=[TOOL])


@pytest.mark.parametrize(
    ("rest", "is_whole"),
    [
        (line(done_reason="stop", eval_count=1), True),
        (line(done_reason="stop", eval_count=2), False),
        (line(done_reason="length", eval_count=1), False),
        (line("\nYes") + line(done_reason="stop", eval_count=3), True),
    ],
)
async def test_an_end_that_a_new_thinking_parser_has_dropped_is_an_error(rest, is_whole):
    model = Model(GO, opening="<think>\n", turn="{content}")
    splice = (await model.rest("Hm\n", "So", tools=[TOOL])).reply
    splice.feed(rest)
    assert (splice.finished, isinstance(splice.error(), CannotResume)) == (is_whole, not is_whole)


async def test_thinking_whose_end_cannot_be_seen_ends_in_an_error_after_all_that_came():
    splice = (await Model(JINJA).rest("Hm", "")).reply
    assert said(frames(splice.feed(raw(" so", "Yes", done_reason="stop")).decode())) == (" soYes", "")
    assert (splice.finished, splice.error().outcome) == (False, "template")
