"""Pure functions that say what fits into a context, and where to cut what does not.

Sizes are estimates, which decide when to compact. The server has the last word on a prompt.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from corral_gateway.api.sessions.records import Message
from corral_gateway.wire.body import encode
from corral_gateway.wire.usage import text_tokens

CUT_MARK = "\n[The rest of this result does not fit into the context.]"
_TOKENS_PER_MESSAGE = 4  # a template's marks
# All up to the last end of a sentence or a line. A digit before a full stop may be a list's number.
_SENTENCES = re.compile(r".*(?:(?<!\d)[.!?]['\")”*]*(?=\s|$)|[。！？।؟\n])", re.DOTALL)  # noqa: RUF001


def tokens_of(messages: Iterable[Message]) -> int:
    return sum(_TOKENS_PER_MESSAGE + text_tokens(message.content + _calls(message)) for message in messages)


def prompt_budget(limit: int) -> int:
    """How many tokens of a context a prompt may take. The rest is for the answer."""
    return limit * 3 // 4


def count_to_summarise(history: Sequence[Message], keep_tokens: int) -> int:
    """How many leading messages to summarise, so that the rest is whole turns within `keep_tokens`.

    The first turn goes in any case, unless it is the only one.
    """
    count, size = len(history), 0
    for index in reversed(range(len(history))):
        size += tokens_of([history[index]])
        if size > keep_tokens:
            break
        if history[index].role == "user" and (index > 0 or count == len(history)):
            count = index
    return count


def summary_tokens(source_tokens: int, limit: int) -> int:
    """The tokens of the longest summary that is worth having."""
    return max(16, min(source_tokens // 2, limit // 8, 1024))


def transcript(messages: Iterable[Message]) -> str:
    return "".join(f"{m.tool_name or m.role}: {m.content}{_calls(m)}\n" for m in messages)


def piece_end(text: bytes, start: int, size: int) -> int:
    """Where a piece of UTF-8 of at most `size` bytes ends: after a line, else a word, else a character."""
    end = start + max(size, 4)
    if end >= len(text):
        return len(text)
    for gap in (b"\n", b" "):
        if (found := text.rfind(gap, start + size // 2, end)) >= 0:
            return found + 1
    while text[end] & 0xC0 == 0x80:
        end -= 1
    return end


def head(text: str, size: int) -> str:
    data = text.encode()
    return data[: piece_end(data, 0, size)].decode()


def whole_sentences(text: str) -> str:
    """The text without a last sentence that was cut off."""
    found = _SENTENCES.match(text)
    return found[0].strip() if found else ""


def longest_result(messages: Iterable[Message]) -> int:
    return max((len(message.content.encode()) for message in messages if message.role == "tool"), default=0)


def with_short_results(messages: Iterable[Message], size: int) -> list[Message]:
    """The messages, with each tool result of over `size` bytes cut and marked as cut."""
    return [
        replace(message, content=head(message.content, size) + CUT_MARK)
        if longest_result([message]) > size + len(CUT_MARK)
        else message
        for message in messages
    ]


def _calls(message: Message) -> str:
    return encode(message.tool_calls).decode() if message.tool_calls else ""
