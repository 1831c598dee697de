"""What a canned server says on each route that runs a model, as HTTP."""

from dataclasses import dataclass
from typing import Any

from benchmarks.common.canned import LAST_CHUNK, MODEL, compact, http_chunk, stream_head, whole_reply

Json = dict[str, Any]
MARK = b"~"  # once in each token and nowhere else, so tokens can be counted without parsing
# For each path, what only a complete stream has.
LAST_WORDS = {
    "/api/chat": b'"done":true',
    "/api/generate": b'"done":true',
    "/v1/chat/completions": b"data: [DONE]",
    "/v1/messages": b"message_stop",
    "/v1/responses": b"response.completed",
    "/v1/chat": b"event: result",
}
_EVENTS = stream_head(b"text/event-stream")


@dataclass(frozen=True)
class Replies:
    whole: bytes
    opening: bytes  # a stream, up to its first token
    token: bytes
    closing: bytes


def _ollama(token: Json, nothing: Json) -> Replies:
    def line(fields: Json) -> bytes:
        return http_chunk(compact(head | fields) + b"\n")

    head = {"model": MODEL, "created_at": "2026-01-01T00:00:00Z"}
    done = {"done": True, "done_reason": "stop", "prompt_eval_count": 200, "eval_count": 16}
    return Replies(
        whole_reply(head | token | done),
        stream_head(b"application/x-ndjson"),
        line(token | {"done": False}),
        line(nothing | done) + LAST_CHUNK,
    )


def _openai(word: str) -> Replies:
    def chunk(**fields: object) -> bytes:
        return http_chunk(b"data: %s\n\n" % compact(head | {"object": "chat.completion.chunk"} | fields))

    head = {"id": "chatcmpl-1", "created": 1767225600, "model": MODEL, "system_fingerprint": "fp_ollama"}
    token = {"role": "assistant", "content": word}
    usage = {"prompt_tokens": 200, "completion_tokens": 16, "total_tokens": 216}
    choice = {"index": 0, "message": token, "finish_reason": "stop"}
    return Replies(
        whole_reply(head | {"object": "chat.completion", "usage": usage, "choices": [choice]}),
        _EVENTS,
        chunk(choices=[{"index": 0, "delta": token, "finish_reason": None}]),
        chunk(choices=[{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}])
        + chunk(choices=[], usage=usage)
        + http_chunk(b"data: [DONE]\n\n")
        + LAST_CHUNK,
    )


def _anthropic(word: str) -> Replies:
    def event(kind: str, **fields: object) -> bytes:
        return http_chunk(b"event: %s\ndata: %s\n\n" % (kind.encode(), compact({"type": kind} | fields)))

    usage = {"input_tokens": 200, "output_tokens": 16}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "usage": usage}
    return Replies(
        whole_reply(head | {"content": [{"type": "text", "text": word}], "stop_reason": "end_turn"}),
        _EVENTS
        + event("message_start", message=head | {"content": []})
        + event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        event("content_block_delta", index=0, delta={"type": "text_delta", "text": word}),
        event("content_block_stop", index=0)
        + event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        + event("message_stop")
        + LAST_CHUNK,
    )


def replies_with(token: str) -> dict[bytes, Replies]:
    """By path, the replies of a model that only ever says this."""
    word = token + MARK.decode()
    return {
        b"/api/chat": _ollama(*({"message": {"role": "assistant", "content": text}} for text in (word, ""))),
        b"/api/generate": _ollama({"response": word}, {"response": ""}),
        b"/v1/chat/completions": _openai(word),
        b"/v1/messages": _anthropic(word),
    }


REPLIES = replies_with("word")
