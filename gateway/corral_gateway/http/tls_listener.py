"""Accepting TLS connections no faster than there are files for.

The event loop's own server accepts them all at once, and shows us each only after its handshake. By then
a burst of handshakes has used up every file.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from corral_gateway.config import open_files

_PAUSE_SECONDS = 0.02


class TlsListener:
    """Leaves connections in the backlog while files are short. Closes like an `asyncio.Server`."""

    def __init__(
        self, listener: socket.socket, tls: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        listener.setblocking(False)
        self._listener, self._tls, self._protocol = listener, tls, protocol
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._is_open = True
        self._resume()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._listener.fileno())

    async def wait_closed(self) -> None:
        """Returns at once: a handshake that is under way has no request to finish."""

    def _resume(self) -> None:
        if self._is_open:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _accept(self) -> None:
        try:
            if self._has_room():
                handshake = self._loop.create_task(self._handshake(self._listener.accept()[0]))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)
                return
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # not one file is left
            pass
        self._pause()

    def _has_room(self) -> bool:
        with socket.socket() as next_file:
            return open_files.share_in_use(next_file.fileno()) < open_files.HANDSHAKES_UP_TO

    async def _handshake(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the loop has closed the connection, and the client knows why
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
