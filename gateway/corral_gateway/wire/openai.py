"""OpenAI's chat completions, completions and embeddings."""

from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields, encode, get, get_struct
from corral_gateway.wire.dialect import (
    Count,
    Destination,
    Dialect,
    Operation,
    ParsedRequest,
    Reply,
    error_text,
)
from corral_gateway.wire.frames import event_data

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "invalid_request_error",
    415: "invalid_request_error",
    429: "rate_limit_error",
}


def error_object(refusal: GatewayError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(refusal.status, "api_error")
    return {"message": refusal.message, "type": kind, "param": None, "code": None}


def error_body(refusal: GatewayError) -> bytes:
    return refusal.body or encode({"error": error_object(refusal)})


DIALECT = Dialect(
    json_type=b"application/json",
    stream_type=b"text/event-stream",
    error_body=error_body,
    error_frame=lambda refusal: b"data: %s\n\n" % encode({"error": error_object(refusal)}),
)


class _Message(msgspec.Struct):
    content: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class _Chunk(msgspec.Struct):
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_chunk = msgspec.json.Decoder(_Chunk)
_object = msgspec.json.Decoder(dict[str, Raw])


class OpenAIReply(Reply):
    def __init__(self, request: ParsedRequest, sent_model: str | None) -> None:
        super().__init__(request, sent_model)
        self._hide_usage = request.stream and not get(
            get_struct(request.fields, "stream_options"), "include_usage", bool
        )

    def read_frame(self, frame: bytes) -> bytes:
        data = event_data(frame)
        if not data:
            return b""
        if data == b"[DONE]":
            self.finished = True
            return b"data: [DONE]\n\n"
        chunk = _chunk.decode(data)
        self._count(chunk)
        if chunk.model == "" and chunk.choices and self.usage.prompt is None and _is_empty(chunk.choices):
            self.failure = "its model runner stopped"  # all that is left of Ollama's error
        if self.failure:
            return b""
        if chunk.usage is not None and self._hide_usage:
            if not chunk.choices:
                return b""
            data = encode({name: value for name, value in _object.decode(data).items() if name != "usage"})
        return b"data: %s\n\n" % self.echo_in_frame(data.replace(b"\n", b""))

    def read_plain(self, body: bytes) -> bytes:
        self._count(_chunk.decode(body))
        return self.echo_in_object(body)

    def _count(self, chunk: _Chunk) -> None:
        if chunk.error is not None:
            self.failure = error_text(chunk.error)
        for choice in chunk.choices or ():
            self.usage.saw(_text(choice))
        if chunk.usage is not None:
            self.usage.report(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)


def _text(choice: _Choice) -> str:
    message = choice.delta or choice.message
    if message is None:
        return choice.text or ""
    return str(message.content or message.reasoning or message.reasoning_content or message.tool_calls or "")


def _is_empty(choices: list[_Choice]) -> bool:
    return not any(_text(choice) for choice in choices)


class _Completion(Operation):
    def upstream_fields(self, request: ParsedRequest, to: Destination) -> Fields:
        """A stream has counts only when asked, so always ask."""
        fields = super().upstream_fields(request, to)
        if not request.stream:
            return fields
        return fields | {"stream_options": get_struct(fields, "stream_options") | {"include_usage": True}}


OPTION_FIELDS = {"num_predict": "max_tokens"} | {
    name: name for name in ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
}

CHAT = _Completion(
    path="/v1/chat/completions",
    dialect=DIALECT,
    reply=OpenAIReply,
    prompt_fields=("tools", "messages"),
    option_fields=OPTION_FIELDS,
)
COMPLETIONS = _Completion(
    path="/v1/completions",
    dialect=DIALECT,
    reply=OpenAIReply,
    prompt_fields=("prompt", "suffix"),
    option_fields=OPTION_FIELDS,
    no_model_status=404,
)
EMBEDDINGS = Operation(
    path="/v1/embeddings",
    dialect=DIALECT,
    reply=OpenAIReply,
    prompt_fields=("input",),
    embeds=True,
    no_model_status=404,
)
OPERATIONS = (CHAT, COMPLETIONS, EMBEDDINGS)
