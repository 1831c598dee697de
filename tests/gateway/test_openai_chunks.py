"""The reader of OpenAI's chunks, which relaying and translating share."""

import pytest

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
