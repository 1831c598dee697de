"""Putting together an assistant's turn that a client sent in pieces."""

import itertools

from corral_gateway.wire.translation.canonical import NO_TEXT, Message
from corral_gateway.wire.translation.values import paragraphs


def whole_turns(messages: list[Message]) -> list[Message]:
    """Joins neighbouring assistant messages if any has tool calls or thinking.

    Ollama's templates keep only the text of all but the first, and other servers want calls right before
    their results.
    """
    if len(messages) < 2:
        return messages
    out: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = [*group]
        if role == "assistant" and len(run) > 1 and any(m.tool_calls or m.thinking != NO_TEXT for m in run):
            run = [_joined(run)]
        out += run
    return out


def _joined(pieces: list[Message]) -> Message:
    return Message(
        "assistant",
        paragraphs(piece.content for piece in pieces),
        paragraphs(piece.thinking for piece in pieces),
        [item for piece in pieces for item in piece.media],
        [call for piece in pieces for call in piece.tool_calls],
    )
