"""Reading the list of an embedding request. A tiny text would take 20 times its size, so few are read."""

import re

import msgspec
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.wire.slices import concatenated, list_items, slices

# A string or a list of tokens, and what follows it.
_TEXT = re.compile(rb'\s*+(?:"(?:[^"\\]++|\\.)*+"|\[[^"\[\]]*+\])\s*+[,\]]')
_list = msgspec.json.Decoder(list[Raw]).decode


def first_texts(inputs: bytes) -> tuple[list[Raw], bool]:
    """Up to as many of a JSON list's items as a batch may have, and whether those are all."""
    if not inputs.startswith(b"[") or sum(piece.count(b",") for piece in slices(inputs)) < limits.BATCH_TEXTS:
        return [*list_items(_list, inputs)], True
    end = 1
    for _ in range(limits.BATCH_TEXTS):
        if (text := _TEXT.match(inputs, end)) is None:
            break
        end = text.end()
        if inputs[end - 1] == ord("]"):
            return _list(inputs), True
    return _list(concatenated([b"[", memoryview(inputs)[1 : end - 1], b"]"])), False
