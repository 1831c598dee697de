"""The APIs that the soak speaks: the shape of each one's request, and the end of its stream."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.common.replies import Json


@dataclass(frozen=True)
class Dialect:
    path: str
    request: Callable[[str, str], Json]  # from a prompt, and an image in base64 or ""
    last_words: bytes  # what only a complete stream has


def _images(image: str) -> Json:
    return {"images": [image]} if image else {}


def _chat(prompt: str, image: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt, **_images(image)}]}


def _generate(prompt: str, image: str) -> Json:
    return {"prompt": prompt, **_images(image)}


def _openai(prompt: str, image: str) -> Json:
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
    content = [{"type": "text", "text": prompt}, picture] if image else prompt
    return {"messages": [{"role": "user", "content": content}]}


def _anthropic(prompt: str, image: str) -> Json:
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}}
    content = [{"type": "text", "text": prompt}, picture] if image else prompt
    return {"max_tokens": 16, "messages": [{"role": "user", "content": content}]}


DIALECTS = (
    Dialect("/api/chat", _chat, b'"done":true'),
    Dialect("/api/generate", _generate, b'"done":true'),
    Dialect("/v1/chat/completions", _openai, b"data: [DONE]"),
    Dialect("/v1/messages", _anthropic, b"message_stop"),
)
