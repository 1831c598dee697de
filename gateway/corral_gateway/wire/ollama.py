"""Ollama's own dialect, under /api."""

import math
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields, encode, get_object, number
from corral_gateway.wire.dialect import (
    Count,
    Destination,
    Dialect,
    Operation,
    ParsedRequest,
    Reply,
    Requirements,
    error_text,
    max_output,
)
from corral_gateway.wire.envelope import around_vectors
from corral_gateway.wire.ollama_controls import with_controls
from corral_gateway.wire.usage import estimate_tokens, with_digits
from corral_pool.duration import GO_UNITS, parse_duration

# The options that are fixed when a model is loaded, so that a request with other values reloads it.
LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
_LONGEST_DURATION = 80


def _error_body(error: GatewayError) -> bytes:
    return encode({"error": error.message})


DIALECT = Dialect(
    json_type=b"application/json; charset=utf-8",
    stream_type=b"application/x-ndjson",
    error_body=_error_body,
    error_frame=lambda error: _error_body(error) + b"\n",
)


class _Message(msgspec.Struct, frozen=True, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: Raw = Raw()


class Line(msgspec.Struct, gc=False):
    """One line of a stream, or a whole plain reply."""

    message: _Message = _Message()
    response: str = ""
    thinking: str = ""
    logprobs: Raw = Raw()
    image: Raw = Raw()
    done: bool = False
    done_reason: str = ""
    debug_info: Raw = msgspec.field(default=Raw(), name="_debug_info")
    error: Any = None
    prompt_eval_count: Count | None = None
    prompt_eval_cached_count: Count | None = None
    eval_count: Count | None = None
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_duration: int = 0
    eval_duration: int = 0


_line = msgspec.json.Decoder(Line)


class OllamaReply(Reply):
    frame_end = b"\n"

    def read_frame(self, frame: bytes) -> bytes:
        if not frame:
            return b""
        self.read_line(frame)
        return b"" if self.failure or self.held else self.rename_in_frame(frame) + b"\n"

    def read_plain(self, body: bytes) -> bytes:
        self.read_line(body)
        return self.rename_in_object(body)

    def read_line(self, data: bytes) -> Line:
        """Parses and counts a line. One that is held back reads as empty."""
        line = _line.decode(data)
        if line.error is not None:
            self.failure = error_text(line.error)
            return line
        usage, message = self.usage, line.message
        usage.prompt, usage.completion = line.prompt_eval_count, line.eval_count
        if line.done and line.done_reason == "length" and self.context and usage.fills(self.context):
            self.held, self.finished = data, True
            return Line()
        if thinking := message.thinking or line.thinking:
            self.transcript.add_thinking(thinking)
        if text := message.content or line.response:
            self.transcript.add_text(text)
        usage.count_output(text or thinking)
        if message.tool_calls:
            self.transcript.add_tool_call()
            usage.count_output(str(message.tool_calls, "utf-8"))
        if line.done:
            self.finished = True
            if line.image:
                usage.count_images(1)
            usage.report_cached(line.prompt_eval_cached_count)
            usage.report_nanoseconds(
                line.total_duration, line.load_duration, line.prompt_eval_duration, line.eval_duration
            )
        elif line.load_duration:
            usage.report_load(line.load_duration)
        return line


class _EmbedReply(OllamaReply):
    def read_plain(self, body: bytes) -> bytes:
        return around_vectors(body, super().read_plain)


class _Native(Operation):
    def upstream_fields(self, request: ParsedRequest, to: Destination) -> Fields:
        return request.fields if self.unloads(request) else with_controls(self.path, request.fields, to)

    def requirements(self, request: ParsedRequest) -> Requirements:
        options = get_object(request.fields, "options")
        if not options:
            return (), math.inf
        numbers = ((name, number(options.get(name))) for name in LOAD_OPTIONS)
        return tuple((name, value) for name, value in numbers if value is not None), max_output(
            options.get("num_predict")
        )


class _Generation(_Native):
    def unloads(self, request: ParsedRequest) -> bool:
        return not request.prompt and is_zero_duration(request.fields.get("keep_alive", b""))


class _Generate(_Generation):
    def context_tokens(self, request: ParsedRequest) -> int:
        tokens = super().context_tokens(request)
        if numbers := bytes(request.fields.get("context", b"")):
            tokens += numbers.count(b",") - with_digits(
                numbers, estimate_tokens(numbers)
            )  # each is one token
        return max(tokens, 0)


def is_zero_duration(written: bytes | Raw) -> bool:
    """Whether Ollama reads this JSON value as no time at all: it takes seconds, or Go's durations."""
    if len(written) > _LONGEST_DURATION:
        return False
    try:
        value = msgspec.json.decode(written, type=float | str)
    except ValueError:
        return False
    return value in (0, "0") or (isinstance(value, str) and parse_duration(value, GO_UNITS) == 0)


CHAT = _Generation(
    path="/api/chat",
    dialect=DIALECT,
    reply=OllamaReply,
    prompt_fields=("tools", "messages"),
    streams_by_default=True,
)
GENERATE = _Generate(
    path="/api/generate",
    dialect=DIALECT,
    reply=OllamaReply,
    prompt_fields=("system", "context", "images", "prompt", "suffix"),
    streams_by_default=True,
    no_model_status=404,
)
EMBED = _Native(
    path="/api/embed",
    dialect=DIALECT,
    reply=_EmbedReply,
    prompt_fields=("input",),
    embeds=True,
    no_model_status=404,
)
EMBEDDINGS = _Native(
    path="/api/embeddings", dialect=DIALECT, reply=OllamaReply, prompt_fields=("prompt",), embeds=True
)
OPERATIONS = (CHAT, GENERATE, EMBED, EMBEDDINGS)
