"""Working on a large body a slice at a time.

A call into C holds the interpreter until it returns, so one that took a whole body would stall every stream.
"""

import io
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Buffer = bytes | memoryview | Raw

SLICE_BYTES = 2**16
# Below this, a copy in one call takes about 2 ms at most.
WHOLE_COPY_BYTES = 2**22
# Stands for one slice in an abridged text. A client cannot know it, and `lower` does not change it.
OMISSION = secrets.token_hex(12).encode()
_NOT_IN_BASE64 = b'"\\, \n\r\t'
_ESCAPE_BYTES = 6
_ESCAPE = re.compile(rb"\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u\w{4}|\\.", re.IGNORECASE)
_FIRST_KEY = re.compile(rb'\[\s{0,99}(\{\s{0,99}"\w{1,99}")')
_MOST_GUESSES = 16  # at the end of one sublist; after those, the rest of the list is decoded in one call

_encode = msgspec.json.Encoder().encode


def slices(data: Buffer) -> Iterable[bytes]:
    view = memoryview(data)
    return (bytes(view[start : start + SLICE_BYTES]) for start in range(0, len(view), SLICE_BYTES))


def json_slices(json: Buffer) -> Iterator[bytes]:
    """Slices that cut no escape, and no surrogate pair."""
    view, start = memoryview(json), 0
    while piece := bytes(view[start : start + SLICE_BYTES]):
        if (last := piece.rfind(b"\\", -_ESCAPE_BYTES)) >= 0:
            is_escaped = (last - len(piece[:last].rstrip(b"\\"))) % 2
            if not is_escaped and (escape := _ESCAPE.match(view, start + last)):
                piece += view[start + len(piece) : escape.end()]
        yield piece
        start += len(piece)


def contains(data: bytes, word: bytes) -> bool:
    if len(data) <= SLICE_BYTES:
        return word in data
    starts = range(0, len(data), SLICE_BYTES)
    return any(data.find(word, start, start + SLICE_BYTES + len(word)) >= 0 for start in starts)


def list_items(decode: Callable[[Buffer], list[T]], json: Buffer) -> Iterable[T]:
    """The items of `decode(json)`. A long list of objects is decoded a sublist at a time."""
    if len(json) < WHOLE_COPY_BYTES:
        return decode(json)
    if (first := _FIRST_KEY.match(json)) is None:
        # msgspec would unescape all of a string, only to say that it is no list.
        return decode(b'""' if memoryview(json)[0] == ord('"') else json)
    separator = re.compile(rb",\s{0,99}" + re.escape(first[1]))
    return _by_sublists(decode, memoryview(json), separator)


def _by_sublists(
    decode: Callable[[Buffer], list[T]], json: memoryview, separator: re.Pattern[bytes]
) -> Iterator[T]:
    """`separator` finds a comma before an object that begins like the first item.

    That is only a guess at an item's end, as an inner list can match too. It is right if the sublist decodes.
    """
    start, count = 1, 0
    while len(json) - start > 4 * SLICE_BYTES:
        guesses = separator.finditer(json, start + SLICE_BYTES, start + 4 * SLICE_BYTES)
        for guess in itertools.islice(guesses, _MOST_GUESSES):
            try:
                items = decode(b"[%s]" % json[start : guess.start()])
                break
            except msgspec.DecodeError:
                continue
        else:
            break
        yield from items
        start, count = guess.start() + 1, count + len(items)
    try:
        items = decode(concatenated([b"[", json[start:]]) if count else json)
    except msgspec.DecodeError:
        if count:
            decode(json)  # for an error that has the item's place in the whole list
        raise
    yield from items


def abridged(json: Buffer) -> bytes:
    """The JSON with `OMISSION` for each slice that is only the middle of a long word, such as base64."""
    if len(json) < 2 * SLICE_BYTES:
        return bytes(json)
    kept: list[Buffer] = []
    view, before = memoryview(json), b"\\"
    for start, piece in zip(itertools.count(0, SLICE_BYTES), slices(json)):
        is_kept = b"\\" in before or len(piece) < SLICE_BYTES or any(c in piece for c in _NOT_IN_BASE64)
        kept.append(view[start : start + SLICE_BYTES] if is_kept or not piece.isascii() else OMISSION)
        before = piece[-_ESCAPE_BYTES:]
    return concatenated(kept) if OMISSION in kept or type(json) is not bytes else json


def concatenated(parts: Sequence[Buffer]) -> bytes:
    size = sum(map(len, parts))
    return b"".join(parts) if size < WHOLE_COPY_BYTES else written(parts, size)


def encode_large(value: object, size: int) -> bytes:
    """The JSON of a value whose Raw parts have about `size` bytes."""
    return _encode(value) if size < WHOLE_COPY_BYTES else written(_json_parts(value), size)


def encode_pieces(value: object, size: int) -> list[bytes | memoryview]:
    """The same JSON in pieces, of which the large ones are not copies."""
    if size < WHOLE_COPY_BYTES:
        return [_encode(value)]
    pieces: list[bytes | memoryview] = []
    small = bytearray()
    for part in _json_parts(value):
        if small and len(small) + len(part) > SLICE_BYTES:
            pieces.append(bytes(small))
            small.clear()
        if len(part) > SLICE_BYTES:
            pieces.append(memoryview(part))
        else:
            small += part
    return [*pieces, bytes(small)] if small else pieces


def _json_parts(value: Any) -> Iterator[Buffer]:
    if isinstance(value, dict) and value:
        before = b"{"
        for name, item in value.items():
            yield b"%s%s:" % (before, _encode(name))
            yield from _json_parts(item)
            before = b","
        yield b"}"
    elif isinstance(value, list) and value:
        before = b"["
        for item in value:
            yield before
            yield from _json_parts(item)
            before = b","
        yield b"]"
    else:
        yield value if isinstance(value, Raw) else _encode(value)


def written(parts: Iterable[Buffer], size: int) -> bytes:
    """The parts in a row, which have about `size` bytes. Only one of them need exist at a time."""
    out = io.BytesIO(bytes(size))  # which gives its content away without a copy, but would copy it to grow
    for part in parts:
        if len(part) <= SLICE_BYTES:
            out.write(part)
        else:
            view = memoryview(part)
            for start in range(0, len(view), SLICE_BYTES):
                out.write(view[start : start + SLICE_BYTES])
    out.truncate()
    return out.getvalue()
