"""Writing OpenAI's chat completions, completions and embeddings, in the shapes of Ollama's /v1."""

import functools
import struct
import time
from collections.abc import Sequence

from msgspec import Raw

from corral_gateway.wire import openai
from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.openai_chunks import Logprob
from corral_gateway.wire.slices import Buffer, concatenated
from corral_gateway.wire.translation.canonical import Answer, AnswerWriter, Ending, ToolCall, VectorWriter
from corral_gateway.wire.translation.values import decode_vector, new_id, present

_HEAD = b'{"id":"%s","object":"%s","created":%d,"model":%s,"system_fingerprint":"fp_ollama","choices":['
_NO_USAGE = b',"usage":{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0}'
_ENTRY_START = b'{"object":"embedding","embedding":'


class _ChoiceWriter(AnswerWriter):
    """What chat completions and completions share: a head, one choice, and the counts."""

    dialect = openai.DIALECT

    def __init__(self, id_prefix: str, kind: bytes, model: str, with_usage: bool) -> None:
        self._head = _HEAD % (new_id(id_prefix).encode(), kind, time.time(), encode(model))
        self._with_usage = with_usage

    def _after_last_choice(self, ending: Ending) -> bytes:
        usage = b'data: %s],"usage":%s}\n\n' % (self._head, _usage(ending)) if self._with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _body(self, choice: Fields, ending: Ending) -> bytes:
        head = self._head.replace(b'"chat.completion.chunk"', b'"chat.completion"', 1)
        debug = b',"_debug_info":%s' % ending.debug_info if ending.debug_info else b""
        return b'%s%s],"usage":%s%s}' % (head, encode(choice), _usage(ending), debug)


def _usage(ending: Ending) -> bytes:
    prompt, completion = ending.prompt_tokens or 0, ending.completion_tokens or 0
    usage: Fields = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if ending.cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": ending.cached_tokens}
    return encode(usage)


class ChatWriter(_ChoiceWriter):
    def __init__(self, model: str, with_usage: bool) -> None:
        super().__init__("chatcmpl-", b"chat.completion.chunk", model, with_usage)
        # Only the first delta has the role. The SDK's stream helper would join all of them into one string.
        self._start = b'data: %s{"index":0,"delta":{"role":"assistant","content":' % self._head
        self._later_start = b'data: %s{"index":0,"delta":{"content":' % self._head
        self._calls = 0

    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        if logprobs:
            return self._chunk(encode(text), logprobs)
        start, self._start = self._start, self._later_start
        return b'%s%s},"finish_reason":null}]}\n\n' % (start, encode(text))

    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        return self._chunk(b'"","reasoning":' + encode(text), logprobs)

    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        return self._chunk(b'"","tool_calls":' + encode(self._numbered(calls)))

    def end(self, ending: Ending) -> bytes:
        return self._chunk(b'""', reason=encode(self._reason(ending))) + self._after_last_choice(ending)

    def whole(self, answer: Answer, ending: Ending) -> bytes:
        message: Fields = {"role": "assistant", "content": answer.text}
        if answer.thinking or answer.tool_calls:
            message |= present(reasoning=answer.thinking, tool_calls=self._numbered(answer.tool_calls))
        choice = {"index": 0, "message": message, "finish_reason": self._reason(ending)}
        if answer.logprobs:
            choice["logprobs"] = {"content": answer.logprobs}
        return self._body(choice, ending)

    def _chunk(self, content: bytes, logprobs: Sequence[Logprob] = (), reason: bytes = b"null") -> bytes:
        """`content` is the JSON of the delta's content, and of any fields that follow it."""
        start, self._start = self._start, self._later_start
        more = b',"logprobs":{"content":%s}' % encode(logprobs) if logprobs else b""
        return b'%s%s},"finish_reason":%s%s}]}\n\n' % (start, content, reason, more)

    def _numbered(self, calls: Sequence[ToolCall]) -> list[Fields]:
        first, self._calls = self._calls, self._calls + len(calls)
        return [
            {
                "id": call.id or new_id("call_"),
                "index": index,
                "type": "function",
                "function": {"name": call.name, "arguments": str(call.arguments, "utf-8")},
            }
            for index, call in enumerate(calls, first)
        ]

    def _reason(self, ending: Ending) -> str | None:
        return "tool_calls" if self._calls and ending.reason == "stop" else ending.reason


class CompletionWriter(_ChoiceWriter):
    """A completion has no place for thinking or tool calls."""

    def __init__(self, model: str, with_usage: bool) -> None:
        super().__init__("cmpl-", b"text_completion", model, with_usage)
        self._end = b"]%s}\n\n" % (_NO_USAGE if with_usage else b"")
        self._offset = 0  # of the next token, in characters

    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        return b"data: %s%s%s" % (self._head, encode(self._choice(text, logprobs, None)), self._end)

    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        return self.text("", logprobs)

    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        return b""

    def end(self, ending: Ending) -> bytes:
        last = encode(self._choice("", (), ending.reason))
        return b"data: %s%s%s%s" % (self._head, last, self._end, self._after_last_choice(ending))

    def whole(self, answer: Answer, ending: Ending) -> bytes:
        return self._body(self._choice(answer.text, answer.logprobs, ending.reason), ending)

    def _choice(self, text: str, logprobs: Sequence[Logprob], reason: str | None) -> Fields:
        choice: Fields = {"text": text, "index": 0, "finish_reason": reason}
        if logprobs:
            offsets = []
            for entry in logprobs:
                offsets.append(self._offset)
                self._offset += len(entry.token)
            choice["logprobs"] = {
                "tokens": [entry.token for entry in logprobs],
                "token_logprobs": [entry.logprob for entry in logprobs],
                "top_logprobs": [{top.token: top.logprob for top in e.top_logprobs or ()} for e in logprobs],
                "text_offset": offsets,
            }
        return choice


class EmbeddingsWriter(VectorWriter):
    def __init__(self, model: str, *, as_base64: bool) -> None:
        self._model, self.reads_numbers = model, as_base64

    def vectors(self, vectors: list[Raw], prompt_tokens: int | None) -> bytes:
        parts: list[Buffer] = [b'{"object":"list","data":[']
        for index, vector in enumerate(vectors):
            written = _packed(vector) if self.reads_numbers else vector
            parts += b"," if index else b"", _ENTRY_START, written, b',"index":%d}' % index
        usage = {"prompt_tokens": prompt_tokens or 0, "total_tokens": prompt_tokens or 0}
        return concatenated([*parts, b'],"model":%s,"usage":%s}' % (encode(self._model), encode(usage))])


def _packed(vector: Raw) -> bytes:
    """The vector as a JSON string: base64, in which msgspec writes bytes, of little-endian float32."""
    numbers = decode_vector(vector)
    try:
        return encode(_float32s(len(numbers)).pack(*numbers))
    except OverflowError:
        raise ValueError("a number is too large for float32") from None


@functools.lru_cache(maxsize=16)
def _float32s(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}f")
