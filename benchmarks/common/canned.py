"""The parts of a canned server: HTTP replies as bytes, and the answers to a gateway's probes."""

import json

MODEL = "canned"  # as an Ollama endpoint lists it
OPENAI_MODEL = "direct"  # as an OpenAI-style one does
LAST_CHUNK = b"0\r\n\r\n"


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def whole_reply(value: object, status: bytes = b"200 OK") -> bytes:
    body = compact(value)
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def stream_head(content_type: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n" % content_type


def http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


_CONTEXT = 2**23  # holds any prompt of a benchmark, since a canned server cannot load a larger one
_ENTRY = {"name": f"{MODEL}:latest", "model": f"{MODEL}:latest", "size": 1, "digest": "0" * 64, "details": {}}
_MISSING = whole_reply({"error": "not found"}, b"404 Not Found")
_PROBES = {
    b"/health": whole_reply({}),
    b"/v1/models": whole_reply({"object": "list", "data": [{"id": OPENAI_MODEL, "object": "model"}]}),
    b"/api/version": whole_reply({"version": "0.24.0"}),
    b"/api/tags": whole_reply({"models": [_ENTRY | {"modified_at": "2026-01-01T00:00:00Z"}]}),
    b"/api/ps": whole_reply(
        {"models": [_ENTRY | {"expires_at": "2100-01-01T00:00:00Z", "context_length": _CONTEXT}]}
    ),
    b"/api/show": whole_reply(
        {
            "capabilities": ["completion"],
            "model_info": {"general.architecture": "llama", "llama.context_length": _CONTEXT},
        }
    ),
}


def probe_reply(path: bytes) -> bytes:
    return _PROBES.get(path, _MISSING)
