"""Translating a completion, streamed or plain, into the reply of /api/chat or /api/generate."""

from abc import abstractmethod
from dataclasses import dataclass, field
from datetime import UTC, datetime

from corral_gateway import limits
from corral_gateway.errors import UpstreamError
from corral_gateway.wire.body import Fields, decode_object, encode
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.openai_chunks import (
    Chunk,
    ChunkReader,
    Function,
    Logprob,
    Message,
    Timings,
    ToolCallDelta,
)

_CALL_OVERHEAD = 64  # bytes counted for each call, so that endless empty calls reach the limit too
_ONE_LINE = str.maketrans("\r\n", "  ")


@dataclass(slots=True)
class _ToolCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class TranslatedReply(ChunkReader):
    """Writes an OpenAI-style reply as Ollama's lines."""

    def __init__(self, request: ParsedRequest, top_logprobs: int | None = None, prefill: str = "") -> None:
        """`prefill` is the start of the answer, where the client wrote that itself."""
        super().__init__(request, None)
        self._prefill = prefill
        self._top_logprobs = top_logprobs
        self._logprobs: list[Logprob] = []  # not yet sent
        self._calls: list[_ToolCall] = []
        self._call_at: dict[int | None, _ToolCall] = {}
        self._buffered = 0
        self._reason = "stop"
        self._timings = Timings()

    @abstractmethod
    def _output_fields(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        """The fields that hold the model's words."""

    def without_text(self, reason: str) -> bytes:
        """The whole reply to a request that only loads or unloads the model."""
        return self._line(ending={"done_reason": reason})

    def write_chunk(self, chunk: Chunk, data: bytes) -> bytes:
        text, thinking = self._collect(chunk)
        return self._line(text, thinking) + b"\n" if (text or thinking) and not self.failure else b""

    def write_end(self) -> bytes:
        # Ollama sends each call whole, and only now is none of them still growing.
        calls = self._whole_calls()
        if self.failure:
            return b""
        before = self._line(calls=calls) + b"\n" if calls else b""
        return before + self._line(ending=self._ending()) + b"\n"

    def write_plain(self, chunk: Chunk, body: bytes) -> bytes:
        if not chunk.choices and chunk.error is None:
            raise ValueError("no choices")
        text, thinking = self._collect(chunk)
        # llama.cpp repeats the start in a plain reply. Ollama gives only what follows it.
        return self._line(text.removeprefix(self._prefill), thinking, self._whole_calls(), self._ending())

    def _collect(self, chunk: Chunk) -> tuple[str, str]:
        """Keeps what later lines need of the chunk, and returns its text and its thinking."""
        self._timings = chunk.read_timings() or self._timings
        if not chunk.choices:
            return "", ""
        choice = chunk.choices[0]
        reason = choice.read_finish_reason()
        if reason in ("abort", "error"):
            self.failure = self.failure or "it gave up on the answer"
        elif reason in ("length", "content_filter"):
            self._reason = reason
        if self._top_logprobs is not None:
            for entry in choice.read_logprobs():
                self._count_buffered(len(encode(entry)))
                entry.top_logprobs = (entry.top_logprobs or [])[: self._top_logprobs] or None
                self._logprobs.append(entry)
        message = choice.delta or choice.message or Message(choice.text)
        for fragment in message.read_tool_calls():
            self._add_to_call(fragment)
        return message.read_text(), message.read_thinking()

    def _add_to_call(self, fragment: ToolCallDelta) -> None:
        function = fragment.function or Function()
        name, arguments = function.name or "", function.arguments or ""
        call = self._call_at.get(fragment.index)
        # A plain reply numbers no call, and some servers give every call the same number.
        another = call is not None and (
            call.id not in ("", fragment.id) if fragment.id else bool(name) and fragment.index is None
        )
        if call is None or another:
            call = self._call_at[fragment.index] = _ToolCall()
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

    def _whole_calls(self) -> list[Fields]:
        calls: list[Fields] = []
        for call in self._calls:
            text = "".join(call.arguments).strip()
            cut_short = self._reason != "stop"
            try:
                # The arguments are decoded only one level deep, so that numbers keep their digits.
                arguments = decode_object(text.translate(_ONE_LINE) or ("" if cut_short else "{}"))
            except ValueError:
                if not cut_short:  # which done_reason would explain
                    self.failure = "the arguments of a tool call are not a JSON object"
                continue
            function = {"index": len(calls), "name": call.name, "arguments": arguments}
            calls.append(_present(id=call.id) | {"function": function})
        return calls

    def _ending(self) -> Fields:
        prompt_ms, predicted_ms = self._timings.prompt_ms, self._timings.predicted_ms
        reported = {
            "prompt_eval_count": self.usage.prompt,
            "prompt_eval_duration": None if prompt_ms is None else round(prompt_ms * 1e6),
            "eval_count": self.usage.completion,
            "eval_duration": None if predicted_ms is None else round(predicted_ms * 1e6),
        }
        return {"done_reason": self._reason} | {k: v for k, v in reported.items() if v is not None}

    def _line(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[Fields] | None = None,
        ending: Fields | None = None,
    ) -> bytes:
        logprobs, self._logprobs = self._logprobs, []
        if not self._calls:
            self._buffered = 0
        return encode(
            {
                "model": self._model,
                "created_at": datetime.now(UTC),
                **self._output_fields(text, thinking, calls or []),
                "done": ending is not None,
                **(ending or {}),
                **_present(logprobs=logprobs),
            }
        )


class ChatReply(TranslatedReply):
    def _output_fields(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        return {
            "message": {"role": "assistant", "content": text, **_present(thinking=thinking, tool_calls=calls)}
        }


class GenerateReply(TranslatedReply):
    def _output_fields(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        return {"response": text, **_present(thinking=thinking, tool_calls=calls)}


def _present(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value}
