"""Cutting a request to /api/chat or /api/generate down, as Ollama does: from the oldest words on."""

from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.wire.body import Fields, encode, get, read_fields
from corral_gateway.wire.usage import estimate_tokens

_PROMPT_FIELDS = ("tools", "messages", "system", "context", "prompt", "suffix")


def shortened(fields: Fields, share: float) -> Fields:
    """The fields with about this share of their prompt. Tools and system messages stay whole."""
    own = {name: Raw(encode(fields[name])) for name in _PROMPT_FIELDS if name in fields}
    excess = (1 - share) * sum(map(_tokens, own.values()))
    if messages := get(own, "messages", list[Raw]):
        return fields | {"messages": _latest(messages, excess)}
    if context := get(own, "context", list[int]):
        fields = fields | {"context": context[int(len(context) * excess / _tokens(own["context"])) :]}
        excess -= _tokens(own["context"])
    prompt = get(own, "prompt", str)
    return fields | {"prompt": _end_of(prompt, excess)} if prompt and excess > 0 else fields


def _latest(messages: list[Raw], excess: float) -> list[Any]:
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
        last["content"] = _end_of(content, excess)
    return [*kept, last]


def _end_of(text: str, excess: float) -> str:
    """The text without its first `excess` tokens, but never empty: that would only load the model."""
    return text[min(int(len(text) * excess / _tokens(msgspec.json.encode(text))), len(text) - 1) :]


def _tokens(value: bytes | Raw) -> int:
    return estimate_tokens(bytes(value))
