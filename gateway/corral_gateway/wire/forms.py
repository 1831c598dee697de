"""Requests that are multipart forms.

The form that goes upstream is always written anew. So whatever a client does with duplicates and
headers, the server sees exactly the model that we checked.
"""

import re
import secrets
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from msgspec import Raw
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import encode
from corral_gateway.wire.dialect import Destination, Operation, Outbound, ParsedRequest, Reply

_NAME = re.compile(rb"[\w.\[\]-]+")
_MEDIA_TYPE = re.compile(r"[ -~]+")


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    content: bytes
    filename: bytes | None = None
    media_type: str | None = None


@dataclass(slots=True)
class Form(ParsedRequest):
    parts: list[Part]


def is_form(content_type: bytes) -> bool:
    return parse_options_header(content_type)[0].strip() == b"multipart/form-data"


def read(operation: Operation, body: bytes, content_type: bytes, file_names: Sequence[str]) -> Form:
    """Reads a form, which must have a model, and a file under one of these names."""
    parts = _read_form(body, content_type)
    if not (model := value(parts, "model")):
        raise GatewayError(400, "model is required")
    file = next((part for part in parts if part.name in file_names and part.filename), None)
    if file is None:
        raise GatewayError(400, f"{file_names[0]} is required")
    # Weights divide requests by how they open, and here only the file tells them apart.
    fields = {"input": Raw(encode([{"role": "user", "content": zlib.crc32(file.content)}]))}
    prompt = b"".join(encode(text) for name in operation.prompt_fields if (text := value(parts, name)))
    return Form(fields, model, value(parts, "stream").lower() in ("true", "1"), prompt, parts)


def outbound(operation: Operation, form: Form, to: Destination, reply: Reply, **ours: str) -> Outbound:
    """The form for a server. `ours` replace the client's fields, and an empty one removes its field."""
    ours = {"model": to.model, **ours, "stream": "true" * form.stream}
    ours |= {
        field: str(to.options[name]) for name, field in operation.option_fields.items() if name in to.options
    }
    parts = [Part(name, text.encode()) for name, text in ours.items() if text]
    pieces, content_type = _write_form(parts + [part for part in form.parts if part.name.lower() not in ours])
    return Outbound(operation.path, pieces, reply, content_type)


def _read_form(body: bytes, content_type: bytes) -> list[Part]:
    if not is_form(content_type):
        raise GatewayError(400, "the request body must be multipart/form-data")
    parts: list[Part] = []
    ended: list[bool] = []

    def add(name: bytes | None, content: bytes, filename: bytes | None, media_type: str | None) -> None:
        if len(parts) == limits.BODY_FIELDS:
            raise GatewayError(400, f"the request body has more than {limits.BODY_FIELDS} fields")
        if not name or not _NAME.fullmatch(name):
            raise GatewayError(400, "a form field's name may hold only letters, digits and _ . - [ ]")
        parts.append(Part(name.decode(), content, filename or None, media_type))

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
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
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


def _write_form(parts: list[Part]) -> tuple[list[bytes], str]:
    """Encodes a form, and returns the body's pieces and its content type."""
    boundary, pieces = secrets.token_hex(16), []
    for part in parts:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{part.name}"'
        if part.filename:
            head += f'; filename="{quote(part.filename)}"'
            if part.media_type and _MEDIA_TYPE.fullmatch(part.media_type):
                head += f"\r\nContent-Type: {part.media_type}"
        pieces += [head.encode(), b"\r\n\r\n", part.content, b"\r\n"]
    return [*pieces, f"--{boundary}--\r\n".encode()], f"multipart/form-data; boundary={boundary}"


def value(parts: list[Part], name: str) -> str:
    """The value of a text field. Of duplicates it takes the first, as Ollama does."""
    values = (part.content for part in parts if part.name == name and not part.filename)
    return next(values, b"").decode(errors="replace")
