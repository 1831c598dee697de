"""The bytes of the fake's replies."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tests.lab.fake_ollama.profiles import Profile
from tests.lab.fake_ollama.prompts import Body, inputs_of

TIME = "2026-01-02T03:04:05Z"
_VECTOR = [0.5, 0.25]


@dataclass(frozen=True)
class Usage:
    prompt: int
    answer: int
    reason: str = "stop"
    durations: Callable[[], Body] = dict  # Ollama's fields, as they are when the reply ends


class Refusal(Exception):
    """An error reply: its status and its text."""

    def response(self, path: str) -> web.Response:
        status, message = self.args
        kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
        error = {"message": message, "type": kind, "param": None, "code": None}
        return web.json_response({"error": error if "/v1/" in path else message}, status=status)


def embeddings(path: str, body: Body, tokens: int) -> Body:
    vectors = [_VECTOR for _ in inputs_of(body)]
    if path.endswith("/api/embeddings"):
        return {"embedding": _VECTOR if vectors else []}
    if path.endswith("/api/embed"):
        count = {"prompt_eval_count": tokens} if tokens else {}
        return {"model": body["model"], "embeddings": vectors, **count}
    data = [{"object": "embedding", "embedding": vector, "index": at} for at, vector in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": body["model"], "usage": usage}


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


@dataclass
class OllamaWire:
    body: Body
    profile: Profile
    chat: bool
    content_type = "application/x-ndjson"

    def line(self, text: str) -> Body:
        content = {"message": {"role": "assistant", "content": text}} if self.chat else {"response": text}
        return {"model": self.body["model"], "created_at": TIME, **content, "done": False}

    def empty(self, reason: str) -> Body:
        """The reply to a call that only loads or unloads."""
        return self.line("") | {"done": True, "done_reason": reason}

    def plain(self, text: str, usage: Usage) -> Body:
        counts = {"prompt_eval_count": usage.prompt, "eval_count": usage.answer, **usage.durations()}
        if self.profile.new:
            counts["prompt_eval_cached_count"] = usage.prompt // 2
        return self.line(text) | {"done": True, "done_reason": usage.reason, **counts}

    def token(self, text: str) -> bytes:
        return compact(self.line(text)) + b"\n"

    def done(self, usage: Usage) -> Iterator[bytes]:
        yield compact(self.plain("", usage)) + b"\n"

    def error(self, message: str) -> bytes:
        return compact({"error": message}) + b"\n"


@dataclass
class OpenAIWire:
    body: Body
    profile: Profile
    chat: bool
    content_type = "text/event-stream"

    def _chunk(self, choices: list[Any], **more: Any) -> Body:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        head = {"id": "chatcmpl-1", "object": kind, "created": 1}
        return {**head, "model": self.body["model"], "choices": choices, **more}

    def _choice(self, field: str, text: str, finish: str | None) -> Body:
        content = {field: {"role": "assistant", "content": text}} if self.chat else {"text": text}
        return {"index": 0, **content, "finish_reason": finish}

    def _event(self, text: str, finish: str | None = None, **more: Any) -> bytes:
        return b"data: %s\n\n" % compact(self._chunk([self._choice("delta", text, finish)], **more))

    def _usage(self, usage: Usage) -> Body:
        cached = {"prompt_tokens_details": {"cached_tokens": usage.prompt // 2}} if self.profile.new else {}
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.answer,
            "total_tokens": usage.prompt + usage.answer,
            **cached,
        }

    def plain(self, text: str, usage: Usage) -> Body:
        kind = "chat.completion" if self.chat else "text_completion"
        choice = self._choice("message", text, usage.reason)
        return self._chunk([choice], object=kind, usage=self._usage(usage))

    def token(self, text: str) -> bytes:
        return self._event(text)

    def done(self, usage: Usage) -> Iterator[bytes]:
        yield self._event("", usage.reason)
        if self.body.get("stream_options", {}).get("include_usage"):
            yield b"data: %s\n\n" % compact(self._chunk([], usage=self._usage(usage)))
        yield b"data: [DONE]\n\n"

    def error(self, message: str) -> bytes:
        return self._event("", model="")
