"""Translating Ollama's requests for an OpenAI-style server, and its replies back."""

from corral_gateway.wire import ollama
from corral_gateway.wire.dialect import Destination, Operation, Outbound, ParsedRequest
from corral_gateway.wire.translate import embeddings, requests

_TRANSLATORS = {
    ollama.CHAT.path: requests.chat,
    ollama.GENERATE.path: requests.generate,
    ollama.EMBED.path: embeddings.embed,
    ollama.EMBEDDINGS.path: embeddings.legacy_embed,
}


def outbound(operation: Operation, request: ParsedRequest, to: Destination) -> Outbound | bytes:
    return _TRANSLATORS[operation.path](request, to)
