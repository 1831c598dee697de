"""What a template tells of Ollama's parsers, and whether one prompt continues another. Pure."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from corral_pool.probe import EngineName

# Ollama's tags are the texts around .Thinking, and the first text under `if .ToolCalls`.
_THINKING = re.compile(
    r"\{\{-?\s*(?:if|else|range|with)\b[^{}]*\}\}([^{}]+)"
    r"\{\{-?\s*\.Thinking\s*-?\}\}([^{}]+)\{\{-?\s*(?:end|else)\b"
)
_IF = re.compile(r"\{\{-?\s*(?:else\s+)?if\b([^{}]*)\}\}")
_CONDITION_PART = re.compile(r"[()]|[^\s()]+")
_FIRST_TEXT = re.compile(r"(?:\s|\{\{-?\s*(?:range|if|with)\b[^{}]*\}\})*+([^{]*)")
_LONGEST_MARKUP = 128  # characters that a template may put before thinking, or after it


class Tags(NamedTuple):
    opening: str
    closing: str


_USUAL_TAGS = Tags("<think>", "</think>")


@dataclass(frozen=True)
class ModelFormat:
    """What /api/show tells of a model. The defaults are those of one that it has not described."""

    writes_text: bool = False
    thinks: bool = False
    template: str = ""
    has_parser: bool = False  # one that is built into Ollama, and that the template says nothing of
    num_predict: float | None = None
    engine: EngineName | None = None  # from the listing of an OpenAI-style server

    @property
    def is_jinja(self) -> bool:
        """Whether Ollama leaves rendering and parsing of chats to llama.cpp."""
        return "{%" in self.template and not self.has_parser

    @property
    def has_tool_tag(self) -> bool:
        """Whether a tool call starts with a tag. A bare `{` or `[` starts one only at an answer's start."""
        if self.has_parser:
            return True
        branch = next((each for each in _IF.finditer(self.template) if _tests_tool_calls(each[1])), None)
        text = branch and _FIRST_TEXT.match(self.template, branch.end())
        return bool(text and text[1].strip() not in ("", "["))

    @property
    def template_tags(self) -> Tags | None:
        """The thinking tags of Ollama's general parser."""
        found = [*_THINKING.finditer(self.template)]
        tags = Tags(found[-1][1].strip(), found[-1][2].strip()) if found else None
        return tags if tags and all(tags) else None


def _tests_tool_calls(condition: str) -> bool:
    """Ollama looks neither into brackets nor at a variable's fields."""
    depth = 0
    for part in _CONDITION_PART.findall(condition):
        depth += (part == "(") - (part == ")")
        if not depth and part.startswith(".") and "ToolCalls" in part.split("."):
            return True
    return False


def usual_tags(text: str) -> Tags | None:
    """The thinking tags of any other parser. They are known only if a text opens the usual pair."""
    return _USUAL_TAGS if opens_thinking(text, _USUAL_TAGS) else None


def may_be_markup(token: str) -> bool:
    """Whether a parser might drop this token. A special one can have no text at all."""
    return not token or token.lstrip().startswith(("<", "["))


def opens_thinking(prompt: str, tags: Tags) -> bool:
    return prompt.rstrip().endswith(tags.opening)


def continues(prompt: str, longer: str, thinking: str, text: str) -> bool:
    """Whether `longer` is the prompt and then the answer so far, with only markup around its thinking."""
    if not thinking:
        return longer == prompt + text
    if not (longer.startswith(prompt) and longer.endswith(text, len(prompt))):
        return False
    before, found, after = longer[len(prompt) : len(longer) - len(text)].partition(
        thinking.strip() or thinking
    )
    return bool(found and after.strip()) and max(len(before), len(after)) <= _LONGEST_MARKUP


def continues_thinking(prompt: str, longer: str, thinking: str) -> bool:
    """Whether `longer` is the prompt and then the thinking so far, left open, with only markup before it."""
    markup = len(longer) - len(prompt) - len(thinking)
    return longer.startswith(prompt) and longer.endswith(thinking) and 0 <= markup <= _LONGEST_MARKUP
