"""Reading a large reply of embeddings without its numbers, which are most of it and only pass through."""

import itertools
import re
import secrets
from collections.abc import Callable, Mapping

from msgspec import Raw

from corral_gateway.wire.slices import SLICE_BYTES, Buffer, concatenated

_SHORTEST_VECTOR = 256  # bytes; a shorter one is parsed faster than it is set aside
# A list of one number, which starts with digits that no server can know.
_PLACEHOLDER = b"[%d%%d]" % (10**18 + secrets.randbelow(10**18))
_numbers = itertools.count()  # no two are the same, so the parts of a batch can be joined
_PLACEHOLDERS = re.compile(b"(%s)" % re.escape(_PLACEHOLDER).replace(b"%d", rb"\d+"))


class Envelope:
    """A reply whose `json` has a placeholder for each long list of numbers."""

    __slots__ = ("json", "vectors")

    def __init__(self, body: bytes) -> None:
        self.vectors: dict[bytes, Raw] = {}
        self.json = body
        if len(body) < SLICE_BYTES:
            return
        view, parts, copied, searched = memoryview(body), list[Buffer](), 0, 0
        while end := body.find(b"]", searched) + 1:
            start = body.rfind(b"[", searched, end)
            if start >= 0 and end - start >= _SHORTEST_VECTOR and body.find(b'"', start, end) < 0:
                placeholder = _PLACEHOLDER % next(_numbers)
                self.vectors[placeholder] = Raw(view[start:end])
                parts += view[copied:start], placeholder
                copied = end
            searched = end
        if parts:
            self.json = concatenated([*parts, view[copied:]])

    def original(self, value: Raw) -> Raw:
        """A value in `json`, as the server wrote it."""
        return self.vectors.get(written := bytes(value)) or Raw(filled(written, self.vectors))


def filled(json: bytes, vectors: Mapping[bytes, Raw]) -> bytes:
    """JSON that was made from envelopes, with their vectors in place of the placeholders."""
    if not vectors:
        return json
    parts = _PLACEHOLDERS.split(json)
    parts[1::2] = [vectors.get(placeholder, placeholder) for placeholder in parts[1::2]]
    return concatenated(parts)


def around_vectors(body: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
    """What `rewrite` makes of a reply, if it has no need of the numbers."""
    envelope = Envelope(body)
    out = rewrite(envelope.json)
    return body if out is envelope.json else filled(out, envelope.vectors)
