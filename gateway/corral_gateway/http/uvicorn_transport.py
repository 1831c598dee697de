"""A client's connection. This is the one module that knows uvicorn's inside.

It adds what ASGI has no word for (a client that left, a deadline on writing, a limit on connections), and
shortcuts past ASGI, such as a head and a body in one write and a chunk with no await.
"""

import array
import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from corral_gateway import limits
from corral_gateway.errors import Aborted, GatewayError, client_left

if sys.platform == "linux":
    import fcntl
    import termios

STATE_KEY = "corral.transport"
_FLUSH_CHECK_SECONDS = 0.1


class ClientTransport:
    """Stands between uvicorn and a client's socket."""

    __slots__ = (
        "_flow",
        "_held",
        "_transport",
        "_write_timer",
        "cycle",
        "is_closing",
        "lost_to",
        "on_lost",
        "write_timeout",
    )

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        self._held = b""  # a head, which goes out with the write after it
        self._write_timer: asyncio.TimerHandle | None = None
        self.cycle: RequestResponseCycle | None = None  # of the request that is being answered
        self.is_closing = transport.is_closing
        # Told once, if the client goes or stops reading.
        self.on_lost: Callable[[GatewayError], None] | None = None
        self.lost_to: GatewayError | None = None  # what `on_lost` was told, or would have been
        self.write_timeout = limits.UNREAD_SECONDS

    def take_whole_body(self) -> bytes | None:
        """The request's body, if all of it has come."""
        if (cycle := self.cycle) is None or cycle.more_body:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        return body

    def watch_for_close(self) -> None:
        """Reads on after a body. uvicorn pauses after a large one, and would not see the client leave."""
        if self._flow.read_paused and not self.is_closing():
            self._flow.resume_reading()

    def write_head(self, status: int, headers: Iterable[tuple[bytes, bytes]], length: int | None) -> None:
        """Begins a reply, chunked if it has no length. Unlike ASGI, it does not check the headers."""
        if (cycle := self.cycle) is None:
            return
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        cycle.chunked_encoding, cycle.expected_content_length = length is None, length or 0
        head = [STATUS_LINE[status]]
        for name, value in (*cycle.default_headers, *headers):
            head += name, b": ", value, b"\r\n"
        if not cycle.keep_alive:
            head.append(b"connection: close\r\n")
        head.append(
            b"transfer-encoding: chunked\r\n\r\n"
            if length is None
            else b"content-length: %d\r\n\r\n" % length
        )
        self._held = b"".join(head)

    def end_reply(self) -> None:
        """Ends a reply whose head had a length, and whose body has been written."""
        if (cycle := self.cycle) is not None:
            cycle.response_complete = True
            if not cycle.keep_alive:
                self.close()
            cycle.on_response()

    def write(self, data: bytes) -> None:
        if self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data))
        else:
            self._transport.write(data)

    def write_chunk(self, data: bytes) -> bool:
        """Writes to a chunked reply. False, with nothing written, if the client is behind or gone."""
        if self._flow.write_paused or self._held or self.is_closing():
            return False
        self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

    def close(self) -> None:
        """Closes once all that was written has been sent, or at the write timeout."""
        if not self._transport.get_extra_info("sslcontext"):
            self._transport.close()
        elif not self.is_closing():
            self.is_closing = lambda: True
            self._flow.pause_reading()
            _close_tls(self._transport)
        self.start_write_timer()

    def cut_reply(self) -> None:
        """Closes with the reply unfinished, so that the client cannot take the part for the whole."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.close()

    def start_write_timer(self) -> None:
        if self._write_timer is None:
            self._check_writes(-1, 0.0)

    def lost(self, error: GatewayError) -> None:
        """Lets go of everything that refers back to this, so that it is freed at once."""
        if self._write_timer is not None:
            self._write_timer.cancel()
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True
        on_lost, self.on_lost, self.cycle, self._write_timer = self.on_lost, None, None, None
        self.is_closing, self.lost_to = lambda: True, self.lost_to or error
        if on_lost is not None:
            on_lost(error)

    def _check_writes(self, unsent_before: int, since: float) -> None:
        """Drops a client that has taken no byte for the write timeout."""
        self._write_timer, unsent, now = None, _unsent_bytes(self._transport), monotonic()
        if not unsent:
            return
        if unsent != unsent_before:
            since = now
        if now - since >= self.write_timeout:
            self.lost(Aborted(408, f"the client read nothing for {self.write_timeout:g} s"))
            self._transport.abort()
        else:
            pause = min(self.write_timeout / 8, 1.0)
            self._write_timer = asyncio.get_running_loop().call_later(
                pause, self._check_writes, unsent, since
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """What the client has not taken. Our own buffer moves only after a third of the kernel's has gone."""
    in_kernel = array.array("i", [0])
    if sys.platform == "linux" and (tcp := transport.get_extra_info("socket")):
        with contextlib.suppress(OSError, ValueError):  # the socket is closed
            fcntl.ioctl(tcp.fileno(), termios.TIOCOUTQ, in_kernel)
    return transport.get_write_buffer_size() + in_kernel[0]


def _close_tls(transport: asyncio.Transport) -> None:
    """Closes as TCP does: once all is sent, and without waiting for the client's goodbye.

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
    """uvicorn's HTTP/1.1, on a `ClientTransport`. What runs for each request avoids the cost of `super()`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._client = ClientTransport(transport, self.flow)
        self.transport = cast(asyncio.Transport, self._client)
        self.app_state = {STATE_KEY: self._client}
        self._idle_since = monotonic()
        self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._client.lost(client_left())
        self._idle_timer.cancel()
        self.pipeline.clear()
        super().connection_lost(exc or ConnectionResetError())  # given no error, it would close once more
        self.cycle = None  # type: ignore[assignment]

    def pause_writing(self) -> None:
        super().pause_writing()
        self._client.start_write_timer()

    def data_received(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                break
        self.logger.warning("Invalid HTTP request received.")
        self.send_400_response("Invalid HTTP request received.")
        self._client.lost(GatewayError(400, "the request is not valid HTTP"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        """Replaces uvicorn's, which sets a timer for each request, and after a reset never cancels it."""
        if (cycle := self._client.cycle) is not None:
            cycle.body.clear()  # what a refused request had sent would stay until the connection's next one
        self._client.cycle, self._idle_since = None, monotonic()
        if not self._client.is_closing():
            if self.flow.read_paused:
                self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def _close_if_idle(self) -> None:
        idle = 0.0 if self._client.cycle is not None else monotonic() - self._idle_since
        if idle >= self.timeout_keep_alive:
            self._client.close()
        else:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive - idle, self._close_if_idle)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._client.cycle, self._client.write_timeout = cycle, limits.UNREAD_SECONDS
        HttpToolsProtocol._start_asgi_task(self, cycle, app)

    def _head_without_upgrade(self) -> bytes:
        """The request's head, to be parsed again: with `Upgrade` in it, httptools skips the body."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
