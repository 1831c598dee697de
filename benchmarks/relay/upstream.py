"""A canned server that costs next to nothing. Its streams stay open, and write only when told to."""

import asyncio
import json
import re
from typing import cast

import httptools

MODEL = "canned"
MARK = b"~"  # once in each token and nowhere else, so tokens can be counted without parsing

_STREAM = re.compile(rb'"stream":\s*true')
_USAGE = {"prompt_tokens": 200, "completion_tokens": 16, "total_tokens": 216}
_HEAD = {"id": "chatcmpl-1", "created": 1767225600, "model": MODEL, "system_fingerprint": "fp_ollama"}
_TOKEN = {"role": "assistant", "content": "word" + MARK.decode()}
_ENTRY = {"name": f"{MODEL}:latest", "model": f"{MODEL}:latest", "size": 1, "digest": "0" * 64, "details": {}}


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _reply(value: object, status: bytes = b"200 OK") -> bytes:
    body = _json(value)
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def _event(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


def _chunk(**fields: object) -> bytes:
    return _event(_json({**_HEAD, "object": "chat.completion.chunk", **fields}))


_WHOLE = _reply(
    _HEAD
    | {"object": "chat.completion", "usage": _USAGE}
    | {"choices": [{"index": 0, "message": _TOKEN, "finish_reason": "stop"}]}
)
_OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNK = _chunk(choices=[{"index": 0, "delta": _TOKEN, "finish_reason": None}])
ENDING = (
    _chunk(choices=[{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}])
    + _chunk(choices=[], usage=_USAGE)
    + _event(b"[DONE]")
    + b"0\r\n\r\n"
)
_MISSING = _reply({"error": "not found"}, b"404 Not Found")
_PROBES = {
    b"/health": _reply({}),
    b"/api/version": _reply({"version": "0.24.0"}),
    b"/api/tags": _reply({"models": [_ENTRY | {"modified_at": "2026-01-01T00:00:00Z"}]}),
    b"/api/ps": _reply({"models": [_ENTRY | {"expires_at": "2100-01-01T00:00:00Z", "context_length": 4096}]}),
    b"/api/show": _reply(
        {
            "capabilities": ["completion"],
            "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
        }
    ),
}


class Upstream(asyncio.Protocol):
    """One connection. A request for a stream gets its first token, and is added to `streams`."""

    def __init__(self, streams: list[asyncio.Transport]) -> None:
        self._streams = streams
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._path != b"/v1/chat/completions":
            self._transport.write(_PROBES.get(self._path, _MISSING))
        elif _STREAM.search(self._body):
            self._streams.append(self._transport)
            self._transport.write(_OPENING + CHUNK)
        else:
            self._transport.write(_WHOLE)
        self._path = self._body = b""
