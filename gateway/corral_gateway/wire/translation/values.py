"""Reading and writing the values that several dialects share. Bad input gets a 400 that names its field."""

import json
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec import Raw, inspect

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import NULL, Fields, decode_object, encode, get, without_half_pairs
from corral_gateway.wire.slices import WHOLE_COPY_BYTES, Buffer, concatenated, encode_large, list_items
from corral_gateway.wire.translation.canonical import NO_TEXT, Text

T = TypeVar("T")

_QUOTE, _BRACKET, _BRACE = b'"[{'
_DATA_URL = re.compile(rb'"data:(image\\?/(jpe?g|png|webp|gif))?;base64,')
_MOST_LOGPROBS = 20

decode_list = msgspec.json.Decoder(list[Raw]).decode
decode_vector = msgspec.json.Decoder(tuple[float, ...]).decode
_with_every_digit = msgspec.json.Decoder(float_hook=Raw)
decode_text = msgspec.json.Decoder(str).decode


class Shape(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """An object in a request. Other keys are allowed: they only send `Reader` the slow way."""


class Reader(Generic[T]):
    """Reads shapes as Go reads structs: keys in any case, null for absent, and other keys ignored."""

    def __init__(self, type_: type[T]) -> None:
        self._decode = msgspec.json.Decoder(type_).decode
        self._type = inspect.type_info(type_)
        self._empty = b"[]" if isinstance(self._type, inspect.ListType) else b"{}"

    def __call__(self, value: Raw | None, field: str) -> T:
        given = self._empty if not value or value == NULL else value
        try:
            try:
                return self._decode(given) if len(given) < WHOLE_COPY_BYTES else self._decode_large(given)
            except msgspec.ValidationError:
                return self._decode_large(encode_large(_tidied(Raw(given), self._type), len(given)))
        except msgspec.ValidationError as error:
            raise invalid(field, str(error)) from None

    def _decode_large(self, json: Buffer) -> T:
        decode: Any = self._decode
        return cast(T, [*list_items(decode, json)] if self._empty == b"[]" else decode(json))


def _tidied(value: Raw, type_: inspect.Type) -> Any:
    """The value with only the keys that its shapes have, as those spell them."""
    if isinstance(type_, inspect.ListType) and is_list(value):
        return [_tidied(item, type_.item_type) for item in list_items(decode_list, value)]
    if isinstance(type_, inspect.StructType) and is_object(value):
        given = {key.casefold(): item for key, item in decode_object(value).items() if item != NULL}
        return {f.name: _tidied(given[f.name], f.type) for f in type_.fields if f.name in given}
    return value


def invalid(field: str, why: str) -> GatewayError:
    return GatewayError(400, f"invalid field '{field}': {why}")


def is_text(value: Raw | None) -> bool:
    return memoryview(value)[0] == _QUOTE if value else False


def is_list(value: Raw | None) -> bool:
    return memoryview(value)[0] == _BRACKET if value else False


def is_object(value: Raw | None) -> bool:
    return memoryview(value)[0] == _BRACE if value else False


def text(value: Raw | None, field: str) -> Text:
    """A string, which is empty if it is absent or null."""
    if not value or value == NULL:
        return NO_TEXT
    if memoryview(value)[0] != _QUOTE:
        raise invalid(field, "expected a string")
    return value


def as_text(string: str) -> Text:
    return Raw(encode(string))


def joined(texts: Sequence[Text], between: bytes = b"") -> Text:
    """The texts as one. `between` is written as in JSON."""
    if len(texts) == 1:
        return texts[0]
    return Raw(b'"%s"' % between.join([memoryview(part)[1:-1] for part in texts]))


def paragraphs(texts: Iterable[Text]) -> Text:
    """The texts that are not empty, with a blank line between them."""
    return joined([part for part in texts if part != NO_TEXT], rb"\n\n")


def repeated_name(name: str, field: str) -> str:
    if len(name) > limits.REPEATED_NAME_CHARACTERS:
        raise invalid(field, f"it is longer than {limits.REPEATED_NAME_CHARACTERS} characters")
    return name


def json_object(value: Raw | None, field: str) -> Raw | None:
    if not value or value == NULL:
        return None
    if not is_object(value):
        raise invalid(field, "expected an object")
    return value


def parse_arguments(written: str) -> Raw:
    """A tool call's arguments, on one line and without needless escapes, which a model would read.

    Raises ValueError if they are not an object.
    """
    try:
        try:
            parsed = _with_every_digit.decode(written.strip() or "{}")
        except msgspec.DecodeError:  # some models leave a line break inside a string unescaped
            parsed = json.loads(without_half_pairs(written.encode()), strict=False, parse_float=Raw)
        if not isinstance(parsed, dict | None):
            raise ValueError("not an object")
        return Raw(encode(parsed or {}))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def arguments(value: Raw, field: str) -> Raw:
    """The arguments of a call in a client's history, which are an object or a string that holds one."""
    try:
        return parse_arguments(decode_text(value) if is_text(value) else str(value, "utf-8"))
    except ValueError:
        raise invalid(field, "invalid tool call arguments: expected a JSON object") from None


def image_in_url(url: Raw, field: str) -> Text:
    """The base64 of a data URL. No other URL is fetched, by Corral or by a server."""
    view = memoryview(text(url, field))
    if found := _DATA_URL.match(view):
        return Raw(concatenated([b'"', view[found.end() :]]))
    if bytes(view[:5]) == b'"http':
        raise invalid(field, "image URLs are not supported; send the image as a base64 data URL")
    raise invalid(field, "invalid image input: expected a base64 data URL of a PNG, JPEG, GIF or WebP")


def options(
    fields: Fields, numbers: Iterable[tuple[str, str, type]], defaults: Mapping[str, float]
) -> Fields:
    """The sampling options. `numbers` has each one's field, its name in Ollama, and its type."""
    found: Fields = dict(defaults)
    for field, name, type_ in numbers:
        if field in fields and (value := get(fields, field, type_)) is not None:
            found[name] = value
    return found


def stop_option(fields: Fields, field: str) -> Fields:
    if (value := fields.get(field)) is None:
        return {}
    stops = [decode_text(value)] if is_text(value) else get(fields, field, list[str | None]) or []
    return {"stop": kept} if (kept := [stop for stop in stops if stop]) else {}


def alternatives(fields: Fields, field: str = "top_logprobs") -> int:
    """How many of the likeliest tokens to give with each logprob."""
    count = get(fields, field, int) or 0
    if not 0 <= count <= _MOST_LOGPROBS:
        raise GatewayError(400, f"{field} must be between 0 and {_MOST_LOGPROBS}")
    return count


def top_logprobs(fields: Fields) -> int | None:
    """The number of alternatives if `logprobs` is true, and else None."""
    if "logprobs" not in fields and "top_logprobs" not in fields:
        return None
    count = alternatives(fields)
    return count if get(fields, "logprobs", bool) else None


def think_of(effort: str | None) -> bool | str | None:
    """OpenAI's reasoning effort as a value of `think`."""
    return False if effort == "none" else effort or None


def embedding_inputs(value: Raw) -> list[Text]:
    inputs = decode_list(value) if is_list(value) else [value]
    if not all(map(is_text, inputs)):
        raise GatewayError(400, "invalid input type: 'input' must be a string or a list of strings")
    return inputs


def new_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


def present(**fields: object) -> Fields:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def reported(**fields: object) -> Fields:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}
