"""Routes that are never translated: what their replies share, and the two that only ever answer in JSON."""

from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from corral_gateway.wire import openai
from corral_gateway.wire.body import Fields
from corral_gateway.wire.dialect import Count, Destination, EventReply, Operation, ParsedRequest, error_text


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    # vLLM's names
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class Answer(msgspec.Struct):
    """What the gateway reads of a whole reply, or of one event of a stream."""

    type: str = ""
    text: Any = None
    delta: Any = None
    data: Raw = Raw(b"null")  # images
    usage: _Usage | None = None
    error: Any = None


_answer = msgspec.json.Decoder(Answer)


class RelayedReply(EventReply):
    """Passes a reply on as it came, but for the model's name, and takes its counts and its error."""

    last_event: ClassVar[str | None] = None

    def read_event(self, frame: bytes, data: bytes) -> bytes:
        if data == b"[DONE]":
            self.finished = True
        else:
            event = self.read_answer(data)
            self.count_event(event)
            self.finished = event.type == self.last_event and not self.failure
        return b"" if self.failure else self.rename_in_frame(frame) + b"\n\n"

    def read_plain(self, body: bytes) -> bytes:
        self.count_plain(self.read_answer(body))
        return self.rename_in_object(body)

    def read_answer(self, data: bytes) -> Answer:
        answer = _answer.decode(data)
        if answer.error:
            self.failure = error_text(answer.error)
        if usage := answer.usage:
            self.usage.report(
                usage.input_tokens or usage.prompt_tokens, usage.output_tokens or usage.completion_tokens
            )
        return answer

    def count_event(self, event: Answer) -> None:
        """Estimates the output of one event, in case the server reports no counts."""

    def count_plain(self, answer: Answer) -> None:
        """Estimates the output of a whole reply, in case the server reports no counts."""


class _Plain(Operation):
    def read_fields(self, body: bytes) -> Fields:
        return {name: value for name, value in super().read_fields(body).items() if name != "stream"}


class _Decision(_Plain):
    def upstream_fields(self, request: ParsedRequest, to: Destination) -> Fields:
        """The client's fields, whose nulls have a meaning here, with the route's `keep_alive`."""
        is_fixed = to.protocol == "Ollama" and to.keep_alive is not None
        return request.fields | {"keep_alive": to.keep_alive} if is_fixed else request.fields


DECISIONS = _Decision(
    path="/v1/systemone",
    dialect=openai.DIALECT,
    reply=RelayedReply,
    prompt_fields=("images", "state", "questions"),
    reaches_api=False,
)
COMPACTION = _Plain(
    path="/v1/responses/compact",
    dialect=openai.DIALECT,
    reply=RelayedReply,
    prompt_fields=("instructions", "tools", "input"),
    reaches_api=False,
)
OPERATIONS = (DECISIONS, COMPACTION)
