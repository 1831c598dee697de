"""A completion, streamed or plain, as the reply of /api/chat or /api/generate."""

from abc import abstractmethod
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.errors import UpstreamError
from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.dialect import Count, ParsedRequest, Reply, error_text
from corral_gateway.wire.frames import event_data

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_CALL_OVERHEAD = 64  # so that endless empty calls reach the limit too
_ONE_LINE = str.maketrans("\r\n", "  ")


class _Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class _Fragment(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct, frozen=True):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Fragment] | None = None


class _Logprob(msgspec.Struct, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: list[int] | None = None
    top_logprobs: list["_Logprob"] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None


class _Choice(msgspec.Struct):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class Counts(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class _Timings(msgspec.Struct):
    """llama.cpp's."""

    prompt_ms: _Milliseconds | None = None
    predicted_ms: _Milliseconds | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Counts | None = None
    timings: _Timings | None = None
    error: Any = None


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


_chunk = msgspec.json.Decoder(_Chunk)
_object = msgspec.json.Decoder(dict[str, Raw])


class TranslatedReply(Reply):
    def __init__(self, request: ParsedRequest, top_logprobs: int | None = None, begun: str = "") -> None:
        """`begun` is the start of the answer, where the client wrote that itself."""
        super().__init__(request, None)
        self._begun = begun
        self._top_logprobs = top_logprobs
        self._logprobs: list[_Logprob] = []  # not yet sent
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._held = 0
        self._reason = "stop"
        self._timings = _Timings()

    @abstractmethod
    def _said(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        """The fields that hold the model's words."""

    def without_text(self, reason: str) -> bytes:
        return self._line(ending={"done_reason": reason})

    def read_frame(self, frame: bytes) -> bytes:
        data = event_data(frame)
        if not data:
            return b""
        if data == b"[DONE]":
            # Ollama sends each call whole, and only now is none of them still growing.
            calls = self._whole_calls()
            if self.failure:
                return b""
            self.finished = True
            before = self._line(calls=calls) + b"\n" if calls else b""
            return before + self._line(ending=self._ending()) + b"\n"
        text, thinking = self._take(_chunk.decode(data))
        return self._line(text, thinking) + b"\n" if (text or thinking) and not self.failure else b""

    def read_plain(self, body: bytes) -> bytes:
        chunk = _chunk.decode(body)
        if not chunk.choices and chunk.error is None:
            raise ValueError("no choices")
        text, thinking = self._take(chunk)
        # llama.cpp repeats the start in a plain reply. Ollama gives only what follows it.
        return self._line(text.removeprefix(self._begun), thinking, self._whole_calls(), self._ending())

    def _take(self, chunk: _Chunk) -> tuple[str, str]:
        """Notes all that the chunk holds, and returns its text and its thinking."""
        if chunk.error is not None:
            self.failure = error_text(chunk.error)
        # Some servers fill in zeros where they have no count.
        if chunk.usage and (chunk.usage.prompt_tokens or chunk.usage.completion_tokens):
            self.usage.prompt = chunk.usage.prompt_tokens
            self.usage.completion = chunk.usage.completion_tokens
        self._timings = chunk.timings or self._timings
        if not chunk.choices:
            return "", ""
        choice = chunk.choices[0]
        if choice.finish_reason in ("abort", "error"):
            self.failure = self.failure or "it gave up on the answer"
        elif choice.finish_reason in ("length", "content_filter"):
            self._reason = choice.finish_reason
        if self._top_logprobs is not None and choice.logprobs:
            for entry in choice.logprobs.content or ():
                self._hold(len(encode(entry)))
                entry.top_logprobs = (entry.top_logprobs or [])[: self._top_logprobs] or None
                self._logprobs.append(entry)
        message = choice.delta or choice.message or _Message(choice.text)
        for fragment in message.tool_calls or ():
            self._gather(fragment)
        text = message.content or message.refusal or ""
        thinking = message.reasoning or message.reasoning_content or ""
        self.usage.saw(thinking + text)
        return text, thinking

    def _gather(self, fragment: _Fragment) -> None:
        function = fragment.function or _Function()
        name, arguments = function.name or "", function.arguments or ""
        call = self._call_at.get(fragment.index)
        # A plain reply numbers no call, and some servers give every call the same number.
        another = call is not None and (
            call.id not in ("", fragment.id) if fragment.id else bool(name) and fragment.index is None
        )
        if call is None or another:
            call = self._call_at[fragment.index] = _Call()
            self._calls.append(call)
            self._hold(_CALL_OVERHEAD + len(fragment.id or ""))
        self._hold(len(name) + len(arguments))
        call.id, call.name = call.id or fragment.id or "", call.name or name
        if arguments:
            call.arguments.append(arguments)
        self.usage.saw(name + arguments)

    def _hold(self, size: int) -> None:
        self._held += size
        if self._held > limits.UPSTREAM_LINE_BYTES:
            raise UpstreamError(
                502, f"its tool calls or logprobs exceed {limits.UPSTREAM_LINE_BYTES >> 20} MiB"
            )

    def _whole_calls(self) -> list[Fields]:
        calls: list[Fields] = []
        for call in self._calls:
            text = "".join(call.arguments).strip()
            cut_short = self._reason != "stop"
            try:
                # Decoded only one level deep, so that numbers keep their digits.
                arguments = _object.decode(text.translate(_ONE_LINE) or ("" if cut_short else "{}"))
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
            self._held = 0
        return encode(
            {
                "model": self._model,
                "created_at": datetime.now(UTC),
                **self._said(text, thinking, calls or []),
                "done": ending is not None,
                **(ending or {}),
                **_present(logprobs=logprobs),
            }
        )


class ChatReply(TranslatedReply):
    def _said(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        return {
            "message": {"role": "assistant", "content": text, **_present(thinking=thinking, tool_calls=calls)}
        }


class GenerateReply(TranslatedReply):
    def _said(self, text: str, thinking: str, calls: list[Fields]) -> Fields:
        return {"response": text, **_present(thinking=thinking, tool_calls=calls)}


def _present(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value}
