"""OpenAI's chat completions, completions and embeddings."""

from typing import Any

from corral_gateway.errors import GatewayError, PromptTooLong
from corral_gateway.wire.body import Fields, decode_object, encode, get, get_struct
from corral_gateway.wire.dialect import Destination, Dialect, Operation, ParsedRequest
from corral_gateway.wire.envelope import around_vectors
from corral_gateway.wire.frames import data_line
from corral_gateway.wire.openai_chunks import Chunk, ChunkReader

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "invalid_request_error",
    415: "invalid_request_error",
    429: "rate_limit_error",
}


def error_object(error: GatewayError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error")
    if isinstance(error, PromptTooLong):
        message = (
            f"this model's maximum context length is {error.limit} tokens, and the prompt has {error.tokens}"
        )
        return {"message": message, "type": kind, "param": None, "code": "context_length_exceeded"}
    return {"message": error.message, "type": kind, "param": None, "code": None}


def error_body(error: GatewayError) -> bytes:
    return error.body or encode({"error": error_object(error)})


DIALECT = Dialect(
    json_type=b"application/json",
    stream_type=b"text/event-stream",
    error_body=error_body,
    error_frame=lambda error: b"data: %s\n\n" % encode({"error": error_object(error)}),
)


def wants_usage(request: ParsedRequest) -> bool:
    """Whether the client asks for the counts at the end of a stream."""
    fields = request.fields
    return "stream_options" in fields and bool(
        get(get_struct(fields, "stream_options"), "include_usage", bool)
    )


class OpenAIReply(ChunkReader):
    """Relays a reply as it came, but for the model's name and counts that the client did not ask for."""

    def __init__(self, request: ParsedRequest, sent_model: str | None) -> None:
        super().__init__(request, sent_model)
        self._hide_usage = request.stream and not wants_usage(request)

    def write_chunk(self, chunk: Chunk, data: bytes) -> bytes:
        if chunk.model == "" and self.usage.prompt is None and _has_only_empty_choices(chunk):
            self.failure = "its model runner stopped"  # all that is left of Ollama's error
        if self.failure:
            return b""
        if chunk.usage is not None and self._hide_usage:
            if not chunk.choices:
                return b""
            data = encode({name: value for name, value in decode_object(data).items() if name != "usage"})
        return self.write_text("", data_line(data))

    def write_text(self, text: str, line: bytes) -> bytes:
        return self.rename_in_frame(line) + b"\n\n"

    def write_end(self) -> bytes:
        return b"data: [DONE]\n\n"

    def write_plain(self, chunk: Chunk, body: bytes) -> bytes:
        return self.rename_in_object(body)


class _EmbeddingsReply(OpenAIReply):
    def read_plain(self, body: bytes) -> bytes:
        return around_vectors(body, super().read_plain)


def _has_only_empty_choices(chunk: Chunk) -> bool:
    return bool(chunk.choices) and not any(choice.output() for choice in chunk.choices or ())


class _Completion(Operation):
    def upstream_fields(self, request: ParsedRequest, to: Destination) -> Fields:
        """The client's fields, with a request for counts, which a stream otherwise lacks."""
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
    reply=_EmbeddingsReply,
    prompt_fields=("input",),
    embeds=True,
    no_model_status=404,
)
OPERATIONS = (CHAT, COMPLETIONS, EMBEDDINGS)
