"""A request that can be sent again and again, with the check that its reply must pass."""

import struct
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass
from math import isclose
from typing import Literal

import msgspec
from msgspec import Raw

from benchmarks.common.bodies import Prompt, body_of
from benchmarks.common.replies import LAST_WORDS, MARK
from benchmarks.interfaces.inputs import NUMBER, Inputs
from benchmarks.interfaces.upstream import AGENT, DIMENSIONS, Upstream
from benchmarks.relay.client import KEY

Port = Literal["client", "admin", "sidecar"]

_COPIES = {"/v1/responses": 5, "/v1/chat": 2}  # of the answer, in streams that repeat it at their end


@dataclass(frozen=True)
class Call:
    path: str
    check: Callable[[bytes], bool]
    body: bytes = b""  # none in a GET
    port: Port = "client"
    key: str = KEY
    tokens: int = 1  # of the server's stream
    steps: int = 0  # of an agent
    texts: int = 1  # of a batch
    requests: int = 0  # the fewest that must reach the servers


def generation(path: str, model: str, prompt: Prompt, tokens: int = 0) -> Call:
    """Asks for a stream of that many tokens, or with none for a plain reply."""

    def check(reply: bytes) -> bool:
        if tokens:
            return reply.count(MARK) == tokens * _COPIES.get(path, 1) and LAST_WORDS[path] in reply
        return MARK in reply and reply.rstrip().endswith(b"}")

    body = msgspec.json.encode({"model": model, "stream": bool(tokens), **body_of(path, prompt)})
    return Call(path, check, body, tokens=tokens or 1, requests=1)


def agent_run(inputs: Inputs, steps: int) -> Call:
    def check(reply: bytes) -> bool:
        return reply.count(b"degrees in Oslo") == steps and MARK in reply

    body = msgspec.json.encode({"model": AGENT, **body_of("/v1/agent/run", inputs.chat(1000))})
    return Call("/v1/agent/run", check, body, steps=steps, requests=steps + 1)


class _Item(msgspec.Struct):
    embedding: Raw


class _Vectors(msgspec.Struct):
    embeddings: list[Raw] = []
    data: list[_Item] = []


def embedding(path: str, model: str, texts: list[str], upstream: Upstream, in_base64: bool) -> Call:
    """The reply must have a vector for each text, and the right one for the last."""

    def check(reply: bytes) -> bool:
        found = msgspec.json.decode(reply, type=_Vectors)
        vectors = found.embeddings or [item.embedding for item in found.data]
        if len(vectors) != len(texts) + 1:
            return False
        last = msgspec.json.decode(vectors[-1])
        numbers = struct.unpack(f"<{DIMENSIONS}f", b64decode(last)) if in_base64 else last
        pairs = zip(numbers, upstream.vector_of(texts[-1]), strict=True)
        return all(isclose(got, sent, rel_tol=1e-6) for got, sent in pairs)

    encoding = {"encoding_format": "base64"} if in_base64 else {}
    body = msgspec.json.encode({"model": model, "input": [NUMBER, *texts], **encoding})
    return Call(path, check, body, texts=len(texts) + 1, requests=1)


def reading(path: str, word: str, times: int = 1, port: Port = "client", key: str = KEY) -> Call:
    """A GET whose reply must have the word at least that many times."""
    return Call(path, lambda reply: reply.count(word.encode()) >= times, port=port, key=key)
