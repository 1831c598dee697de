"""Reading templates as Ollama does, comparing prompts, and finding a stop sequence that spans a cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.wire.continuation.scanners import SpanningStops
from corral_gateway.wire.continuation.templates import ModelFormat, continues

CALLS = '{{ range .ToolCalls }}{"name": "{{ .Function.Name }}"}{{ end }}{{ end }}'
texts = st.text("ab \n", max_size=6)
words = st.text("ab", min_size=1, max_size=4)
spaces = st.sampled_from(["", " ", "\n"])
dashes = st.sampled_from([("{{", "}}"), ("{{ ", " }}"), ("{{- ", " -}}")])


@pytest.mark.parametrize(
    ("template", "has_tag"),
    [
        ("{{ if .Content }}{{ .Content }}{{- else if .ToolCalls }}<call>\n" + CALLS, True),
        ("{{ if .ToolCalls }}[CALLS] [" + CALLS, True),
        ("{{ if .ToolCalls }}\n{{ range .ToolCalls }}<call>{{ end }}{{ end }}", True),
        ('{{ if and (eq .Role "assistant") .ToolCalls }}<call>' + CALLS, True),
        ("{{ if .ToolCalls }}\n" + CALLS, False),
        ("{{ if .ToolCalls }} [ " + CALLS, False),
        ("{{ if .ToolCalls }}{{ .Content }}<call>" + CALLS, False),
        ("{{ if $message.ToolCalls }}<call>" + CALLS, False),
        ("{{ if (or .Content .ToolCalls) }}<bot>{{ if .ToolCalls }}" + CALLS, False),
        ("{{ if and (not .Content) .ToolCalls }}" + CALLS + "{{ if .ToolCalls }}<end>{{ end }}", False),
        ("{{ .Prompt }}", False),
    ],
)
def test_a_tool_tag_is_the_first_text_under_the_first_test_for_calls(template, has_tag):
    assert ModelFormat(template=template).has_tool_tag is has_tag


@given(words, words, st.lists(spaces, min_size=4, max_size=4), dashes)
def test_thinking_tags_are_the_texts_around_the_thinking(opening, closing, gaps, marks):
    def action(text):
        return text.join(marks)

    inner = opening.join(gaps[:2]) + action(".Thinking") + closing.join(gaps[2:])
    template = action("range .Messages") + action("if and $last (.Thinking)") + inner + action("end") * 2
    assert ModelFormat(template=template).template_tags == (opening, closing)


def test_thinking_tags_are_not_guessed_where_ollama_takes_other_texts():
    template = "{{ range .Messages }}<turn>{{ .Role }}<think>{{ .Thinking }}</think>{{ end }}"
    assert ModelFormat(template=template).template_tags is None


@given(st.text("{}()-. ") | st.text())
def test_no_tags_are_found_in_a_template_that_has_none(template):
    model = ModelFormat(template=template)
    assert (model.has_tool_tag, model.template_tags) == (False, None)


@given(texts, texts, words, texts)
def test_without_thinking_only_the_prompt_and_the_text_continue_it(prompt, before, text, after):
    assert continues(prompt, prompt + before + text + after, "", text) is not bool(before + after)


@given(texts, words, words)
def test_thinking_must_be_there_and_closed_and_the_text_left_open(prompt, thinking, text):
    assert continues(prompt, f"{prompt}<t>{thinking}</t>{text}", thinking, text)
    for wrong in (text, f"<t></t>{text}", f"<t>{thinking} {text}", f"<t>{thinking}</t>{text}<end>"):
        assert not continues(prompt, prompt + wrong, thinking, text)


@given(st.lists(words, max_size=3), texts, st.lists(texts, max_size=4))
def test_a_stop_matches_only_across_the_cut_and_no_other_text_is_lost(stops, sent, pieces):
    scanner, rest = SpanningStops(stops, sent), "".join(pieces)
    passed = "".join(map(scanner.feed, pieces)) + scanner.feed("", is_last=True)
    spans = any(
        (sent + rest).startswith(stop, at)
        for stop in stops
        for at in range(max(len(sent) - len(stop) + 1, 0), len(sent))
    )
    assert (scanner.has_matched, passed) == (spans, "" if spans else rest)
