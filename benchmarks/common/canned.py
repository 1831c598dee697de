"""The parts of a canned server: HTTP replies as bytes, and the answers to a gateway's probes."""

import json
from collections.abc import Sequence
from hashlib import sha256

MODEL = "canned"  # as an Ollama endpoint lists it
OPENAI_MODEL = "direct"  # as an OpenAI-style one does
LAST_CHUNK = b"0\r\n\r\n"


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def whole_reply(value: object, status: bytes = b"200 OK") -> bytes:
    body = value if isinstance(value, bytes) else compact(value)
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def stream_head(content_type: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % content_type


def http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


_CONTEXT = 2**23  # holds any prompt of a benchmark, since a canned server cannot load a larger one
MISSING = whole_reply({"error": "not found"}, b"404 Not Found")


def probe_replies(
    models: Sequence[str] = (MODEL,), capabilities: Sequence[str] = ("completion", "tools", "vision")
) -> dict[bytes, bytes]:
    """By path. Ollama's API lists these models, and has the first one loaded."""
    details = {"format": "gguf", "family": "llama", "parameter_size": "8.0B", "quantization_level": "Q4_K_M"}
    entries = [
        {
            "name": name,
            "model": name,
            "size": 1,
            "digest": sha256(name.encode()).hexdigest(),
            "details": details,
        }
        for name in (f"{model}:latest" for model in models)
    ]
    info = {"general.architecture": "llama", "llama.context_length": _CONTEXT}
    replies = {
        b"/health": {},
        b"/v1/models": {"object": "list", "data": [{"id": OPENAI_MODEL, "object": "model"}]},
        b"/api/version": {"version": "0.24.0"},
        b"/api/tags": {"models": [entry | {"modified_at": "2026-01-01T00:00:00Z"} for entry in entries]},
        b"/api/ps": {
            "models": [entries[0] | {"expires_at": "2100-01-01T00:00:00Z", "context_length": _CONTEXT}]
        },
        b"/api/show": {"capabilities": capabilities, "model_info": info},
    }
    return {path: whole_reply(value) for path, value in replies.items()}
