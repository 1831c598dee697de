"""Compaction: the model summarises a history of any length, a piece at a time."""

from collections.abc import Sequence
from typing import Any

from corral_gateway.api.agent.completion import Completion
from corral_gateway.api.sessions import fit
from corral_gateway.api.sessions.chat_model import ChatModel, TooLong
from corral_gateway.api.sessions.records import Message
from corral_gateway.errors import GatewayError
from corral_gateway.wire.usage import BYTES_PER_TOKEN, text_tokens

_SMALLEST_PIECE = 64  # bytes
_TASK = (
    "Summarise the conversation above in at most {words} words, in its own language. "
    "Keep names, numbers, decisions and open questions. Write only the summary."
)


async def summarise(chat_model: ChatModel, summary: str, messages: Sequence[Message]) -> str:
    """A summary of an earlier summary and the messages after it."""
    # The earlier one is part of the text, as it may have been made for a larger context.
    source = (f"Earlier: {summary}\n" if summary else "") + fit.transcript(messages)
    longest = fit.summary_tokens(text_tokens(source), chat_model.limit)
    text, start, summary = source.encode(), 0, ""
    size = chat_model.limit // 2 * BYTES_PER_TOKEN
    while start < len(text):
        end = fit.piece_end(text, start, size)
        try:
            summary = await _extend_summary(chat_model, summary, text[start:end].decode(), longest)
            start = end
        except TooLong:
            size = min(size, end - start) // 2
            if size < _SMALLEST_PIECE:
                raise TooLong("even a small piece of the history", chat_model.limit) from None
    return summary


async def _extend_summary(chat_model: ChatModel, summary: str, piece: str, longest: int) -> str:
    earlier = f"Earlier: {summary}\n" if summary else ""
    prompt = [Message("user", f"{earlier}{piece}\n{_TASK.format(words=longest // 2)}")]
    fields: dict[str, Any] = {"think": False} if chat_model.thinks else {}
    completion = await chat_model.complete(prompt, options={"num_predict": longest}, **fields)
    if completion.done_reason == "length" and not completion.text.strip():
        completion = await chat_model.complete(prompt, **fields)  # some models think whatever they are told
    elif completion.done_reason == "length" and not _finished_part(completion):
        completion = await chat_model.complete(prompt, options={"num_predict": 4 * longest}, **fields)
    if completion.done_reason == "length" and completion.prompt_tokens + longest > chat_model.limit:
        raise TooLong("the summary", chat_model.limit)
    if not (text := _finished_part(completion)):
        what = "no whole sentence as its summary" if completion.text.strip() else "an empty summary"
        raise GatewayError(502, f"the model gave {what}, so the chat was left as it was")
    # A route's num_predict wins over ours.
    start = fit.head(text, longest * BYTES_PER_TOKEN * 3 // 2)
    return text if start == text else fit.whole_sentences(start) or text


def _finished_part(completion: Completion) -> str:
    text = completion.text
    return fit.whole_sentences(text) if completion.done_reason == "length" else text.strip()
