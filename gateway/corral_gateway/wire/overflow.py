"""Recognising a server's refusal of a prompt that is longer than its context."""

import re

from msgspec import Struct

# The words of Ollama, llama.cpp, vLLM, OpenAI and Anthropic, which include those of another Corral.
_REFUSAL = re.compile(
    r"exceeds the (available )?context (length|size|window)|maximum (context|model) length|prompt is too long"
    r"|longer than the context length|larger than the max context size|is too large to process",
    re.IGNORECASE,
)
_TOKENS = re.compile(
    r"(?:(?:request|input) \(|prompt \(length |resulted in |requested |has )(\d{1,12})|: (\d{1,12}) tokens >"
)
_LIMIT = re.compile(
    r"(?:context size \(|context length is |model length of |batch size: |tokens > )(\d{1,12})"
)
# After these words, Ollama and llama.cpp quote the output that they could not parse.
_QUOTATION = re.compile(r"raw=|parse input at pos")
_LONGEST_MESSAGE = 2048


class Overflow(Struct, frozen=True):
    """The numbers that the server gave, if any."""

    tokens: int | None
    limit: int | None


def servers_words(message: str) -> str:
    """An error without the model's output, which can hold any words."""
    return _QUOTATION.split(message, maxsplit=1)[0]


def read_overflow(message: str) -> Overflow | None:
    """None if the error is about something else."""
    message = servers_words(message[:_LONGEST_MESSAGE])
    if not _REFUSAL.search(message):
        return None
    counted, stated = _TOKENS.search(message), _LIMIT.search(message)
    tokens, limit = counted and int(counted[1] or counted[2]), stated and int(stated[1])
    if tokens and limit and tokens < limit:  # vLLM, of a `max_tokens` that is too large
        return None
    return Overflow(tokens or None, limit or None)
