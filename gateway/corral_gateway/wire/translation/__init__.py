"""Running a request on a server that speaks another dialect.

A client's dialect reads its request into the canonical form, and gives a writer for the reply. A server's
dialect writes that request, and reads the reply into the writer. Neither knows the other.
"""

from collections.abc import Callable

from msgspec import Raw

from corral_gateway.wire import anthropic, ollama, openai, responses
from corral_gateway.wire.body import Fields
from corral_gateway.wire.dialect import Destination, Operation, Outbound, ParsedRequest
from corral_gateway.wire.translation.canonical import AnswerWriter, Embedding, Generation, VectorWriter
from corral_gateway.wire.translation.clients import (
    anthropic_request,
    ollama_request,
    openai_request,
    responses_request,
)
from corral_gateway.wire.translation.servers import ollama as ollama_server
from corral_gateway.wire.translation.servers import openai as openai_server

# A reader returns bytes, the whole reply, where no server has anything to do.
_GENERATIONS: dict[str, Callable[[ParsedRequest], tuple[Generation, AnswerWriter] | bytes]] = {
    ollama.CHAT.path: ollama_request.read_chat,
    ollama.GENERATE.path: ollama_request.read_generate,
    openai.CHAT.path: openai_request.read_chat,
    openai.COMPLETIONS.path: openai_request.read_completion,
    responses.RESPONSES.path: responses_request.read,
    anthropic.MESSAGES.path: anthropic_request.read,
}
_EMBEDDINGS: dict[str, Callable[[ParsedRequest], tuple[Embedding, VectorWriter] | bytes]] = {
    ollama.EMBED.path: ollama_request.read_embed,
    ollama.EMBEDDINGS.path: ollama_request.read_legacy_embed,
    openai.EMBEDDINGS.path: openai_request.read_embeddings,
}
PATHS = frozenset(_GENERATIONS | _EMBEDDINGS)

OUTPUT_FORMATS: dict[str, Callable[[Fields], Raw | None]] = {
    ollama.CHAT.path: ollama_request.output_format,
    ollama.GENERATE.path: ollama_request.output_format,
    openai.CHAT.path: openai_request.output_format,
    responses.RESPONSES.path: responses_request.output_format,
    anthropic.MESSAGES.path: anthropic_request.output_format,
}


def outbound(operation: Operation, request: ParsedRequest, to: Destination) -> Outbound | bytes:
    is_ollama = to.protocol == "Ollama"
    if operation.embeds:
        embed = ollama_server.embed if is_ollama else openai_server.embed
        embedding = _EMBEDDINGS[operation.path](request)
        return embedding if isinstance(embedding, bytes) else embed(request, to, *embedding)
    generate = ollama_server.generate if is_ollama else openai_server.generate
    generation = _GENERATIONS[operation.path](request)
    return generation if isinstance(generation, bytes) else generate(request, to, *generation)
