"""Working on a large body a slice at a time.

A call into C holds the interpreter until it returns, so one that took a whole body would stall every stream.
"""

import io
import itertools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

Buffer = bytes | memoryview | Raw

SLICE_BYTES = 2**16
# Below this, a copy in one call takes about 2 ms at most.
WHOLE_COPY_BYTES = 2**22
# Stands for one slice in an abridged text. A client cannot know it, and `lower` does not change it.
OMISSION = secrets.token_hex(12).encode()
_NOT_IN_BASE64 = b'"\\, \n\r\t'
_ESCAPE_BYTES = 6

_encode = msgspec.json.Encoder().encode


def slices(data: Buffer) -> Iterable[bytes]:
    view = memoryview(data)
    return (bytes(view[start : start + SLICE_BYTES]) for start in range(0, len(view), SLICE_BYTES))


def abridged(json: Buffer) -> bytes:
    """The JSON with `OMISSION` for each slice that is only the middle of a long word, such as base64."""
    if len(json) < 2 * SLICE_BYTES:
        return bytes(json)
    kept, before = [], b"\\"
    for piece in slices(json):
        is_kept = b"\\" in before or len(piece) < SLICE_BYTES or any(c in piece for c in _NOT_IN_BASE64)
        kept.append(piece if is_kept or not piece.isascii() else OMISSION)
        before = piece[-_ESCAPE_BYTES:]
    return b"".join(kept) if OMISSION in kept or type(json) is not bytes else json


def concatenated(parts: Sequence[Buffer]) -> bytes:
    if sum(map(len, parts)) < WHOLE_COPY_BYTES:
        return b"".join(parts)
    return _written(parts)


def encode_large(value: object, size: int) -> bytes:
    """The JSON of a value whose Raw parts have about `size` bytes."""
    return _encode(value) if size < WHOLE_COPY_BYTES else _written(_json_parts(value))


def encode_pieces(value: object, size: int) -> list[bytes | memoryview]:
    """The same JSON in pieces, of which the large ones are not copies."""
    if size < WHOLE_COPY_BYTES:
        return [_encode(value)]
    pieces: list[bytes | memoryview] = []
    for is_large, parts in itertools.groupby(_json_parts(value), lambda part: len(part) > SLICE_BYTES):
        run = [*parts]
        pieces += map(memoryview, run) if is_large else [_written(run)]
    return pieces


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


def _written(parts: Iterable[Buffer]) -> bytes:
    out = io.BytesIO()  # which gives its content away without a copy
    for part in parts:
        if len(part) <= SLICE_BYTES:
            out.write(part)
        else:
            view = memoryview(part)
            for start in range(0, len(view), SLICE_BYTES):
                out.write(view[start : start + SLICE_BYTES])
    return out.getvalue()
