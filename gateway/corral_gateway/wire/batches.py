"""Cutting an embedding request into parts, and joining their replies. Texts and vectors stay unparsed."""

from typing import Any

import msgspec
from msgspec import Raw

from corral_gateway.errors import UpstreamError
from corral_gateway.wire import ollama, openai
from corral_gateway.wire.body import Fields, decode_object, encode
from corral_gateway.wire.dialect import Operation, ParsedRequest
from corral_gateway.wire.envelope import Envelope, filled
from corral_gateway.wire.slices import encode_large
from corral_gateway.wire.texts import first_texts

_list = msgspec.json.Decoder(list[Raw]).decode
_entries = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_integer = msgspec.json.Decoder(int).decode
_usage = msgspec.json.Decoder(dict[str, Any] | None).decode


def is_list(operation: Operation, request: ParsedRequest) -> bool:
    """Whether the request asks for the vectors of a list."""
    return (operation is ollama.EMBED or operation is openai.EMBEDDINGS) and request.prompt.startswith(b"[")


def texts_of(request: ParsedRequest) -> list[Raw]:
    """The strings or the lists of tokens in a list. Empty for any other, which one server must judge."""
    texts, are_all = first_texts(request.prompt)
    if not are_all:
        return []
    return texts if {memoryview(text)[0] for text in texts} in ({ord('"')}, {ord("[")}) else []


def part_of(operation: Operation, request: ParsedRequest, texts: list[Raw]) -> ParsedRequest:
    """The same request for only these texts."""
    return operation.request_of(request.fields | {"input": Raw(encode(texts))}, request.model, False)


class PartReply(msgspec.Struct, frozen=True):
    """The reply to one part, in the client's dialect."""

    envelope: Envelope
    fields: Fields
    vectors: list[Any]  # in the order of the texts: Raw for Ollama, and the entries of `data` for OpenAI
    counts: dict[str, int]  # Ollama's numbers, or those of OpenAI's `usage`


def read_part(operation: Operation, body: bytes, texts: int) -> PartReply:
    """Raises an UpstreamError unless the reply has a vector for each text, as a gap would shift the rest."""
    try:
        reply = (_read_ollama if operation is ollama.EMBED else _read_openai)(Envelope(body))
    except (ValueError, KeyError):
        raise UpstreamError(502, "it sent a malformed reply") from None
    if len(reply.vectors) != texts:
        raise UpstreamError(502, f"it sent {len(reply.vectors)} vectors for {texts} texts")
    return reply


def joined(operation: Operation, parts: list[PartReply], seconds: float) -> bytes:
    """The reply to the whole batch, which took this long, from those of its parts in order."""
    json = encode_large(
        _joined_fields(operation, parts, seconds), sum(len(part.envelope.json) for part in parts)
    )
    return filled(json, {key: vector for part in parts for key, vector in part.envelope.vectors.items()})


def _joined_fields(operation: Operation, parts: list[PartReply], seconds: float) -> Fields:
    vectors = [vector for part in parts for vector in part.vectors]
    counts: dict[str, int] = {}
    for part in parts:
        for name, count in part.counts.items():
            counts[name] = counts.get(name, 0) + count
    fields = parts[0].fields
    if operation is ollama.EMBED:
        # Parts run side by side, so their times do not add up.
        if "total_duration" in counts:
            counts["total_duration"] = int(seconds * 1e9)
        if "load_duration" in counts:
            counts["load_duration"] = max(part.counts.get("load_duration", 0) for part in parts)
        return fields | {"embeddings": vectors} | counts
    data = [entry | {"index": index} for index, entry in enumerate(vectors)]
    usage = {"usage": (_usage(fields.get("usage", b"null")) or {}) | counts} if counts else {}
    return fields | {"data": data} | usage


def _read_ollama(envelope: Envelope) -> PartReply:
    fields = decode_object(envelope.json)
    names = (name for name in ("total_duration", "load_duration", "prompt_eval_count") if name in fields)
    return PartReply(
        envelope, fields, _list(fields["embeddings"]), {name: _integer(fields[name]) for name in names}
    )


def _read_openai(envelope: Envelope) -> PartReply:
    fields = decode_object(envelope.json)
    entries = _entries(fields["data"])
    by_index = {
        _integer(entry["index"]) if "index" in entry else at: entry for at, entry in enumerate(entries)
    }
    usage = _usage(fields.get("usage", b"null")) or {}
    counts = {name: count for name, count in usage.items() if type(count) is int}
    return PartReply(envelope, fields, [by_index[index] for index in range(len(entries))], counts)
