"""Shortcuts past ASGI, for the relay, such as a head and a body in one write and a chunk with no await."""

import asyncio
import contextlib
import socket
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STATE_KEY = "corral.outlet"
_FLUSH_CHECK_SECONDS = 0.1


class ClientTransport:
    """Stands between uvicorn and a client's socket."""

    __slots__ = ("_flow", "_held", "_protocol", "_transport", "hold_next", "is_closing")

    def __init__(self, transport: asyncio.Transport, protocol: HttpToolsProtocol) -> None:
        self._transport = transport
        self._protocol = protocol
        self._flow = protocol.flow
        self._held = b""
        self.hold_next = False  # keep the next write back, to go out with the one after it
        self.is_closing = transport.is_closing

    def has_whole_request(self) -> bool:
        return not self._protocol.cycle.more_body

    def write(self, data: bytes) -> None:
        if self.hold_next:
            self.hold_next, self._held = False, data
        elif self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data))
        else:
            self._transport.write(data)

    def write_chunk(self, data: bytes) -> bool:
        """For a chunked reply under way. False, with nothing written, if the client is behind or gone."""
        if self._flow.write_paused or self._held or self.is_closing():
            return False
        self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

    def close(self) -> None:
        if not self._transport.get_extra_info("sslcontext"):
            self._transport.close()
        elif not self.is_closing():
            self.is_closing = lambda: True
            self._flow.pause_reading()
            _close_tls(self._transport)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _close_tls(transport: asyncio.Transport) -> None:
    """As TCP closes: once all is sent, and without waiting for the client's goodbye.

    Left alone, TLS allows 30 s for both. That cuts a slow reader short, and an idle one holds up a shutdown.
    """
    if transport.is_closing():
        return
    if transport.get_write_buffer_size():
        asyncio.get_running_loop().call_later(_FLUSH_CHECK_SECONDS, _close_tls, transport)
        return
    tcp = transport.get_extra_info("socket")
    transport.close()
    # uvloop's stand-in for the socket has no shutdown().
    with contextlib.suppress(OSError), socket.fromfd(tcp.fileno(), tcp.family, tcp.type) as duplicate:
        duplicate.shutdown(socket.SHUT_RD)


class ClientProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        outlet = ClientTransport(transport, self)
        self.transport = cast(asyncio.Transport, outlet)
        self.app_state = {STATE_KEY: outlet}
