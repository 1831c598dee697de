"""Removing the line with which Claude Code opens its system prompt.

It is meant for Anthropic's billing and changes at every turn, so no prefix of the prompt would stay cached.
"""

import contextlib
import re

import msgspec
from msgspec import Raw

from corral_gateway.wire.body import decode_object, encode

_MARK = b"x-anthropic-billing-header:"
_SEARCHED = 512  # bytes at the start, which leave room for a block's other keys
_LINE = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\n*")

_system = msgspec.json.Decoder(str | list[Raw])
_text = msgspec.json.Decoder(str)


def without_attribution(system: Raw) -> Raw:
    """Anthropic's `system`, which is a string or a list of blocks. Any other value stays as it is."""
    if _MARK in bytes(memoryview(system)[:_SEARCHED]):
        with contextlib.suppress(ValueError, KeyError):
            value = _system.decode(system)
            if isinstance(value, str):
                return Raw(encode(_after_line(value)))
            first = decode_object(value[0])
            text = _after_line(_text.decode(first["text"]))
            return Raw(encode([first | {"text": text}, *value[1:]] if text else value[1:]))
    return system


def _after_line(text: str) -> str:
    return text[line.end() :] if (line := _LINE.match(text)) else text
