"""OpenAI's audio transcriptions, the one route whose request is a form.

The form that goes upstream is always written anew. So whatever a client does with duplicates and
headers, the server sees exactly the model that we checked.
"""

import re
import secrets
import zlib
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote

import msgspec
from msgspec import Raw
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire import openai
from corral_gateway.wire.body import encode
from corral_gateway.wire.dialect import (
    Count,
    Destination,
    EventReply,
    Operation,
    Outbound,
    ParsedRequest,
    error_text,
)

_NAME = re.compile(rb"[\w.\[\]-]+")
_MEDIA_TYPE = re.compile(r"[ -~]+")
_TEXT_FORMATS = ("text", "srt", "vtt")


@dataclass(frozen=True, slots=True)
class _Part:
    name: str
    content: bytes
    filename: bytes | None = None
    media_type: str | None = None


@dataclass(slots=True)
class _Form(ParsedRequest):
    parts: list[_Part]
    response_format: str


def _read_form(body: bytes, content_type: bytes) -> list[_Part]:
    kind, parameters = parse_options_header(content_type)
    if kind.strip() != b"multipart/form-data":
        raise GatewayError(400, "the request body must be multipart/form-data")
    parts: list[_Part] = []
    ended: list[bool] = []

    def add(name: bytes | None, content: bytes, filename: bytes | None, media_type: str | None) -> None:
        if len(parts) == limits.BODY_FIELDS:
            raise GatewayError(400, f"the request body has more than {limits.BODY_FIELDS} fields")
        if not name or not _NAME.fullmatch(name):
            raise GatewayError(400, "a form field's name may hold only letters, digits and _ . - [ ]")
        parts.append(_Part(name.decode(), content, filename or None, media_type))

    def on_field(field: Field) -> None:
        add(field.field_name, field.value or b"", None, None)

    def on_file(file: File) -> None:
        with file.file_object as content:
            content.seek(0)
            add(file.field_name, content.read(), file.file_name, file.content_type)

    try:
        form = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            on_end=lambda: ended.append(True),
            boundary=parameters.get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(body)},  # audio never goes to disk
        )
        try:
            form.write(body)
        finally:
            form.parser = None  # its callbacks refer back to the form, which would keep the audio
    except ValueError as error:
        raise GatewayError(400, f"the request body is not a valid form: {error}") from None
    if not ended:
        raise GatewayError(400, "the request body is not a valid form: it ends early")
    return parts


def _write_form(parts: list[_Part]) -> tuple[bytes, str]:
    """Encodes a form, and returns the body and its content type."""
    boundary, pieces = secrets.token_hex(16), []
    for part in parts:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{part.name}"'
        if part.filename:
            head += f'; filename="{quote(part.filename)}"'
            if part.media_type and _MEDIA_TYPE.fullmatch(part.media_type):
                head += f"\r\nContent-Type: {part.media_type}"
        pieces += [head.encode(), b"\r\n\r\n", part.content, b"\r\n"]
    return b"".join([*pieces, f"--{boundary}--\r\n".encode()]), f"multipart/form-data; boundary={boundary}"


def _value(parts: list[_Part], name: str) -> str:
    """The value of a text field. Of duplicates it takes the first, as Ollama does."""
    values = (part.content for part in parts if part.name == name and not part.filename)
    return next(values, b"").decode(errors="replace")


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    # vLLM's names
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class _Transcript(msgspec.Struct):
    """A whole transcript, or one event of a stream."""

    type: str = ""
    text: str | None = None
    delta: Any = None
    usage: _Usage | None = None
    error: Any = None


_transcript = msgspec.json.Decoder(_Transcript)


class TranscriptionReply(EventReply):
    def read_event(self, frame: bytes, data: bytes) -> bytes:
        if data == b"[DONE]":
            self.finished = True
        else:
            event = self._read(data)
            self.usage.count_output(event.delta if isinstance(event.delta, str) else "")
            self.finished = event.type == "transcript.text.done" and not self.failure
        return b"" if self.failure else self.rename_in_frame(frame) + b"\n\n"

    def read_plain(self, body: bytes) -> bytes:
        self.usage.count_output(self._read(body).text or "")
        return self.rename_in_object(body)

    def _read(self, data: bytes) -> _Transcript:
        transcript = _transcript.decode(data)
        if transcript.error:
            self.failure = error_text(transcript.error)
        if usage := transcript.usage:
            self.usage.report(
                usage.input_tokens or usage.prompt_tokens, usage.output_tokens or usage.completion_tokens
            )
        return transcript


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
        text = self._read(body).text or ""
        self.usage.count_output(text)
        return text.encode()


class _Transcription(Operation):
    def read(self, body: bytes, content_type: bytes) -> ParsedRequest:
        parts = _read_form(body, content_type)
        if not (model := _value(parts, "model")):
            raise GatewayError(400, "model is required")
        audio = next((part for part in parts if part.name == "file" and part.filename), None)
        if audio is None:
            raise GatewayError(400, "file is required")
        # Weights divide requests by how they open, and here only the audio tells them apart.
        fields = {"input": Raw(encode([{"role": "user", "content": zlib.crc32(audio.content)}]))}
        prompt = b"".join(encode(text) for name in self.prompt_fields if (text := _value(parts, name)))
        stream = _value(parts, "stream").lower() in ("true", "1")
        return _Form(fields, model, stream, prompt, parts, _value(parts, "response_format"))

    def outbound(self, request: ParsedRequest, to: Destination) -> Outbound:
        form, reader = cast(_Form, request), self.reply
        ours = {"model": to.model, "response_format": form.response_format, "stream": "true" * request.stream}
        ours |= {
            field: str(to.options[name]) for name, field in self.option_fields.items() if name in to.options
        }
        if to.protocol == "Ollama" and form.response_format == "text":
            ours["response_format"], reader = "json", _UnwrappedReply
        elif to.protocol == "OpenAI" and form.response_format in _TEXT_FORMATS:
            reader = _TextReply
        parts = [_Part(name, value.encode()) for name, value in ours.items() if value]
        body, content_type = _write_form(
            parts + [part for part in form.parts if part.name.lower() not in ours]
        )
        return Outbound(self.path, body, reader(request, None), content_type)


TRANSCRIPTIONS = _Transcription(
    path="/v1/audio/transcriptions",
    dialect=openai.DIALECT,
    reply=TranscriptionReply,
    prompt_fields=("language", "prompt"),
    option_fields={"temperature": "temperature"},
    needs="audio",
    reaches_api=False,
)
OPERATIONS = (TRANSCRIPTIONS,)
