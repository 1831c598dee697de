"""Reading JSON in slices gives what msgspec gives for the whole. Slices are tiny here, to end everywhere."""

import json
import random

import msgspec
import pytest

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire import body, slices, usage
from tests.gateway.test_estimates import AWKWARD, plain, written_any_way

SEEDS = range(300)


class Item(msgspec.Struct):
    role: str


def text(rng):
    return "".join(rng.choices([*AWKWARD, "A b", "[{", ',{"role"'], k=rng.randint(0, 6)))


def message(rng, depth=2):
    parts = [message(rng, depth - 1) for _ in range(rng.randint(0, depth))]
    images = {"Images": ["AAAA"] * rng.randint(0, 2)} if rng.random() < 0.2 else {}
    return {"role": text(rng), "content": parts or text(rng)} | images


def messages(rng):
    value = [message(rng) for _ in range(rng.randint(1, 12))]
    write = rng.choice([plain, json.dumps, lambda value: written_any_way(value, rng).strip()])
    return write(value).encode()


def shrink(patch, rng):
    size = rng.randint(6, 80)
    for module in (slices, usage):
        patch.setattr(module, "SLICE_BYTES", size)
        patch.setattr(module, "WHOLE_COPY_BYTES", 2 * size)
    patch.setattr(usage, "abridged", bytes)


def outcome(read):
    try:
        return [*read()]
    except msgspec.DecodeError as error:
        return str(error)


def test_a_list_has_the_same_items_or_the_same_error(monkeypatch):
    decode, calls = msgspec.json.Decoder(list[Item]).decode, []

    def counted(data):
        calls.append(len(data))
        return decode(data)

    for rng in map(random.Random, SEEDS):
        shrink(monkeypatch, rng)
        written = bytearray(messages(rng))
        if rng.random() < 0.4 and written[at := rng.randrange(len(written))] < 128:
            written[at] = rng.choice(b'",[]{}1')
        written = bytes(written)
        assert outcome(lambda: slices.list_items(counted, written)) == outcome(lambda: decode(written))  # noqa: B023
    assert len(calls) > 2 * len(SEEDS)


def test_an_estimate_is_the_same(monkeypatch):
    for rng in map(random.Random, SEEDS):
        prompt = b'%s%s"images":[ "AAAA" , "BB" ]%s' % (
            messages(rng),
            messages(rng),
            plain(text(rng)).encode(),
        )
        whole = usage.estimate_tokens(prompt)
        with monkeypatch.context() as patch:
            shrink(patch, rng)
            assert usage.estimate_tokens(prompt) == whole


def test_nesting_is_the_same(monkeypatch):
    def depth(value):
        if not isinstance(value, list | dict):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    monkeypatch.setattr(body, "SLICE_BYTES", 0)
    for rng in map(random.Random, SEEDS):
        shrink(monkeypatch, rng)
        written = b'{"a":%s}' % messages(rng)
        monkeypatch.setattr(limits, "BODY_NESTING", depth(json.loads(written)))
        assert body.read_fields(written)
        monkeypatch.setattr(limits, "BODY_NESTING", limits.BODY_NESTING - 1)
        with pytest.raises(GatewayError, match="nested deeper"):
            body.read_fields(written)


def test_only_half_pairs_are_replaced(monkeypatch):
    for rng in map(random.Random, SEEDS):
        shrink(monkeypatch, rng)
        value = "".join(rng.choices(["\ud83da", "a\udc0e", "🐎", "\\", "\\ud83d", "b"], k=30))
        repaired = body.without_half_pairs(json.dumps(value).encode())
        assert msgspec.json.decode(repaired) == value.replace("\ud83d", "\ufffd").replace("\udc0e", "\ufffd")


def test_a_word_is_found_across_slices_and_pieces_make_up_the_whole(monkeypatch):
    for rng in map(random.Random, SEEDS):
        shrink(monkeypatch, rng)
        assert slices.contains(b"a" * rng.randrange(99) + b"null" + b"a" * rng.randrange(99), b"null")
        assert not slices.contains(b"nul" * rng.randrange(99), b"null")
        value = {"messages": msgspec.json.decode(messages(rng), type=list[msgspec.Raw]), "a": text(rng)}
        assert b"".join(slices.encode_pieces(value, 2**10)) == msgspec.json.encode(value)
        assert slices.encode_large(value, rng.randrange(2**13)) == msgspec.json.encode(value)
