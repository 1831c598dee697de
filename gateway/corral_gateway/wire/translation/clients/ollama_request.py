"""Reading requests to Ollama's /api."""

from typing import Any

from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire import ollama
from corral_gateway.wire.body import NULL, Fields, get
from corral_gateway.wire.dialect import Operation, ParsedRequest
from corral_gateway.wire.translation import values
from corral_gateway.wire.translation.canonical import (
    ANY_JSON,
    NO_TEXT,
    Answer,
    AnswerWriter,
    Embedding,
    Ending,
    Generation,
    Message,
    Text,
    VectorWriter,
)
from corral_gateway.wire.translation.clients import functions
from corral_gateway.wire.translation.clients.ollama_reply import (
    ChatWriter,
    EmbedWriter,
    GenerateWriter,
    LegacyEmbedWriter,
)
from corral_gateway.wire.translation.values import Reader, Shape, text


class _Message(Shape, frozen=True):
    role: str = ""
    content: Raw = Raw()
    thinking: Raw = Raw()
    images: Raw = Raw()
    tool_calls: Raw = Raw()
    tool_name: str = ""
    tool_call_id: str = ""


_messages = Reader(list[_Message])
_list = Reader(list[Raw])


def read_chat(request: ParsedRequest) -> tuple[Generation, AnswerWriter] | bytes:
    fields, writer = request.fields, ChatWriter(request.model)
    if not (messages := read_messages(fields.get("messages"))):
        return _load_reply(ollama.CHAT, request, writer)
    generation = _generation(fields, messages)
    generation.tools = functions.read_tools(fields)
    return generation, writer


def read_messages(given: Raw | None) -> list[Message]:
    return [
        Message(
            message.role.lower(),
            text(message.content, "messages.content"),
            text(message.thinking, "messages.thinking"),
            _images(message.images),
            functions.read_calls(message.tool_calls),
            message.tool_call_id,
            message.tool_name,
        )
        for message in _messages(given, "messages")
    ]


def read_generate(request: ParsedRequest) -> tuple[Generation, AnswerWriter] | bytes:
    fields, writer = request.fields, GenerateWriter(request.model)
    prompt = text(fields.get("prompt"), "prompt")
    if prompt == NO_TEXT:
        return _load_reply(ollama.GENERATE, request, writer)
    _reject_fields(request, "template", "context")
    if raw := get(fields, "raw", bool):
        _reject_fields(
            request, "system", "images", "format", "think", "logprobs", when=" together with 'raw'"
        )
    messages = [Message("user", prompt, media=_images(fields.get("images")))]
    if (system := text(fields.get("system"), "system")) != NO_TEXT:
        messages.insert(0, Message("system", system))
    generation = _generation(fields, messages)
    generation.form, generation.suffix = "raw" if raw else "prompt", text(fields.get("suffix"), "suffix")
    return generation, writer


def read_embed(request: ParsedRequest) -> tuple[Embedding, VectorWriter] | bytes:
    writer, given = EmbedWriter(request.model), request.fields.get("input", NULL)
    if given in (NULL, NO_TEXT) or not (inputs := values.embedding_inputs(given)):
        return writer.vectors([], None)
    return Embedding(inputs, get(request.fields, "dimensions", int)), writer


def read_legacy_embed(request: ParsedRequest) -> tuple[Embedding, VectorWriter] | bytes:
    writer, prompt = LegacyEmbedWriter(), text(request.fields.get("prompt"), "prompt")
    return writer.vectors([], None) if prompt == NO_TEXT else (Embedding([prompt], normalised=False), writer)


def output_format(fields: Fields) -> Raw | None:
    wanted: Raw = fields.get("format", NULL)
    if wanted in (NULL, NO_TEXT):
        return None
    if wanted != ANY_JSON and not values.is_object(wanted):
        raise values.invalid("format", 'expected "json" or a JSON Schema object')
    return wanted


def _generation(fields: Fields, messages: list[Message]) -> Generation:
    think = get(fields, "think", object)
    if not isinstance(think, bool | str | None):
        raise values.invalid("think", "expected true, false or the name of a level")
    return Generation(
        messages,
        get(fields, "options", dict[str, Any]) or {},
        output_format=output_format(fields),
        think=None if think == "" else think,
        top_logprobs=values.top_logprobs(fields),
        render_only=bool(get(fields, "_debug_render_only", bool)),
    )


def _images(images: Raw | None) -> list[Text]:
    return [text(image, "images") for image in _list(images, "images")] if images else []


def _load_reply(operation: Operation, request: ParsedRequest, writer: AnswerWriter) -> bytes:
    """The reply to a request that only loads or unloads the model, which only Ollama can do."""
    return writer.whole(Answer(), Ending("unload" if operation.unloads(request) else "load"))


def _reject_fields(request: ParsedRequest, *names: str, when: str = "") -> None:
    for name in names:
        if get(request.fields, name, object):
            raise GatewayError(
                400, f"model '{request.model}' does not run on Ollama, so it cannot take '{name}'{when}"
            )
