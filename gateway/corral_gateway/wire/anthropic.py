"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError, PromptTooLong
from corral_gateway.wire.attribution import without_attribution
from corral_gateway.wire.body import Fields, encode, get
from corral_gateway.wire.dialect import Count, Dialect, EventReply, Operation, ParsedRequest, error_text
from corral_gateway.wire.frames import named_event

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    415: "invalid_request_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}


def _error(error: GatewayError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error")
    message = error.message
    if isinstance(error, PromptTooLong):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Anthropic(Dialect):
    def error_reply(self, error: GatewayError, request_id: bytes) -> bytes:
        """Adds the request's id, and reshapes a server's error that came in OpenAI's shape."""
        if error.body is not None and msgspec.json.decode(error.body).get("type") == "error":
            return error.body
        return encode(_error(error) | {"request_id": request_id.decode()})


DIALECT = _Anthropic(
    json_type=b"application/json",
    stream_type=b"text/event-stream",
    error_body=lambda error: error.body or encode(_error(error)),
    error_frame=lambda error: named_event(b"error", encode(_error(error))),
)


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count | None = None


class _Content(msgspec.Struct):
    """A content block, or a piece of one."""

    text: Any = None
    thinking: Any = None
    input: Any = None
    partial_json: Any = None

    @property
    def written(self) -> str:
        return str(self.text or self.thinking or self.input or self.partial_json or "")


class _Message(msgspec.Struct):
    content: list[_Content] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct):
    """One event of a stream. Its parts stay raw, as an unknown event may use these names for anything."""

    type: str = ""
    message: Raw = Raw(b"null")
    delta: Raw = Raw()
    error: Any = None


_event = msgspec.json.Decoder(_Event)
_message = msgspec.json.Decoder(_Message)
_content = msgspec.json.Decoder(_Content)


class AnthropicReply(EventReply):
    def __init__(self, request: ParsedRequest, sent_model: str | None) -> None:
        super().__init__(request, sent_model)
        self._prompt_parts: dict[str, int] = {}

    def read_event(self, frame: bytes, data: bytes) -> bytes:
        event = _event.decode(data)
        if event.type == "content_block_delta":
            self.usage.count_output(_content.decode(event.delta).written)
        elif event.type == "message_start":
            # Ollama's figure here is a guess. It counts only if the closing one leaves it standing.
            self._note_prompt(_message.decode(event.message).usage)
            return self.rename_in_event(frame, "message")
        elif event.type == "message_delta":
            self._count(_message.decode(data).usage)
        elif event.type == "message_stop":
            self.finished = True
        elif event.error or event.type == "error":
            self.failure = error_text(event.error or msgspec.json.decode(event.message))
            return b""
        return frame + b"\n\n"

    def read_plain(self, body: bytes) -> bytes:
        message = _message.decode(body)
        if message.error:
            self.failure = error_text(message.error)
        for block in message.content or ():
            self.usage.count_output(block.written)
        self._count(message.usage)
        return self.rename_in_object(body)

    def _note_prompt(self, usage: _Usage | None) -> None:
        """Keeps each part of the prompt's count, as `input_tokens` leaves out cached tokens."""
        for name in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"):
            if usage is not None and (count := getattr(usage, name)) is not None:
                self._prompt_parts[name] = count

    def _count(self, usage: _Usage | None) -> None:
        if usage is not None:
            self._note_prompt(usage)
            self.usage.report(sum(self._prompt_parts.values()) or None, usage.output_tokens)
            self.usage.report_cached(self._prompt_parts.get("cache_read_input_tokens"))


class _Messages(Operation):
    def read_fields(self, body: bytes) -> Fields:
        fields = super().read_fields(body)
        if "system" in fields:
            fields["system"] = without_attribution(fields["system"])
        return fields


MESSAGES = _Messages(
    path="/v1/messages",
    dialect=DIALECT,
    reply=AnthropicReply,
    prompt_fields=("tools", "system", "messages"),
    option_fields={"num_predict": "max_tokens", "stop": "stop_sequences"}
    | {name: name for name in ("temperature", "top_p", "top_k")},
)
OPERATIONS = (MESSAGES,)


def token_count(request: ParsedRequest) -> dict[str, int]:
    """The answer to `count_tokens`. It is an estimate: Ollama has no way to count without running."""
    if not get(request.fields, "messages", list[Raw]):
        raise GatewayError(400, "messages is required")
    return {"input_tokens": request.tokens}
