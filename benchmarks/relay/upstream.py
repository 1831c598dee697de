"""A canned server that costs next to nothing. Its streams stay open, and write only when told to."""

import asyncio
from typing import cast

import httptools

from benchmarks.common.canned import (
    ASKS_FOR_STREAM,
    LAST_CHUNK,
    MODEL,
    compact,
    http_chunk,
    probe_reply,
    stream_head,
    whole_reply,
)

MARK = b"~"  # once in each token and nowhere else, so tokens can be counted without parsing

_USAGE = {"prompt_tokens": 200, "completion_tokens": 16, "total_tokens": 216}
_HEAD = {"id": "chatcmpl-1", "created": 1767225600, "model": MODEL, "system_fingerprint": "fp_ollama"}
_TOKEN = {"role": "assistant", "content": "word" + MARK.decode()}


def _event(data: bytes) -> bytes:
    return http_chunk(b"data: %s\n\n" % data)


def _chunk(**fields: object) -> bytes:
    return _event(compact({**_HEAD, "object": "chat.completion.chunk", **fields}))


_WHOLE = whole_reply(
    _HEAD
    | {"object": "chat.completion", "usage": _USAGE}
    | {"choices": [{"index": 0, "message": _TOKEN, "finish_reason": "stop"}]}
)
_OPENING = stream_head(b"text/event-stream")
CHUNK = _chunk(choices=[{"index": 0, "delta": _TOKEN, "finish_reason": None}])
ENDING = (
    _chunk(choices=[{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}])
    + _chunk(choices=[], usage=_USAGE)
    + _event(b"[DONE]")
    + LAST_CHUNK
)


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
            self._transport.write(probe_reply(self._path))
        elif ASKS_FOR_STREAM.search(self._body):
            self._streams.append(self._transport)
            self._transport.write(_OPENING + CHUNK)
        else:
            self._transport.write(_WHOLE)
        self._path = self._body = b""
