"""Writing the replies of OpenAI's Responses API."""

import time
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.errors import UpstreamError
from corral_gateway.wire import responses
from corral_gateway.wire.body import Fields, decode_object, encode
from corral_gateway.wire.openai_chunks import Logprob
from corral_gateway.wire.translation.canonical import Answer, AnswerWriter, Ending, ToolCall
from corral_gateway.wire.translation.values import decode_text, is_text, new_id, present

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# What a response says about the features that Corral does not have.
_CONSTANT: Fields = {
    "previous_response_id": None,
    "error": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "max_tool_calls": None,
    "store": False,
    "background": False,
    "service_tier": "default",
    "metadata": {},
    "safety_identifier": None,
    "prompt_cache_key": None,
}
_DELTA = b'event: %s\ndata: {"type":"%s","item_id":"%s","output_index":%d,"%s":0,"delta":'


class DeclaredTool(msgspec.Struct, frozen=True):
    """A tool as the client declared it, where the model sees a plain function."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class ResponseWriter(AnswerWriter):
    """Keeps the whole answer of a stream, as its closing events repeat it."""

    dialect = responses.DIALECT

    def __init__(self, model: str, settings: Fields, tools: Mapping[str, DeclaredTool]) -> None:
        head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._fixed = head | settings | _CONSTANT
        self._tools = tools
        self._sequence = 0
        self._output: list[Fields] = []  # the items that are done
        self._kept = 0  # bytes
        # The item that is being written: its type, id, the start of its deltas, and the JSON of its content.
        self._open = self._id = ""
        self._delta = b""
        self._text, self._logprobs = bytearray(), bytearray()

    def text(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        before = b"" if self._open == "message" else self._start_message()
        if not logprobs:
            return before + self._write_delta(text, b',"logprobs":[]')
        entries = encode(logprobs)
        self._keep(len(entries))
        self._logprobs += b"," + entries[1:-1]
        return before + self._write_delta(text, b',"logprobs":' + entries)

    def thinking(self, text: str, logprobs: Sequence[Logprob] = ()) -> bytes:
        before = b"" if self._open == "reasoning" else self._start_reasoning()
        return before + self._write_delta(text, b"")

    def tool_calls(self, calls: Sequence[ToolCall]) -> bytes:
        frames = [self._between_items()]
        for call in calls:
            item = self._call_item(call)
            self._keep(len(encode(item)))
            is_custom = item["type"] == "custom_tool_call"
            key, kind = (
                ("input", "custom_tool_call_input") if is_custom else ("arguments", "function_call_arguments")
            )
            place = {"item_id": item["id"], "output_index": len(self._output)}
            frames += [
                self._added(item | {"status": "in_progress", key: ""}),
                self._event(f"{kind}.delta", place | {"delta": item[key]}),
                self._event(f"{kind}.done", place | {key: item[key]}),
                self._done(item),
            ]
        return b"".join(frames)

    def end(self, ending: Ending) -> bytes:
        status = _status(ending)
        return self._between_items(status) + self._event(status, {"response": self._response(ending)})

    def whole(self, answer: Answer, ending: Ending) -> bytes:
        if answer.thinking:
            self._output.append(_reasoning_item(new_id("rs_"), answer.thinking))
        if answer.text or not answer.tool_calls:
            part = _text_part(answer.text, answer.logprobs)
            self._output.append(_message_item(new_id("msg_"), _status(ending), [part]))
        self._output += map(self._call_item, answer.tool_calls)
        return encode(self._response(ending))

    def _write_delta(self, text: str, more: bytes) -> bytes:
        written = encode(text)
        self._keep(len(written))
        self._text += written[1:-1]
        self._sequence += 1
        return b'%s%s%s,"sequence_number":%d}\n\n' % (self._delta, written, more, self._sequence - 1)

    def _keep(self, size: int) -> None:
        self._kept += size
        if self._kept > limits.UPSTREAM_LINE_BYTES:
            raise UpstreamError(502, f"its answer exceeds {limits.UPSTREAM_LINE_BYTES >> 20} MiB")

    def _start_message(self) -> bytes:
        frames = self._start_item("message", "msg_", b"response.output_text.delta", b"content_index")
        frames += self._added(_message_item(self._id, "in_progress", []))
        return frames + self._event(
            "content_part.added", self._place("content") | {"part": _text_part("", ())}
        )

    def _start_reasoning(self) -> bytes:
        frames = self._start_item(
            "reasoning", "rs_", b"response.reasoning_summary_text.delta", b"summary_index"
        )
        return frames + self._added({"id": self._id, "type": "reasoning", "summary": []})

    def _start_item(self, kind: str, id_prefix: str, event: bytes, index_name: bytes) -> bytes:
        frames = self._between_items()
        self._open, self._id = kind, new_id(id_prefix)
        self._delta = _DELTA % (event, event, self._id.encode(), len(self._output), index_name)
        return frames

    def _between_items(self, status: str = "completed") -> bytes:
        """Starts the response, or finishes its open item."""
        if not self._sequence:
            opening = {"response": self._response(None)}
            return self._event("created", opening) + self._event("in_progress", opening)
        was_open, text, logprobs = self._open, Raw(b'"%s"' % self._text), Raw(b"[%s]" % self._logprobs[1:])
        self._open, self._text, self._logprobs = "", bytearray(), bytearray()
        if was_open == "reasoning":
            frames = self._event("reasoning_summary_text.done", self._place("summary") | {"text": text})
            return frames + self._done(_reasoning_item(self._id, text))
        if was_open == "message":
            place, part = self._place("content"), _text_part(text, logprobs)
            frames = self._event("output_text.done", place | {"text": text, "logprobs": logprobs})
            frames += self._event("content_part.done", place | {"part": part})
            return frames + self._done(_message_item(self._id, status, [part]))
        return b""

    def _place(self, part: str) -> Fields:
        return {"item_id": self._id, "output_index": len(self._output), f"{part}_index": 0}

    def _added(self, item: Fields) -> bytes:
        return self._event("output_item.added", {"output_index": len(self._output), "item": item})

    def _done(self, item: Fields) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", {"output_index": len(self._output) - 1, "item": item})

    def _event(self, kind: str, fields: Fields) -> bytes:
        data = encode({"type": f"response.{kind}", **fields, "sequence_number": self._sequence})
        self._sequence += 1
        return b"event: response.%s\ndata: %s\n\n" % (kind.encode(), data)

    def _call_item(self, call: ToolCall) -> Fields:
        tool = self._tools.get(call.name) or DeclaredTool(call.name)
        item = {"status": "completed", "call_id": call.id or new_id("call_"), "name": tool.name}
        item |= present(namespace=tool.namespace)
        arguments = str(call.arguments, "utf-8")
        if not tool.is_custom:
            return {"id": new_id("fc_"), "type": "function_call", **item, "arguments": arguments}
        given = decode_object(call.arguments).get("input")
        written = decode_text(given) if given and is_text(given) else arguments
        return {"id": new_id("ctc_"), "type": "custom_tool_call", **item, "input": written}

    def _response(self, ending: Ending | None) -> Fields:
        reason = _INCOMPLETE.get(ending.reason or "") if ending else None
        return self._fixed | {
            "status": _status(ending) if ending else "in_progress",
            "completed_at": int(time.time()) if ending else None,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self._output,
            "usage": _usage(ending) if ending else None,
        }


def _status(ending: Ending) -> str:
    return "incomplete" if ending.reason is None or ending.reason in _INCOMPLETE else "completed"


def _usage(ending: Ending) -> Fields:
    prompt, completion = ending.prompt_tokens or 0, ending.completion_tokens or 0
    return {
        "input_tokens": prompt,
        "output_tokens": completion,
        "total_tokens": prompt + completion,
        "input_tokens_details": {"cached_tokens": ending.cached_tokens or 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }


def _text_part(text: str | Raw, logprobs: Sequence[Logprob] | Raw) -> Fields:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _message_item(id_: str, status: str, content: list[Fields]) -> Fields:
    return {"id": id_, "type": "message", "status": status, "role": "assistant", "content": content}


def _reasoning_item(id_: str, text: str | Raw) -> Fields:
    # Clients that store nothing send `encrypted_content` back. Like Ollama, Corral does not encrypt it.
    summary = [{"type": "summary_text", "text": text}]
    return {"id": id_, "type": "reasoning", "summary": summary, "encrypted_content": text}
