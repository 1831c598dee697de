"""Writing the replies of Ollama's /api."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from time import monotonic

from msgspec import Raw

from corral_gateway.wire import ollama
from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.openai_chunks import Logprob
from corral_gateway.wire.slices import encode_large
from corral_gateway.wire.translation.canonical import Answer, AnswerWriter, Ending, ToolCall, VectorWriter
from corral_gateway.wire.translation.values import present, reported

_STAMP_SECONDS = 0.001  # for which the lines of a burst share one `created_at`


class _LineWriter(AnswerWriter):
    dialect = ollama.DIALECT
    _text_start: bytes  # of a line, up to its text, with places for the model and the time
    _text_end: bytes

    def __init__(self, model: str) -> None:
        self._model = encode(model)
        self._calls = 0
        self._stamped, self._stamped_until = b"", 0.0  # `_text_start`, filled in

    @abstractmethod
    def _output_fields(self, text: str, more: Fields) -> Fields:
        """The fields that hold the model's words."""

    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        if logprobs:
            return self._line(Answer(text, logprobs=logprobs)) + b"\n"
        if (now := monotonic()) >= self._stamped_until:
            self._stamped = self._text_start % (self._model, encode(datetime.now(UTC)))
            self._stamped_until = now + _STAMP_SECONDS
        return self._stamped + encode(text) + self._text_end

    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        return self._line(Answer(thinking=text, logprobs=logprobs)) + b"\n"

    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        return self._line(Answer(tool_calls=calls)) + b"\n"

    def keep_alive(self, comment: bytes) -> bytes:
        """NDJSON has no comments, and the SDKs fail on a blank line."""
        return self.text("")

    def end(self, ending: Ending) -> bytes:
        return self.whole(Answer(), ending) + b"\n"

    def whole(self, answer: Answer, ending: Ending) -> bytes:
        last = reported(
            done=True,
            done_reason=ending.reason,
            prompt_eval_count=ending.prompt_tokens,
            prompt_eval_cached_count=ending.cached_tokens or None,
            prompt_eval_duration=ending.prompt_nanoseconds,
            eval_count=ending.completion_tokens,
            eval_duration=ending.completion_nanoseconds,
        )
        return self._line(answer, last)

    def _line(self, answer: Answer, last: Fields | None = None) -> bytes:
        calls = [
            present(id=call.id, function={"index": index, "name": call.name, "arguments": call.arguments})
            for index, call in enumerate(answer.tool_calls, self._calls)
        ]
        self._calls += len(calls)
        self._stamped_until = 0.0  # or the next line could seem older than this one
        return encode(
            {
                "model": Raw(self._model),
                "created_at": datetime.now(UTC),
                **self._output_fields(answer.text, present(thinking=answer.thinking, tool_calls=calls)),
                **(last or {"done": False}),
                **present(logprobs=answer.logprobs),
            }
        )


class ChatWriter(_LineWriter):
    _text_start = b'{"model":%s,"created_at":%s,"message":{"role":"assistant","content":'
    _text_end = b'},"done":false}\n'

    def _output_fields(self, text: str, more: Fields) -> Fields:
        return {"message": {"role": "assistant", "content": text, **more}}


class GenerateWriter(_LineWriter):
    _text_start = b'{"model":%s,"created_at":%s,"response":'
    _text_end = b',"done":false}\n'

    def _output_fields(self, text: str, more: Fields) -> Fields:
        return {"response": text, **more}


class EmbedWriter(VectorWriter):
    def __init__(self, model: str) -> None:
        self._model = model

    def vectors(self, vectors: list[Raw], prompt_tokens: int | None) -> bytes:
        fields = reported(model=self._model, embeddings=vectors, prompt_eval_count=prompt_tokens)
        return encode_large(fields, sum(map(len, vectors)))


class LegacyEmbedWriter(VectorWriter):
    def vectors(self, vectors: list[Raw], prompt_tokens: int | None) -> bytes:
        return encode({"embedding": vectors[0] if vectors else []})
