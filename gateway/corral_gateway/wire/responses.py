"""OpenAI's Responses API."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire import openai
from corral_gateway.wire.body import encode
from corral_gateway.wire.dialect import Count, EventReply, Operation, error_text
from corral_gateway.wire.frames import named_event

_ENDS = ("response.completed", "response.incomplete", "response.failed")


def _error_frame(error: GatewayError) -> bytes:
    """An error event, with its fields at the top for the API, and in `error` for the SDK to raise."""
    fields = openai.error_object(error)
    code = fields["code"] or "server_error"
    return named_event(b"error", encode(fields | {"type": "error", "code": code, "error": fields}))


DIALECT = replace(openai.DIALECT, error_frame=_error_frame)


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None


class _Part(msgspec.Struct):
    text: str | None = None


class _Item(msgspec.Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    arguments: Any = None


class _Response(msgspec.Struct):
    output: list[_Item] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct):
    """One event of a stream. It is loosely typed, as an unknown event may use these names for anything."""

    type: str = ""
    response: Raw = Raw()
    delta: Any = None
    error: Any = None
    message: Any = None


_event = msgspec.json.Decoder(_Event)
_response = msgspec.json.Decoder(_Response)


class ResponsesReply(EventReply):
    def read_event(self, frame: bytes, data: bytes) -> bytes:
        event = _event.decode(data)
        if event.error or event.type == "error":
            self.failure = error_text(event.error or event.message)
            return b""
        if isinstance(event.delta, str):
            self.usage.count_output(event.delta)
        if event.type in _ENDS:
            response = _response.decode(event.response)
            self._count(response)
            if event.type == "response.failed":
                # It passes, and an error event follows it: the SDK raises only on that.
                self.failure = error_text(response.error)
            else:
                self.finished = True
        return self.rename_in_event(frame, "response") if event.response else frame + b"\n\n"

    def read_plain(self, body: bytes) -> bytes:
        response = _response.decode(body)
        if response.error:
            self.failure = error_text(response.error)
        for item in response.output or ():
            for part in (*(item.summary or ()), *(item.content or ())):
                self.usage.count_output(part.text or "")
            self.usage.count_output(str(item.arguments or ""))
        self._count(response)
        return self.rename_in_object(body)

    def _count(self, response: _Response) -> None:
        if response.usage is not None:
            self.usage.report(response.usage.input_tokens, response.usage.output_tokens)


RESPONSES = Operation(
    path="/v1/responses",
    dialect=DIALECT,
    reply=ResponsesReply,
    prompt_fields=("tools", "instructions", "input"),
    option_fields={"num_predict": "max_output_tokens", "temperature": "temperature", "top_p": "top_p"},
)
OPERATIONS = (RESPONSES,)
