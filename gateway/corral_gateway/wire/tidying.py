"""Taking out of a relayed request what Ollama ignores, and what OpenAI-style servers trip over."""

import contextlib

import msgspec
from msgspec import Raw

from corral_gateway.wire.body import NULL, Fields, decode_object
from corral_gateway.wire.slices import abridged, contains, encode_large, list_items

# The lists and objects that are the API's own. A null inside a schema or a call's arguments is data.
_ENVELOPES = frozenset(("messages", "input", "tools", "tool_calls", "function", "response_format"))
# Null is not the default of these: it is no limit on /v1/completions, and servers want a content.
_MEANINGFUL = frozenset(("max_tokens", "content"))
_NO_CONTENT = (Raw(), NULL, Raw(b'""'), Raw(b"[]"))
_DEPTH = 5  # down to a message's tool call's function
_LONGEST_PLACEHOLDER = 256  # bytes

_list = msgspec.json.Decoder(list[Raw])


class _Message(msgspec.Struct):
    role: str = ""
    content: Raw = Raw()
    tool_calls: list[Raw] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


_message = msgspec.json.Decoder(_Message)


def tidied(fields: Fields) -> Fields:
    """The client's fields without nulls, and without an empty assistant message at the end."""
    fields = _without_nulls(fields, _DEPTH)
    messages = fields.get("messages")
    if messages and b'"assistant"' in bytes(memoryview(messages)[-_LONGEST_PLACEHOLDER:]):
        with contextlib.suppress(ValueError):  # which the server will explain
            *earlier, last = list_items(_list.decode, messages)
            if earlier and _is_placeholder(_message.decode(last)):
                fields["messages"] = Raw(encode_large(earlier, len(messages)))
    return fields


def _is_placeholder(message: _Message) -> bool:
    has_more = message.tool_calls or message.reasoning or message.reasoning_content
    return message.role == "assistant" and message.content in _NO_CONTENT and not has_more


def _without_nulls(fields: Fields, depth: int) -> Fields:
    return {
        name: _inner(value, depth - 1) if name in _ENVELOPES else value
        for name, value in fields.items()
        if value != NULL or name in _MEANINGFUL
    }


def _inner(value: Raw, depth: int) -> Raw:
    if depth < 0 or not contains(written := abridged(value), b"null"):
        return value
    if written.startswith(b"["):
        items = [_inner(item, depth - 1) for item in list_items(_list.decode, value)]
        return Raw(encode_large(items, len(value)))
    if written.startswith(b"{"):
        return Raw(encode_large(_without_nulls(decode_object(value), depth), len(value)))
    return value
