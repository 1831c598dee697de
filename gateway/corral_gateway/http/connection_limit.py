"""Refusing new connections while few files are left, so that the open ones can still be served."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from corral_gateway.config import open_files
from corral_gateway.http.uvicorn_transport import ClientProtocol
from corral_gateway.wire import ollama

_LINGER_SECONDS = 1.0
_LINGER_UP_TO = 7 / 8  # of the limit on open files


class LimitedProtocol(ClientProtocol):
    """Answers 503 on a connection that is past its share of the open files, without reading the request."""

    def __init__(self, share: float, on_refused: Callable[[], None], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._share = share
        self._on_refused = on_refused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        tcp = transport.get_extra_info("socket")
        in_use = open_files.share_in_use(tcp.fileno()) if tcp else 0.0
        if in_use < self._share:
            super().connection_made(transport)
            return
        self._on_refused()
        error = open_files.exhausted()
        body = ollama.DIALECT.error_body(error)
        transport.write(
            b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
            b"retry-after: %d\r\nconnection: close\r\n\r\n%s"
            % (len(body), cast(int, error.retry_after), body)
        )
        # Closing while the request is still being sent causes a reset, which can hide the reply.
        self.loop.call_later(_LINGER_SECONDS if in_use < _LINGER_UP_TO else 0, transport.abort)
        transport.set_protocol(asyncio.Protocol())
        self.parser = None  # type: ignore[assignment]  # which refers back to this
