"""Rewriting the lines of a continuation as those of the request that was cut."""

import msgspec

from corral_gateway.wire.body import Fields, decode_object, encode, get
from corral_gateway.wire.continuation.base import Splice
from corral_gateway.wire.continuation.scanners import SpanningStops, ThinkingSplitter
from corral_gateway.wire.dialect import Reply
from corral_gateway.wire.ollama import Line

_line = msgspec.json.Decoder(Line)
_REWRITTEN = ("model", "message", "response", "thinking")


class OllamaSplice(Splice):
    def __init__(
        self,
        first: Reply,
        is_chat: bool,
        start: Line,
        stops: SpanningStops,
        splitter: ThinkingSplitter | None,
        *,
        must_close: bool,
        awaits_tag: bool,
    ) -> None:
        """`start` is the server's reply to the original prompt alone.

        With `must_close`, the closing tag may be a special token, which a raw answer leaves out. With
        `awaits_tag`, a new thinking parser holds text back until that is seen to be no opening tag.
        """
        super().__init__(first)
        self._is_chat, self._start, self._stops, self._thinking = is_chat, start, stops, splitter
        self._has_text = bool(first.transcript.read()[1])
        self._counted: tuple[Line, bytes] | None = None
        self._pieces = 0
        self._must_close, self._awaits_tag = must_close, awaits_tag

    def count_sent(self, line: Line, body: bytes) -> int:
        """Takes the server's reply to the prompt with the answer so far, and returns that answer's tokens."""
        self._counted = line, body
        return self._tokens_sent(line)

    def end_here(self, reason: str) -> bytes:
        """The client's last frames, for an answer that ends where the server would not end it."""
        assert self._counted is not None
        line, fields = self._counted[0], decode_object(self._counted[1])
        ending: Fields = {name: value for name, value in fields.items() if name != "logprobs"}
        if line.response and (context := get(fields, "context", list[int])):
            ending["context"] = context[:-1]  # without the one token that counting it took
        self._first.context = None
        return self._write(self._with_totals(ending | {"done_reason": reason}, line, self._pieces), "", "")

    def read_frame(self, frame: bytes) -> bytes:
        if not frame:
            return b""
        line = _line.decode(frame)
        if line.error is not None:
            return self.pass_on(frame)
        thinking, text = self._texts(line)
        if self._stops.has_matched:
            return self.end_here("stop")
        if why := self._why_wrong(line):
            return self.refuse(why)
        fields: Fields = decode_object(frame)
        if line.done:
            fields = self._with_totals(fields, line, line.eval_count or 0)
        elif not (thinking or text or line.message.tool_calls or line.logprobs):
            return b""
        return self._write(fields, thinking, text)

    def _texts(self, line: Line) -> tuple[str, str]:
        thinking, text = line.message.thinking or line.thinking, line.message.content or line.response
        self._awaits_tag &= not (text or line.message.tool_calls)
        if self._stops.may_match:
            self._pieces += 1
            text = self._stops.feed(text, is_last=line.done or bool(line.message.tool_calls))
        if self._thinking is not None:
            thinking, text = self._thinking.feed(text)
        return thinking, text

    def _why_wrong(self, line: Line) -> str | None:
        has_stopped = line.done_reason == "stop"
        if self._has_text and (line.message.thinking or line.thinking):
            return "the server took the rest of the answer for thinking"
        if self._must_close and has_stopped and self._thinking and self._thinking.is_thinking:
            return "the end of its thinking could not be found"
        # The token that stops an answer is counted, and has no text.
        if self._awaits_tag and line.done and (line.eval_count or 0) > int(has_stopped):
            return "the server's thinking parser dropped its last characters"
        return None

    def _write(self, fields: Fields, thinking: str, text: str) -> bytes:
        said: Fields = {"thinking": thinking} if thinking else {}
        if self._is_chat:
            message = decode_object(fields["message"]) if "message" in fields else {}
            calls = {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {}
            said = {"message": {"role": "assistant", "content": text} | said | calls}
        else:
            said = {"response": text} | said
        rest = {name: value for name, value in fields.items() if name not in _REWRITTEN}
        head = {"model": self.model} | (
            {"created_at": rest.pop("created_at")} if "created_at" in rest else {}
        )
        return self.pass_on(encode(head | said | rest))

    def _tokens_sent(self, line: Line) -> int:
        return max((line.prompt_eval_count or 0) - (self._start.prompt_eval_count or 0), 0)

    def _with_totals(self, fields: Fields, line: Line, written: int) -> Fields:
        """A last line with the counts of the whole answer, and the times that this server would take."""
        start, tokens = self._start, self._tokens_sent(line) + written
        writing = line.eval_duration * tokens // max(line.eval_count or 0, 1)
        fields.pop("prompt_eval_cached_count", None)  # it was our own calls that filled the cache
        return fields | {
            "total_duration": start.load_duration + start.prompt_eval_duration + writing,
            "load_duration": start.load_duration,
            "prompt_eval_count": start.prompt_eval_count,
            "prompt_eval_duration": start.prompt_eval_duration,
            "eval_count": tokens,
            "eval_duration": writing,
        }
