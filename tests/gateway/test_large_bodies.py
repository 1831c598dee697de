"""A body that is worked on in slices means what it would mean whole, wherever the slices end."""

import base64
import json
import math
import random
import struct
import threading

import pytest
from msgspec import Raw

from corral_gateway import limits
from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.inference.offload import offload
from corral_gateway.inference.routing import opening
from corral_gateway.wire import batches, ollama, openai, operations
from corral_gateway.wire.body import encode, read_fields
from corral_gateway.wire.dialect import Destination
from corral_gateway.wire.slices import SLICE_BYTES, WHOLE_COPY_BYTES, encode_large
from corral_gateway.wire.usage import estimate_tokens

RNG = random.Random(0)
IMAGE = base64.b64encode(b"\x89PNG" + RNG.randbytes(WHOLE_COPY_BYTES)).decode()
VECTORS = [[RNG.choice([-1, 1]) / 16 for _ in range(256)] for _ in range(80)]  # each of length 1
AWKWARD = '\\\\"[{\\"\n牛🐎]\\'


def outbound(operation, protocol, **fields):
    request = operation.read(encode({"model": "alias"} | fields), b"")
    return operations.outbound(operation, request, Destination("real", protocol, {}, None, "medium"))


def served(protocol, vectors=VECTORS):
    if protocol == "Ollama":
        return json.dumps({"model": "real", "embeddings": vectors, "prompt_eval_count": 7}).encode()
    data = [{"embedding": vector, "index": index} for index, vector in enumerate(vectors)]
    return json.dumps({"data": data, "model": "real", "usage": {"prompt_tokens": 7}}).encode()


def vectors_in(reply):
    return reply.get("embeddings") or [entry["embedding"] for entry in reply["data"]]


@pytest.mark.parametrize("ascii_only", [True, False])
def test_a_slice_may_end_inside_any_character_or_escape(ascii_only):
    for length in range(3 * SLICE_BYTES - 50, 3 * SLICE_BYTES + 1):
        text = "a" * length + AWKWARD + "b" * 2 * SLICE_BYTES
        written = json.dumps(text, ensure_ascii=ascii_only).encode()
        assert estimate_tokens(written) == math.ceil((len(text.encode()) + 2) / 4)
        deepest = b"[" * (limits.BODY_NESTING - 1) + written + b"]" * (limits.BODY_NESTING - 1)
        assert bytes(read_fields(b'{"a":%s,"b":%s}' % (written, deepest))["a"]) == written
        with pytest.raises(GatewayError, match="nested deeper"):
            read_fields(b'{"a":%s,"b":[%s]}' % (written, deepest))


def test_text_that_is_all_escapes_has_its_exact_size():
    text = AWKWARD * 20_000
    assert estimate_tokens(json.dumps(text).encode()) == math.ceil((len(text.encode()) + 2) / 4)


def test_what_is_not_utf8_is_replaced_in_any_slice():
    text = "牛".encode() * SLICE_BYTES + b"\xe7\x89"
    assert bytes(read_fields(b'{"a":"%s"}' % text)["a"]).decode() == f'"{text.decode(errors="replace")}"'


def test_json_is_the_same_when_written_in_slices():
    value = {"a": [Raw(encode(IMAGE)), {}, [], (1, None)], 'b"': {"c": 0.5, "d": "牛"}}
    assert encode_large(value, len(IMAGE)) == encode(value)


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
@pytest.mark.parametrize("operation", [ollama.CHAT, openai.CHAT], ids=["api", "v1"])
def test_a_large_image_arrives_whole_and_counts_as_a_small_one(operation, protocol):
    def messages(image):
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        fields = {"content": "What?", "images": [image]} if operation is ollama.CHAT else {"content": [part]}
        return [{"role": "user", "name": None} | fields]

    [sent] = json.loads(outbound(operation, protocol, messages=messages(IMAGE)).body)["messages"]
    image = sent["images"][0] if protocol == "Ollama" else sent["content"][0]["image_url"]["url"]
    assert image.removeprefix("data:image/png;base64,") == IMAGE
    assert estimate_tokens(encode(messages(IMAGE))) == estimate_tokens(encode(messages("AAAA")))


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
@pytest.mark.parametrize("operation", [ollama.EMBED, openai.EMBEDDINGS], ids=["api", "v1"])
def test_many_vectors_arrive_whole_under_the_clients_name(operation, protocol):
    def reader():
        return outbound(operation, protocol, input=["a"] * len(VECTORS)).reply

    reply = reader()
    answer = json.loads(reply.plain(served(protocol)))
    assert (vectors_in(answer), answer["model"], reply.usage.prompt) == (VECTORS, "alias", 7)
    with pytest.raises(UpstreamError, match="malformed"):
        reader().plain(served(protocol)[:-2000])


def test_many_vectors_are_still_packed_cut_and_normalised():
    texts = ["a"] * len(VECTORS)
    reply = outbound(openai.EMBEDDINGS, "Ollama", input=texts, encoding_format="base64").reply
    packed = vectors_in(json.loads(reply.plain(served("Ollama"))))
    assert [[*struct.unpack("<256f", base64.b64decode(each))] for each in packed] == VECTORS
    reply = outbound(ollama.EMBED, "OpenAI", input=texts, dimensions=64).reply
    cut = vectors_in(json.loads(reply.plain(served("OpenAI"))))
    assert cut == [[2 * number for number in vector[:64]] for vector in VECTORS]


@pytest.mark.parametrize(("operation", "protocol"), [(ollama.EMBED, "Ollama"), (openai.EMBEDDINGS, "OpenAI")])
def test_large_parts_are_joined_in_order(operation, protocol):
    parts = [batches.read_part(operation, served(protocol, each), 80) for each in (VECTORS, VECTORS[::-1])]
    assert vectors_in(json.loads(batches.joined(operation, parts, 1.0))) == VECTORS + VECTORS[::-1]


async def test_only_large_work_leaves_the_loop_and_its_refusal_comes_back():
    assert await offload(1000, threading.get_ident) == threading.get_ident()
    assert await offload(limits.MIB, threading.get_ident) != threading.get_ident()
    with pytest.raises(GatewayError, match="not a JSON object"):
        await offload(limits.MIB, read_fields, b"[]")


@pytest.mark.parametrize("row", ["1234567,", "ab 12 cd ef gh\n", "no digits", "\u7777"])
def test_a_long_prompt_has_about_the_digits_of_a_short_one(row):
    def context_tokens(times):
        body = json.dumps({"model": "m", "prompt": row * times}).encode()
        return ollama.GENERATE.read(body, b"").context_tokens

    assert context_tokens(100_000) == pytest.approx(100 * context_tokens(1000), rel=0.03)


@pytest.mark.parametrize("size", [10, WHOLE_COPY_BYTES])
def test_a_conversation_of_any_size_keeps_its_opening_from_turn_to_turn(size):
    def opening_of(*contents):
        messages = [{"role": "user", "content": content} for content in contents]
        return opening(ollama.CHAT.read(encode({"model": "m", "messages": messages}), b""))

    text = "a" * size
    first = opening_of([{"type": "text", "text": text, "cache_control": {}}])
    assert first == opening_of(text, "And then?") != opening_of(text + "b")
    assert len(first) < 100
