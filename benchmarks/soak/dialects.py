"""The APIs that the soak speaks: the shape of each one's request, and its canned replies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.common.canned import MODEL, compact

Json = dict[str, Any]
WORD = "canned-word"  # in each reply's first token, and in no error


@dataclass(frozen=True)
class Dialect:
    path: str
    request: Callable[[str, str], Json]  # from a prompt, and an image in base64 or ""
    whole: Json
    stream_type: bytes
    opening: bytes  # a stream up to its first token
    closing: bytes  # the rest
    last_words: bytes  # what only a complete stream has


def _ollama(path: str, request: Callable[[str, str], Json], token: Json) -> Dialect:
    head = {"model": MODEL, "created_at": "2026-01-01T00:00:00Z", **token}
    done = head | {"done": True, "done_reason": "stop", "prompt_eval_count": 200, "eval_count": 16}
    opening, closing = (compact(line) + b"\n" for line in (head | {"done": False}, done))
    return Dialect(path, request, done, b"application/x-ndjson", opening, closing, b'"done":true')


def _images(image: str) -> Json:
    return {"images": [image]} if image else {}


def _openai() -> Dialect:
    def request(prompt: str, image: str) -> Json:
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        content = [{"type": "text", "text": prompt}, picture] if image else prompt
        return {"messages": [{"role": "user", "content": content}]}

    def event(**fields: object) -> bytes:
        return b"data: %s\n\n" % compact(head | {"object": "chat.completion.chunk"} | fields)

    head = {"id": "chatcmpl-1", "created": 1767225600, "model": MODEL}
    token = {"role": "assistant", "content": WORD}
    usage = {"prompt_tokens": 200, "completion_tokens": 16, "total_tokens": 216}
    choice = {"index": 0, "message": token, "finish_reason": "stop"}
    return Dialect(
        "/v1/chat/completions",
        request,
        head | {"object": "chat.completion", "choices": [choice], "usage": usage},
        b"text/event-stream",
        event(choices=[{"index": 0, "delta": token, "finish_reason": None}]),
        event(choices=[{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}])
        + event(choices=[], usage=usage)
        + b"data: [DONE]\n\n",
        b"data: [DONE]",
    )


def _anthropic() -> Dialect:
    def request(prompt: str, image: str) -> Json:
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}}
        content = [{"type": "text", "text": prompt}, picture] if image else prompt
        return {"max_tokens": 16, "messages": [{"role": "user", "content": content}]}

    def event(kind: str, **fields: object) -> bytes:
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), compact({"type": kind} | fields))

    usage = {"input_tokens": 200, "output_tokens": 16}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "usage": usage}
    return Dialect(
        "/v1/messages",
        request,
        head | {"content": [{"type": "text", "text": WORD}], "stop_reason": "end_turn"},
        b"text/event-stream",
        event("message_start", message=head | {"content": []})
        + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        + event("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD}),
        event("content_block_stop", index=0)
        + event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        + event("message_stop"),
        b"message_stop",
    )


DIALECTS = (
    _ollama(
        "/api/chat",
        lambda prompt, image: {"messages": [{"role": "user", "content": prompt, **_images(image)}]},
        {"message": {"role": "assistant", "content": WORD}},
    ),
    _ollama("/api/generate", lambda prompt, image: {"prompt": prompt, **_images(image)}, {"response": WORD}),
    _openai(),
    _anthropic(),
)
