"""Cutting a request to /api/chat or /api/generate down, as Ollama does: from the oldest words on."""

import math
from typing import Any

from msgspec import Raw

from corral_gateway.wire.body import Fields, encode, get, read_fields
from corral_gateway.wire.usage import estimate_tokens

_PROMPT_FIELDS = ("tools", "messages", "system", "context", "prompt", "suffix")
_LAST_WORDS_SHARE = 1 / 6  # of what stays, which the latest text keeps however long the system prompt is


def shortened(fields: Fields, share: float) -> Fields:
    """The fields with about this share of their prompt. Tools and system messages stay whole."""
    own = {name: Raw(encode(fields[name])) for name in _PROMPT_FIELDS if name in fields}
    tokens = sum(map(_tokens, own.values()))
    excess, least = (1 - share) * tokens, share * tokens * _LAST_WORDS_SHARE
    if messages := get(own, "messages", list[Raw]):
        return fields | {"messages": _latest(messages, excess, least)}
    if context := get(own, "context", list[int]):
        fields = fields | {"context": context[int(len(context) * excess / _tokens(own["context"])) :]}
        excess -= _tokens(own["context"])
    prompt = get(own, "prompt", str)
    return fields | {"prompt": _end_of(prompt, excess, least)} if prompt and excess > 0 else fields


def _latest(messages: list[Raw], excess: float, least: float) -> list[Any]:
    kept: list[Any] = []
    for number, message in enumerate(messages[:-1]):
        role = (get(read_fields(bytes(message)), "role", str) or "").lower()
        # A tool's result means nothing without its call.
        if role == "system" or (excess <= 0 and role != "tool"):
            kept.append(message)
            if role != "system":
                return kept + messages[number + 1 :]
        else:
            excess -= _tokens(b"[%s]" % bytes(message))
    last = read_fields(bytes(messages[-1]))
    if excess > 0 and (content := get(last, "content", str)):
        last["content"] = _end_of(content, excess, least)
    return [*kept, last]


def _end_of(text: str, excess: float, least: float) -> str:
    """The text without its first `excess` tokens, but with `least`. An empty one only loads the model."""
    tokens = _tokens(encode(text))
    return text[-max(math.ceil(len(text) * max(tokens - excess, least) / tokens), 1) :]


def _tokens(value: bytes | Raw) -> int:
    return estimate_tokens(bytes(value))
