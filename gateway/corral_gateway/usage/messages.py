"""The sealed calls of a gateway to the one that keeps its ledger, and their replies. Pure.

Both are JSON, which can carry any text. A reply is its head and then its items, a line for each few of them.
"""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from corral_gateway.usage.records import Batch, Query, Reading
from corral_pool.sealing import Seal

PATH = "/corral/ledger"
ITEMS_AT_ONCE = 1000  # the JSON coder keeps the interpreter's lock from the event loop


class Call(Struct, frozen=True, omit_defaults=True):
    """An exchange, a query, or the question for the last uses."""

    sent_at: float
    batch: Batch | None = None
    query: Query | None = None
    last_uses: bool = False


class Head(Struct, frozen=True, omit_defaults=True):
    status: int = 200
    error: str = ""
    reading: Reading = Reading()  # its totals are the reply's items


def seal_call(seal: Seal, challenge: str, call: Call) -> bytes:
    return seal.seal_ledger_call(encode(call), challenge)


def open_call(seal: Seal, challenge: str, sealed: bytes) -> Call:
    return msgspec.convert(json.loads(seal.open_ledger_call(sealed, challenge)), Call)


def seal_reply(seal: Seal, challenge: str, head: Head, items: Sequence[object]) -> bytes:
    parts = (items[start : start + ITEMS_AT_ONCE] for start in range(0, len(items), ITEMS_AT_ONCE))
    return seal.seal_ledger_reply(b"\n".join(map(encode, [head, *parts])), challenge)


def open_reply(seal: Seal, challenge: str, sealed: bytes, kind: Any) -> tuple[Head, list[Any]]:
    """`kind` is the type of a list of its items."""
    head, *parts = seal.open_ledger_reply(sealed, challenge).split(b"\n")
    items = [item for part in parts for item in msgspec.convert(json.loads(part), kind)]
    return msgspec.convert(json.loads(head), Head), items


def encode(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()
