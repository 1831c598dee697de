"""Finding a prompt's images, audio and files, in any dialect.

They are known by their place in a message, never by how they look. Base64 in a text, or under the same key
in a tool's arguments, is read by the model as text.
"""

from collections.abc import Iterable

import msgspec
from msgspec import Raw

from corral_gateway.wire.slices import list_items

# A message, its parts, and the parts of a tool's result. The bound keeps the search linear.
_DEPTH = 3


class _Source(msgspec.Struct, gc=False):
    """Where an Anthropic image or document comes from."""

    type: str = ""
    data: Raw = Raw()
    url: Raw = Raw()


class _Part(msgspec.Struct, gc=False):
    """A message, or one part of its content."""

    content: Raw = Raw()
    output: Raw = Raw()  # a tool's result in the Responses API
    images: Raw = Raw()
    source: _Source | str | None = None
    image_url: Raw = Raw()
    input_audio: Raw = Raw()
    audio_url: Raw = Raw()
    video_url: Raw = Raw()
    file: Raw = Raw()
    file_data: Raw = Raw()


_parts = msgspec.json.Decoder(list[_Part])

# How many attachments, and their JSON.
Attachments = list[tuple[int, bytes]]


def in_images(images: bytes) -> Attachments:
    """The attachments in Ollama's `images`, given as compact JSON."""
    return [(images.count(b'","') + 1, images)] if images.startswith(b'["') else []


def in_messages(messages: bytes | Raw, depth: int = _DEPTH) -> Attachments:
    """The attachments in a list of messages or parts, given as compact JSON in lower case."""
    try:
        return _in_parts(list_items(_parts.decode, messages), depth)
    except ValueError:
        return []


def _in_parts(parts: Iterable[_Part], depth: int) -> Attachments:
    found: Attachments = []
    for part in parts:
        if part.images:
            found += in_images(bytes(part.images))
        media = (
            part.image_url
            or part.input_audio
            or part.audio_url
            or part.video_url
            or part.file
            or part.file_data
        )
        if isinstance(part.source, _Source) and part.source.type in ("base64", "url"):
            media = part.source.data or part.source.url
        if media and depth < _DEPTH and (value := bytes(media)) not in (b"null", b'""'):
            found.append((1, value))
        if depth > 1 and (inner := part.content or part.output) and memoryview(inner)[0] == ord("["):
            found += in_messages(inner, depth - 1)
    return found
