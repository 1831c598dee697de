"""A JSON request body, read as Ollama reads it, with the values left unparsed.

The body that goes upstream is always written anew from these fields. So whatever a client does with
case and duplicates, the server sees exactly the model that we checked.
"""

import codecs
import itertools
import re
import threading
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire.slices import SLICE_BYTES, concatenated, json_slices, slices, written

T = TypeVar("T")
Fields = dict[str, Any]  # Raw where it is the client's, plain values where we set one

# Go matches a struct's fields without case. Keys that are not here keep their spelling.
_KNOWN = frozenset(
    """model name stream stream_options messages prompt input system suffix instructions images tools format
    options keep_alive think raw template context truncate shift dimensions verbose logprobs top_logprobs
    max_tokens max_completion_tokens max_output_tokens temperature top_p top_k seed stop stop_sequences
    include_usage min_p typical_p repeat_penalty repeat_last_n
    response_format reasoning reasoning_effort tool_choice parallel_tool_calls encoding_format thinking
    output_config text truncation previous_response_id frequency_penalty presence_penalty
    state questions from files adapters source destination""".split()  # noqa: SIM905
)
NULL = Raw(b"null")
_ESCAPE = re.compile(rb"(\\ud[89ab]\w\w\\ud[c-f]\w\w|\\\\)|\\ud[89a-f]\w\w", re.IGNORECASE)
# msgspec's error for a value that has more text after it.
TRAILING_CHARACTERS = re.compile(r"trailing characters \(byte (\d+)\)")
# The escapes that make it hard to tell where a string ends.
ESCAPED_MARK = re.compile(rb'\\[\\"]')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

encode = msgspec.json.Encoder().encode
# Decodes a JSON object one level deep, and leaves its values unparsed.
decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


_fields_left = threading.local()  # a large body is read on a thread


class _Key:
    """A JSON key that is equal only to itself, so that decoding keeps duplicates, in order."""

    __slots__ = ("text",)

    def __init__(self, _: type, text: str) -> None:
        _fields_left.count -= 1
        if _fields_left.count < 0:
            raise GatewayError(400, f"the request body has more than {limits.BODY_FIELDS} fields")
        self.text = text


_decoder = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=_Key)
_number = msgspec.json.Decoder(float | bool)


def read_fields(body: bytes) -> Fields:
    if not body or body.isspace():
        raise GatewayError(400, "missing request body")
    if not body.isascii():
        body = _as_utf8(body)
    if len(body) > SLICE_BYTES or body.count(b"[") + body.count(b"{") > limits.BODY_NESTING:
        _check_nesting(body)
    fields: Fields = {}
    for key, value in _decode(body).items():
        name = key.text
        if name not in _KNOWN and name.casefold() in _KNOWN:
            name = name.casefold()
        if name in fields and value == NULL:
            continue
        if name == "options" and name in fields:
            value = Raw(encode(get_object(fields, name) | get_object({name: value}, name)))
        fields[name] = value
    return fields


def get(fields: Fields, name: str, type_: type[T]) -> T | None:
    """A client's field as a value; None if it is absent or null."""
    raw = fields.get(name, NULL)
    if raw == NULL:
        return None
    try:
        return msgspec.json.decode(raw, type=type_)
    except msgspec.DecodeError as error:
        raise GatewayError(400, f"invalid field '{name}': {error}") from None


def get_object(fields: Fields, name: str) -> Fields:
    return get(fields, name, dict[str, Raw]) or {}


def get_struct(fields: Fields, name: str) -> Fields:
    """A field as an object whose keys Go matches without case, unlike those of `options`."""
    return read_fields(bytes(fields[name])) if get_object(fields, name) else {}


def number(value: Raw | None) -> float | None:
    """A JSON number or boolean as a float. None for anything else, which is left for the server to reject."""
    try:
        return None if value is None else float(_number.decode(value))
    except (ValueError, OverflowError):
        return None


def named_model(fields: Fields) -> str:
    """The model that a request names, in `model` or in the legacy `name`."""
    if model := get(fields, "model", str) or get(fields, "name", str):
        return model
    raise GatewayError(400, "model is required")


def without_half_pairs(json: bytes) -> bytes:
    """The JSON with U+FFFD for each escape that is half a surrogate pair, as Go reads it."""
    pieces = (_ESCAPE.sub(lambda escape: escape[1] or rb"\ufffd", piece) for piece in json_slices(json))
    return written(pieces, len(json))


def _decode(body: bytes) -> dict[_Key, Raw]:
    """Decodes a body as Go does: it takes half a surrogate pair, and ignores what follows the object."""
    while True:
        _fields_left.count = limits.BODY_FIELDS
        try:
            return _decoder.decode(body)
        except msgspec.DecodeError as error:
            if trailing := TRAILING_CHARACTERS.search(str(error)):
                repaired = concatenated([memoryview(body)[: int(trailing[1]) - 1]])
            else:
                repaired = without_half_pairs(body)
            if repaired == body:
                raise GatewayError(400, f"the request body is not a JSON object: {error}") from None
            body = repaired


def _as_utf8(body: bytes) -> bytes:
    """The body with no byte order mark, and with U+FFFD for what is not UTF-8."""
    if body.startswith(codecs.BOM_UTF8):
        body = concatenated([memoryview(body)[len(codecs.BOM_UTF8) :]])
    try:
        for _ in codecs.iterdecode(slices(body), "utf-8"):
            pass
    except UnicodeDecodeError:
        return b"".join(map(str.encode, codecs.iterdecode(slices(body), "utf-8", "replace")))
    return body


def _check_nesting(body: bytes) -> None:
    depth = brackets = 0
    in_string = False
    for piece in json_slices(body):
        if in_string and b'"' not in piece:
            continue
        piece = ESCAPED_MARK.sub(b"", piece)
        # Only quotes and brackets are left, and two quotes side by side change nothing.
        between_quotes = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        steps = b"".join(between_quotes[in_string::2]).translate(_DEPTH_STEP)
        in_string ^= len(between_quotes) % 2 == 0
        brackets += len(steps)
        if brackets > 2 * limits.BODY_CONTAINERS:
            message = f"the request body has more than {limits.BODY_CONTAINERS:,} objects and arrays"
            raise GatewayError(400, message)
        if max(itertools.accumulate(memoryview(steps).cast("b"), initial=depth)) > limits.BODY_NESTING:
            raise GatewayError(400, f"the request body is nested deeper than {limits.BODY_NESTING} levels")
        depth += 2 * steps.count(1) - len(steps)
