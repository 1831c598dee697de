"""HTTP/1.1 connections to servers, on the parser that uvicorn uses.

A general client took more CPU than all the rest of a request. This one only sends bytes, and reads the reply.
"""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Self, TypeVar, cast
from urllib.parse import quote, urlsplit

import aiohappyeyeballs
import httptools

from corral_gateway import limits
from corral_gateway.config import open_files

T = TypeVar("T")

# Shorter than llama.cpp's and vLLM's 5 s, so that we never send on a connection that is timing out.
_IDLE_SECONDS = 4.0
_UNREAD_BYTES = 2**17
_HEAD_BYTES = 2**16
_TURN_BYTES = 2**20  # the most that is sent, or merely stored, in one turn of the event loop
_TCP_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def _cut(*pieces: bytes | memoryview) -> Iterator[memoryview]:
    for piece in pieces:
        view = memoryview(piece)
        yield from (view[start : start + _TURN_BYTES] for start in range(0, len(view), _TURN_BYTES))


class Connection(asyncio.Protocol):
    """One exchange at a time. Its methods raise OSError when the reply is cut or is not HTTP."""

    def __init__(self, origin: "Origin") -> None:
        self._origin = origin
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._writable: asyncio.Event | None = None  # while the send buffer is full
        self._take: Callable[[bytes], bool] | None = None
        self._parts: list[bytes] = []
        self._unsent: list[memoryview] = []  # of a large request, last piece first
        self._unread = 0
        self._taken = 0  # bytes given to `take` since the loop last served others
        self._turn_bytes = 0  # the most that `_taken` may be
        self._paused = self._reusable = self._has_length = False
        self.status = 0
        self.content_type = b""
        self.headers: list[tuple[bytes, bytes]] | None = None  # the reply's, if a list is put here
        self.complete = False
        self.closed = False
        self.idle_since = 0.0

    async def request(self, head: bytes, *body: bytes | memoryview) -> Self:
        """Sends a request, and returns once the reply's headers have come."""
        self.status = self._unread = 0
        self.complete = self._has_length = False
        self.content_type = b""
        if sum(map(len, body)) > _TURN_BYTES:
            self._unsent += reversed([*_cut(head, *body)])
            self._send_next()
        elif not self._transport.is_closing():
            self._transport.writelines((head, *body))
        while not self.status:
            await self._next_data()
        return self

    def _send_next(self) -> None:
        """Sends a large request a piece at each turn of the loop, as TLS would encrypt all of it at once."""
        if self._unsent and self._writable is None and not self._transport.is_closing():
            self._transport.write(self._unsent.pop())
            self._loop.call_soon(self._send_next)

    async def write_chunk(self, data: bytes) -> None:
        """Sends a piece of a chunked body, and waits until there is room for more. An empty one ends it."""
        if not self._transport.is_closing():
            self._transport.writelines((b"%x\r\n" % len(data), data, b"\r\n"))
        if self._writable is not None:
            await self._writable.wait()

    async def read(self) -> bytes:
        """What has arrived, or empty at the end."""
        while not self._parts:
            if self.complete:
                return b""
            await self._next_data()
        return self._unread_data()

    def read_whole(self) -> bytes | None:
        """All of a reply that is complete. It is small, as reading pauses while more is unread."""
        return self._unread_data() if self.complete else None

    async def pipe(self, take: Callable[[bytes], bool], *, only_stores: bool = False) -> bool:
        """Gives `take` the data as it comes, until it returns False. Returns False at the end instead.

        It is called straight from the event loop, which spares a wake of the task for each chunk.
        A `take` that `only_stores` its data is quick, so it gets more before the loop serves others.
        """
        self._take, self._turn_bytes = take, _TURN_BYTES if only_stores else _UNREAD_BYTES
        try:
            while self._take is not None:
                if self._parts:
                    if not take(self._unread_data()):
                        break
                elif self.complete:
                    return False
                else:
                    await self._next_data()
            return True
        finally:
            self._take = None

    def _unread_data(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        self._unread = 0
        if self._paused:
            self._resume_reading()
        return data

    def _pause_reading(self) -> None:
        self._paused = True
        self._transport.pause_reading()

    def _resume_reading(self) -> None:
        if self._paused and not self.closed:
            self._paused = False
            self._transport.resume_reading()

    def probe_while_silent(self) -> None:
        """Has TCP notice within 30 s that the other machine is gone, as an answer may take minutes."""
        tcp = self._transport.get_extra_info("socket")
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_PROBES.items():
            if hasattr(socket, name):  # macOS lacks the first
                tcp.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def release(self) -> None:
        """Keeps the connection if the reply was read to its end. Closing it stops the generation."""
        is_clean = self.complete and self._reusable and not (self._parts or self._paused or self.closed)
        if is_clean and not (self._unsent or self._transport.get_write_buffer_size()):
            self._origin.keep(self)
        else:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._unsent.clear()
        self._transport.abort()

    def _next_data(self) -> asyncio.Future[None]:
        if self.closed:
            raise ConnectionResetError
        self._waiter = waiter = self._loop.create_future()
        return waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    # Called by the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable is not None:
            writable.set()
            self._loop.call_soon(self._send_next)

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        waiter, take = self._waiter, self._take
        if take is not None and self._parts and waiter is not None and not waiter.done():
            try:
                if not take(self._unread_data()):
                    self._take = None
                elif not (self.complete or self.closed):
                    self._taken = self._taken + len(data) if len(data) > _UNREAD_BYTES else 0
                    # The loop would read megabytes more before it served others.
                    if self._taken > self._turn_bytes:
                        self._taken = 0
                        self._pause_reading()
                        self._loop.call_soon(self._resume_reading)
                    return
            except Exception as error:
                waiter.set_exception(error)
        elif self._unread > _HEAD_BYTES and not self.closed:
            if not self._parts:
                self.close()  # endless headers
            elif self._unread > _UNREAD_BYTES and not self._paused:
                self._pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and not (self._has_length or self.closed or error):
            self.complete = True
        self.closed = True
        self._unsent.clear()
        del self._parser  # which refers back to us
        self.resume_writing()
        self._wake()

    # Called by the parser

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a reply to no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.headers is not None:
            self.headers.append((name, value))
        name = name.lower()
        if name == b"content-type":
            self.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._reusable = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)

    def on_message_complete(self) -> None:
        self.complete = self.status != 0


class Origin:
    """One server's address, and its idle connections."""

    def __init__(
        self,
        url: str,
        trust: Callable[[], ssl.SSLContext],
        tls_name: str | None = None,
        *,
        share_of_files: float = open_files.SERVERS_UP_TO,
    ) -> None:
        """`trust` verifies the server, if the URL is https: under `tls_name`, or else its host."""
        parts = urlsplit(url)
        self._host = parts.hostname or ""
        self._trust = trust if parts.scheme == "https" else None
        self._tls_name = tls_name or self._host
        self._port = parts.port or (443 if self._trust else 80)
        self._share_of_files = share_of_files
        self._idle: list[Connection] = []
        self._sweeper: asyncio.TimerHandle | None = None
        self.prefix = quote(parts.path, safe="/%:@!$&'()*+,;=")
        self.host_header = parts.netloc.encode("idna").decode()

    def reuse(self) -> Connection | None:
        while self._idle:
            if not (connection := self._idle.pop()).closed:
                return connection
        return None

    async def exchange(
        self,
        use: Callable[[Connection], Awaitable[T]],
        connect: Callable[[Self], Awaitable[Connection]],
        *,
        may_repeat: bool = True,
    ) -> T:
        """Uses a kept connection, and a new one if there is none or if the server has just closed it.

        `connect` opens the new one, and raises the caller's kind of error. If `use` fails, its connection
        is closed.
        """
        kept = self.reuse()
        while True:
            connection = kept or await connect(self)
            try:
                return await use(connection)
            except BaseException as error:
                connection.close()
                if not (kept and may_repeat and isinstance(error, OSError)):
                    raise
                kept = None

    async def connect(self) -> Connection:
        """Raises OSError if the server is at fault, and a GatewayError if we are short of files."""
        try:
            return await self._connect()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise open_files.exhausted() from None
            raise

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(limits.CONNECT_SECONDS):
            addresses = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=0.25)
            if open_files.share_in_use(sock.fileno()) >= self._share_of_files:
                sock.close()
                raise open_files.exhausted()
            _, connection = await loop.create_connection(
                lambda: Connection(self),
                sock=sock,
                ssl=self._trust() if self._trust else None,
                server_hostname=self._tls_name if self._trust else None,
            )
        return connection

    def keep(self, connection: Connection) -> None:
        connection.idle_since = monotonic()
        self._idle.append(connection)
        if self._sweeper is None:
            self._sweeper = asyncio.get_running_loop().call_later(_IDLE_SECONDS / 4, self._sweep)

    def _sweep(self) -> None:
        oldest = monotonic() - _IDLE_SECONDS * 3 / 4
        for connection in self._idle:
            if connection.idle_since < oldest:
                connection.close()
        self._idle = [connection for connection in self._idle if not connection.closed]
        loop = asyncio.get_running_loop()
        self._sweeper = loop.call_later(_IDLE_SECONDS / 4, self._sweep) if self._idle else None


def why_unreachable(error: OSError) -> str:
    """Why no connection to another gateway came about."""
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed ({error.verify_message.rstrip('.')}; see --forward-ca and --forward-tls-name)"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, TimeoutError):
        return f"no connection within {limits.CONNECT_SECONDS:g} s"
    return os.strerror(error.errno).lower() if error.errno else "no connection"
