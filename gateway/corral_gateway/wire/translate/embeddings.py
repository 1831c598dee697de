"""Translating /api/embed and /api/embeddings to a server's /v1/embeddings."""

import math
from typing import Any

import msgspec

from corral_gateway.errors import GatewayError
from corral_gateway.wire import openai
from corral_gateway.wire.body import Fields, encode, get
from corral_gateway.wire.dialect import Destination, Outbound, ParsedRequest, Reply, error_text
from corral_gateway.wire.openai_chunks import TokenCounts

Vector = list[float]


class _Embedding(msgspec.Struct):
    embedding: Vector
    index: int = 0


class _Embeddings(msgspec.Struct):
    data: list[_Embedding] = []
    usage: TokenCounts | None = None
    error: Any = None


_embeddings = msgspec.json.Decoder(_Embeddings)


def embed(request: ParsedRequest, to: Destination) -> Outbound | bytes:
    given = get(request.fields, "input", object)
    if given in (None, "", []):
        return encode({"model": request.model, "embeddings": []})
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise GatewayError(400, "invalid input type")
    return _request(to, texts, _EmbedReply(request, len(texts)))


def legacy_embed(request: ParsedRequest, to: Destination) -> Outbound | bytes:
    prompt = get(request.fields, "prompt", str)
    return _request(to, [prompt], _LegacyReply(request, 1)) if prompt else encode({"embedding": []})


def _request(to: Destination, texts: list[str], reply: Reply) -> Outbound:
    body = {"model": to.model, "input": texts, "encoding_format": "float"}
    return Outbound(openai.EMBEDDINGS.path, encode(body), reply)


class _Vectors(Reply):
    def __init__(self, request: ParsedRequest, inputs: int) -> None:
        super().__init__(request, None)
        self._inputs = inputs

    def read_frame(self, frame: bytes) -> bytes:
        raise ValueError("embeddings never stream")

    def _vectors(self, body: bytes) -> list[Vector]:
        reply = _embeddings.decode(body)
        if reply.error is not None:
            self.failure = error_text(reply.error)
        elif len(reply.data) != self._inputs:
            self.failure = f"it sent {len(reply.data)} vectors for {self._inputs} inputs"
        if reply.usage and reply.usage.prompt_tokens:
            self.usage.prompt = reply.usage.prompt_tokens
        return [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]


class _EmbedReply(_Vectors):
    def __init__(self, request: ParsedRequest, inputs: int) -> None:
        super().__init__(request, inputs)
        # The vectors are cut here, as Ollama cuts them: llama.cpp ignores `dimensions`.
        self._dimensions = max(get(request.fields, "dimensions", int) or 0, 0) or None

    def read_plain(self, body: bytes) -> bytes:
        vectors = [_unit(vector[: self._dimensions]) for vector in self._vectors(body)]
        answer: Fields = {"model": self._model, "embeddings": vectors}
        if self.usage.prompt is not None:
            answer["prompt_eval_count"] = self.usage.prompt
        return encode(answer)


class _LegacyReply(_Vectors):
    def read_plain(self, body: bytes) -> bytes:
        return encode({"embedding": next(iter(self._vectors(body)), [])})


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector)
    if length == 0 or math.isclose(length, 1, abs_tol=1e-6):
        return vector
    return [value / length for value in vector]
