"""Rewriting the chunks of a continuation as those of the request that was cut."""

from typing import Any

import msgspec

from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.continuation.base import Splice
from corral_gateway.wire.continuation.scanners import SpanningStops
from corral_gateway.wire.dialect import EventReply
from corral_gateway.wire.openai_chunks import Choice, Chunk, ChunkReader

_chunk = msgspec.json.Decoder(Chunk)
_values = msgspec.json.Decoder(dict[str, Any])
_DONE = b"[DONE]"


class OpenAISplice(Splice, EventReply):
    def __init__(
        self, first: ChunkReader, is_chat: bool, start: bytes, sent: int, stops: SpanningStops
    ) -> None:
        """`start` is the server's reply to the original prompt alone, and `sent` the tokens so far."""
        super().__init__(first)
        self._reader, self._is_chat, self._sent, self._stops = first, is_chat, sent, stops
        self._start, opening = _values.decode(start), _values.decode(first.first_chunk or start)
        self._head: Fields = {name: opening[name] for name in ("id", "created", "model") if name in opening}
        self._head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
        self._has_role = bool(first.first_chunk)
        self._has_text = bool(first.transcript.read()[1])
        self._pieces = 0

    def end_here(self, reason: str) -> bytes:
        """Those of its last frames that the client lacks, where no server is to end the answer."""
        has_ended, out = self._reader.has_choice_ended, b""
        if not has_ended:
            nothing: Fields = {"delta": {}} if self._is_chat else {"text": ""}
            out += self._write({"choices": [{"index": 0, **nothing, "finish_reason": reason}]})
        if not has_ended or self.usage.completion is None:
            out += self._write({"choices": [], "usage": self._usage(self._pieces)})
        return out + self._pass_data(_DONE)

    def write_comment(self, comment: bytes) -> bytes:
        return self._reader.write_comment(comment)

    def read_event(self, frame: bytes, data: bytes) -> bytes:
        if data == _DONE:
            return self._pass_data(data)
        chunk, fields = _chunk.decode(data), _values.decode(data)
        if chunk.error is not None or chunk.object == "error":
            return self._pass_data(data)
        if chunk.choices:
            if self._has_text and chunk.choices[0].read_message().read_thinking():
                return self.refuse("the server took the rest of the answer for thinking")
            has_news = self._rewrite_choice(chunk.choices[0], fields["choices"][0])
            if self._stops.has_matched:
                return self.end_here("stop")
            if self._has_role and not has_news:
                return b""
        if chunk.usage is not None:
            fields["usage"] = self._usage(chunk.usage.completion_tokens or 0)
        if chunk.read_timings() is not None:
            fields["timings"] = self._timings(fields["timings"])
        self._has_role = True
        return self._write(fields)

    def _rewrite_choice(self, choice: Choice, fields: Fields) -> bool:
        """Takes out of `fields` what the client must not get. Returns whether anything is left."""
        message = choice.read_message()
        text, thinking = message.read_text(), message.read_thinking()
        is_last = bool(choice.read_finish_reason() or message.read_tool_calls())
        delta = fields.get("delta") or {}
        if self._has_role:
            delta.pop("role", None)
        if self._stops.may_match:
            self._pieces += bool(text)
            text = self._stops.feed(text, is_last=is_last)
            fields |= {"delta": delta | {"content": text}} if self._is_chat else {"text": text}
        return bool(text or thinking or is_last)

    def _usage(self, written: int) -> Fields:
        usage, tokens = self._start["usage"], self._sent + written
        totals = {"completion_tokens": tokens, "total_tokens": usage["prompt_tokens"] + tokens}
        return {name: value for name, value in usage.items() if name != "completion_tokens_details"} | totals

    def _timings(self, timings: Fields) -> Fields:
        """llama.cpp's timings for the whole answer, as this server would take."""
        written, start = timings.get("predicted_n"), self._start.get("timings")
        if not (type(written) is int and written > 0 and isinstance(start, dict)):
            return timings
        tokens = self._sent + written
        writing = {
            "predicted_n": tokens,
            "predicted_ms": (timings.get("predicted_ms") or 0) * tokens / written,
        }
        return timings | {name: start[name] for name in start if not name.startswith("predicted")} | writing

    def _write(self, fields: Fields) -> bytes:
        return self._pass_data(encode(fields | self._head))

    def _pass_data(self, data: bytes) -> bytes:
        return self.pass_on(b"data: " + data)
