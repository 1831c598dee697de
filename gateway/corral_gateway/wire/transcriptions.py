"""OpenAI's audio transcriptions and translations."""

from dataclasses import replace
from typing import cast

import msgspec

from corral_gateway.wire import forms, openai
from corral_gateway.wire.dialect import Destination, Operation, Outbound, ParsedRequest
from corral_gateway.wire.relayed import Answer, RelayedReply

_TEXT_FORMATS = ("text", "srt", "vtt")


def _text_of(answer: Answer) -> str:
    return msgspec.convert(answer.text, str | None) or ""


class TranscriptionReply(RelayedReply):
    last_event = "transcript.text.done"

    def count_event(self, event: Answer) -> None:
        self.usage.count_output(event.delta if isinstance(event.delta, str) else "")

    def count_plain(self, answer: Answer) -> None:
        self.usage.count_output(_text_of(answer))


class _TextReply(TranscriptionReply):
    plain_type = b"text/plain; charset=utf-8"

    def read_plain(self, body: bytes) -> bytes:
        self.usage.count_output(body.decode(errors="replace"))
        return body


class _UnwrappedReply(TranscriptionReply):
    """Gives the client plain text from a reply that was asked for as JSON.

    A failed Ollama answers 200 with no body, which as text would mean silence.
    """

    plain_type = b"text/plain"

    def read_plain(self, body: bytes) -> bytes:
        text = _text_of(self.read_answer(body))
        self.usage.count_output(text)
        return text.encode()


class _Transcription(Operation):
    def read(self, body: bytes, content_type: bytes) -> ParsedRequest:
        return forms.read(self, body, content_type, ("file",))

    def outbound(self, request: ParsedRequest, to: Destination) -> Outbound:
        form, reader = cast(forms.Form, request), self.reply
        response_format = forms.value(form.parts, "response_format")
        if to.protocol == "Ollama" and response_format == "text":
            response_format, reader = "json", _UnwrappedReply
        elif to.protocol == "OpenAI" and response_format in _TEXT_FORMATS:
            reader = _TextReply
        return forms.outbound(self, form, to, reader(request, None), response_format=response_format)


TRANSCRIPTIONS = _Transcription(
    path="/v1/audio/transcriptions",
    dialect=openai.DIALECT,
    reply=TranscriptionReply,
    prompt_fields=("language", "prompt"),
    option_fields={"temperature": "temperature"},
    needs="audio",
    reaches_api=False,
)
TRANSLATIONS = replace(TRANSCRIPTIONS, path="/v1/audio/translations")
OPERATIONS = (TRANSCRIPTIONS, TRANSLATIONS)
