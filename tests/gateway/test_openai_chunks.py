"""The reader of OpenAI's chunks, which relaying and translating share."""

import json
import random
import re

import pytest

from corral_gateway.wire import openai_chunks
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.openai import OpenAIReply
from corral_gateway.wire.translation.clients.ollama_reply import ChatWriter
from corral_gateway.wire.translation.servers.openai_reply import CompletionReply

REQUEST = ParsedRequest({}, "m", True, b"")


@pytest.mark.parametrize(
    "chunk",
    [
        b'{"choices":[{"delta":{"content":[{"type":"text","text":"Hi"}]}}]}',
        b'{"choices":[{"delta":{"refusal":{"why":"no"}}}]}',
        b'{"choices":[{"delta":{"tool_calls":[{"index":"0","function":{"arguments":{"a":1}}},7]}}]}',
        b'{"choices":[{"text":"Hi","logprobs":{"content":[{"token":"\xe7\x89","logprob":-1e999}]}}]}',
        b'{"choices":[{"text":"Hi","logprobs":[],"finish_reason":{"type":"stop"}}]}',
        b'{"choices":[],"timings":{"prompt_ms":-1}}',
    ],
)
def test_a_relayed_chunk_does_not_fail_on_what_only_translation_reads(chunk):
    reply, frame = OpenAIReply(REQUEST, "m"), b"data: %s\n\n" % chunk
    assert (reply.feed(frame), reply.failure) == (frame, None)


@pytest.mark.parametrize(
    "reader", [lambda: OpenAIReply(REQUEST, "m"), lambda: CompletionReply(REQUEST, ChatWriter("m"))]
)
@pytest.mark.parametrize(
    ("delta", "tokens"),
    [
        (b'{"role":"assistant","content":"","refusal":null,"tool_calls":null}', 0),
        (b'{"content":"Hi"}', 1),
        (b'{"refusal":"No"}', 1),
        (b'{"reasoning":"%s","content":"%s"}' % (b"a" * 40, b"b" * 40), 20),
        (b'{"tool_calls":[{"index":0,"type":"function","function":{"arguments":"{"}}]}', 1),
    ],
)
def test_relaying_and_translating_count_alike(reader, delta, tokens):
    reply = reader()
    reply.feed(b'data: {"choices":[{"delta":%s}]}\n\n' % delta)
    assert (reply.usage.estimated_completion, reply.failure) == (tokens, None)


SHAPES = [
    b'data: {"id":"1","model":"real","choices":[{"delta":{"content":%s},"finish_reason":null}]}',
    b'data: {"choices": [{"delta": {"content": %s}}], "model": "real"}',
    b'data:{"choices":[{"delta":\ndata: {"content":%s}}]}',
    # In these, the first `content` is not the text.
    b'data: {"other":{"content":%s},"choices":[{"delta":{"content":"a"}}]}',
    b'data: {"choices":[{"delta":{"content":%s,"content":"a"}}]}',
    b'data: {"choices":[{"delta":{"\\"content":%s,"content":"a"}}]}',
]
TEXTS = [json.dumps(text).encode() for text in ("a", "a.", "牛", '"\n\\', "long " * 9)] + ['"牛"'.encode()]
ODD = [
    *(b'""', b"null", b"7", b"", b'"a', b'"\xff"', b'"\\ud800"', b'\n"a"', b' "a" ', b'"a""b"'),
    *(b'"a","reasoning":"b"', b'"a"}}],"error":"no room","x":[{"y":{"z":"a"', b'[{"text":"a"}]'),
]


@pytest.mark.parametrize(
    "reader", [lambda: OpenAIReply(REQUEST, None), lambda: CompletionReply(REQUEST, ChatWriter("m"))]
)
def test_chunks_that_differ_only_in_their_text_are_read_as_if_each_were_parsed(reader, monkeypatch):
    def read(stream):
        reply = reader()
        out = re.sub(rb'"created_at":"[^"]+"', b"", reply.feed(stream))
        kept = [getattr(reply.transcript, name) for name in reply.transcript.__slots__]
        return out, kept, reply.usage.pieces, reply.usage.estimated_completion, reply.failure, reply.finished

    dice, streams = random.Random(0), []
    for _ in range(400):
        shapes = [shape for shape in dice.choices(SHAPES, k=2) for _ in range(6)]
        frames = [shape % dice.choice(ODD if dice.random() < 0.15 else TEXTS) for shape in shapes]
        streams.append(b"\n\n".join([*frames, b"data: [DONE]", b""]))
    with_pattern = [*map(read, streams)]
    monkeypatch.setattr(openai_chunks, "_PATTERN_TRIES", 0)
    assert with_pattern == [*map(read, streams)]
    assert {result[-2] for result in with_pattern} >= {None, "no room", "it sent a malformed stream"}
