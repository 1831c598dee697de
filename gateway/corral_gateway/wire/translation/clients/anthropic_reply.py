"""Writing the replies of Anthropic's Messages API."""

from collections.abc import Sequence

from corral_gateway.wire import anthropic
from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.openai_chunks import Logprob
from corral_gateway.wire.translation.canonical import Answer, AnswerWriter, Ending, ToolCall
from corral_gateway.wire.translation.values import new_id, reported

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%s_delta","%s":'
)


def _event(kind: str, **fields: object) -> bytes:
    return named_event(kind.encode(), encode({"type": kind, **fields}))


class MessageWriter(AnswerWriter):
    dialect = anthropic.DIALECT

    def __init__(self, request: ParsedRequest) -> None:
        self._model, self._estimate = request.model, request.tokens
        self._blocks = 0
        self._open = ""  # the type of the block that is being written
        self._delta = b""  # the start of that block's deltas
        self._has_called = False

    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        before = b"" if self._open == "text" else self._start_text("text")
        return b"%s%s%s}}\n\n" % (before, self._delta, encode(text))

    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        before = b"" if self._open == "thinking" else self._start_text("thinking")
        return b"%s%s%s}}\n\n" % (before, self._delta, encode(text))

    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        frames = []
        for call in calls:
            frames.append(self._start_block(self._tool_use(call) | {"input": {}}))
            delta = {"type": "input_json_delta", "partial_json": str(call.arguments, "utf-8")}
            frames.append(_event("content_block_delta", index=self._blocks - 1, delta=delta))
        return b"".join([*frames, self._between_blocks()])

    def end(self, ending: Ending) -> bytes:
        last = _event("message_delta", delta=self._stop_reason(ending), usage=self._usage(ending))
        return self._between_blocks() + last + _event("message_stop")

    def whole(self, answer: Answer, ending: Ending) -> bytes:
        texts = (("thinking", answer.thinking), ("text", answer.text))
        content: list[Fields] = [{"type": kind, kind: text} for kind, text in texts if text]
        content += map(self._tool_use, answer.tool_calls)
        return encode(self._message(content, ending))

    def _start_text(self, kind: str) -> bytes:
        self._delta = _DELTA % (self._blocks, kind.encode(), kind.encode())
        return self._start_block({"type": kind, kind: ""})

    def _start_block(self, block: Fields) -> bytes:
        frames = self._between_blocks() + _event(
            "content_block_start", index=self._blocks, content_block=block
        )
        self._open = block["type"]
        self._blocks += 1
        return frames

    def _between_blocks(self) -> bytes:
        """Starts the message, or stops its open block."""
        if not self._blocks:
            return _event("message_start", message=self._message([], Ending(None)))
        was_open, self._open = self._open, ""
        return _event("content_block_stop", index=self._blocks - 1) if was_open else b""

    def _tool_use(self, call: ToolCall) -> Fields:
        self._has_called = True
        return {
            "type": "tool_use",
            "id": call.id or new_id("toolu_"),
            "name": call.name,
            "input": call.arguments,
        }

    def _message(self, content: list[Fields], ending: Ending) -> Fields:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, **self._stop_reason(ending), "usage": self._usage(ending)}

    def _stop_reason(self, ending: Ending) -> Fields:
        usual = "tool_use" if self._has_called else "end_turn"
        return {"stop_reason": _STOP_REASONS.get(ending.reason, usual)} if ending.reason else {}

    def _usage(self, ending: Ending) -> Fields:
        """The counts. Until the server has given one, the prompt's is an estimate."""
        prompt = self._estimate if ending.prompt_tokens is None else ending.prompt_tokens
        return reported(
            input_tokens=max(prompt - (ending.cached_tokens or 0), 0),
            cache_read_input_tokens=ending.cached_tokens,
            output_tokens=ending.completion_tokens or 0,
        )
