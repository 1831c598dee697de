"""Reading an OpenAI-style server's completions and embeddings."""

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.errors import UpstreamError
from corral_gateway.wire.body import encode
from corral_gateway.wire.dialect import ParsedRequest, error_text
from corral_gateway.wire.envelope import Envelope
from corral_gateway.wire.openai_chunks import (
    Chunk,
    ChunkReader,
    Function,
    Logprob,
    Timings,
    TokenCounts,
    ToolCallDelta,
)
from corral_gateway.wire.translation.canonical import (
    Answer,
    AnswerWriter,
    Embedding,
    Ending,
    ToolCall,
    VectorWriter,
)
from corral_gateway.wire.translation.servers.vectors import VectorReply
from corral_gateway.wire.translation.values import decode_vector, parse_arguments

_CALL_OVERHEAD = 64  # bytes counted for each call, so that endless empty calls reach the limit too


@dataclass(slots=True)
class _GrowingCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class CompletionReply(ChunkReader):
    """Reads a completion, streamed or plain, into a client's writer."""

    def __init__(
        self, request: ParsedRequest, writer: AnswerWriter, top_logprobs: int | None = None, prefill: str = ""
    ) -> None:
        """`prefill` is the start of the answer, where the client wrote that itself."""
        super().__init__(request, request.model)
        self._writer, self._stream = writer, request.stream
        self._prefill = prefill
        self._top_logprobs = top_logprobs
        self._logprobs: list[Logprob] = []  # not yet sent
        self._calls: list[_GrowingCall] = []
        self._call_at: dict[int | None, _GrowingCall] = {}
        self._buffered = 0
        self._reason = "stop"
        self._has_reason = False
        self._timings = Timings()

    def end(self) -> bytes:
        """Some servers send no end marker after the reason for the answer's end."""
        out = super().end()
        return out + self.feed(b"data: [DONE]\n\n") if self._has_reason else out

    def write_comment(self, comment: bytes) -> bytes:
        return self._writer.keep_alive(comment)

    def write_chunk(self, chunk: Chunk, data: bytes) -> bytes:
        text, thinking = self._collect(chunk)
        if self.failure or not (text or thinking):
            return b""
        return self._writer.events(self._answer(text, thinking, []))

    def write_text(self, text: str, line: bytes) -> bytes:
        return self._writer.events(self._answer(text, "", [])) if self._logprobs else self._writer.text(text)

    def write_end(self) -> bytes:
        # Only now is none of the calls still growing.
        rest = self._answer("", "", self._whole_calls())
        return b"" if self.failure else self._writer.events(rest) + self._writer.end(self._ending())

    def write_plain(self, chunk: Chunk, body: bytes) -> bytes:
        if not chunk.choices and self.failure is None:
            raise ValueError("no choices")
        text, thinking = self._collect(chunk)
        # llama.cpp repeats the start in a plain reply. Ollama and Anthropic give only what follows it.
        answer = self._answer(text.removeprefix(self._prefill), thinking, self._whole_calls())
        out, self.plain_type = self._writer.plain(answer, self._ending(), stream=self._stream)
        return out

    def _answer(self, text: str, thinking: str, calls: list[ToolCall]) -> Answer:
        logprobs, self._logprobs = self._logprobs, []
        if not self._calls:
            self._buffered = 0
        return Answer(text, thinking, calls, logprobs)

    def _collect(self, chunk: Chunk) -> tuple[str, str]:
        """Keeps what later events need of the chunk, and returns its text and its thinking."""
        self._timings = chunk.read_timings() or self._timings
        if not chunk.choices:
            return "", ""
        choice = chunk.choices[0]
        reason = choice.read_finish_reason()
        self._has_reason = self._has_reason or bool(reason)
        if reason in ("abort", "error"):
            self.failure = self.failure or "it gave up on the answer"
        elif reason in ("length", "model_length", "content_filter"):
            self._reason = reason.removeprefix("model_")
        if self._top_logprobs is not None:
            for entry in choice.read_logprobs():
                self._count_buffered(len(encode(entry)))
                entry.top_logprobs = (entry.top_logprobs or [])[: self._top_logprobs] or None
                self._logprobs.append(entry)
        message = choice.read_message()
        for fragment in message.read_tool_calls():
            if choice.delta is None:  # a plain reply's calls are whole, whatever their numbers and ids
                self._call_at.clear()
            self._add_to_call(fragment)
        return message.read_text(), message.read_thinking()

    def _add_to_call(self, fragment: ToolCallDelta) -> None:
        function = fragment.function or Function()
        name, arguments = function.name or "", function.read_arguments()
        call = self._call_at.get(fragment.index)
        # Some servers number no call, or give every call the same number.
        another = call is not None and (
            call.id not in ("", fragment.id) if fragment.id else bool(name) and fragment.index is None
        )
        if call is None or another:
            call = self._call_at[fragment.index] = _GrowingCall()
            self._calls.append(call)
            self._count_buffered(_CALL_OVERHEAD + len(fragment.id or ""))
        self._count_buffered(len(name) + len(arguments))
        call.id, call.name = call.id or fragment.id or "", call.name or name
        if arguments:
            call.arguments.append(arguments)

    def _count_buffered(self, size: int) -> None:
        self._buffered += size
        if self._buffered > limits.UPSTREAM_LINE_BYTES:
            raise UpstreamError(
                502, f"its tool calls or logprobs exceed {limits.UPSTREAM_LINE_BYTES >> 20} MiB"
            )

    def _whole_calls(self) -> list[ToolCall]:
        """The calls, without one that was cut short, which the ending's reason explains."""
        calls, cut_short = [], self._reason != "stop"
        for call in self._calls:
            written = "".join(call.arguments)
            try:
                if written.strip() or not cut_short:
                    calls.append(ToolCall(call.id, call.name, parse_arguments(written)))
            except ValueError:
                if not cut_short:
                    self.failure = "the arguments of a tool call are not a JSON object"
        return calls

    def _ending(self) -> Ending:
        milliseconds = self._timings.prompt_ms, self._timings.predicted_ms
        prompt, completion = (None if each is None else round(each * 1e6) for each in milliseconds)
        usage = self.usage
        return Ending(self._reason, usage.prompt, usage.completion, usage.cached, prompt, completion)


class _Vector(msgspec.Struct):
    embedding: Raw
    index: int = 0


class _Embeddings(msgspec.Struct):
    data: list[_Vector] = []
    usage: TokenCounts | None = None
    error: Any = None


_embeddings = msgspec.json.Decoder(_Embeddings)


class EmbeddingsReply(VectorReply):
    def __init__(self, request: ParsedRequest, writer: VectorWriter, embedding: Embedding) -> None:
        super().__init__(request, writer)
        self._inputs, self._normalised = len(embedding.inputs), embedding.normalised
        # The vectors are cut here, as Ollama cuts them: llama.cpp ignores `dimensions`.
        self._dimensions = max(embedding.dimensions or 0, 0) or None

    def read_vectors(self, envelope: Envelope) -> list[Raw]:
        reply = _embeddings.decode(envelope.json)
        if reply.error is not None:
            self.failure = error_text(reply.error)
        elif len(reply.data) != self._inputs:
            self.failure = f"it sent {len(reply.data)} vectors for {self._inputs} inputs"
        if reply.usage and reply.usage.prompt_tokens:
            self.usage.prompt = reply.usage.prompt_tokens
        return [self._fitted(item.embedding, envelope) for item in sorted(reply.data, key=lambda v: v.index)]

    def _fitted(self, vector: Raw, envelope: Envelope) -> Raw:
        """The vector cut and normalised as asked. One that needs neither stays as the server wrote it."""
        given = decode_vector(envelope.original(vector))
        numbers = given[: self._dimensions] if self._dimensions else given
        length = math.hypot(*numbers) if self._normalised else 0
        if length and not math.isclose(length, 1, abs_tol=1e-6):
            return Raw(encode([number / length for number in numbers]))
        return vector if len(numbers) == len(given) else Raw(encode(numbers))
