"""A TCP proxy that holds a server's stream at a chosen line, so that no test races with an answer's end."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.lab.processes import free_port


class HoldingProxy(ThreadingTCPServer):
    """Passes bytes both ways. A connection ends when either side ends it, also while it is held."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, server_port: int) -> None:
        self.server_port = server_port
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._holds: list[tuple[bytes, threading.Event]] = []
        self._delays: list[tuple[bytes, threading.Event, list[bytes]]] = []
        self._lock = threading.Lock()
        super().__init__(("127.0.0.1", port), _Connection)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def hold_after(self, text: str) -> threading.Event:
        """Passes on nothing after the next line that has `text`, on that line's connection.

        The event is set once that line has been passed on.
        """
        held = threading.Event()
        with self._lock:
            self._holds.append((text.encode(), held))
        return held

    @contextmanager
    def delaying(self, text: str) -> Iterator[list[bytes]]:
        """Keeps requests that have `text` from the server until the block ends.

        The list gets all that clients send from now on, also after the block, in the order of arrival.
        """
        over, sent = threading.Event(), []
        self._delays.append((text.encode(), over, sent))
        try:
            yield sent
        finally:
            over.set()

    def delay(self, data: bytes) -> None:
        for text, over, sent in self._delays:
            sent.append(data)
            if text in data:
                over.wait()

    def take_hold(self, data: bytes) -> tuple[int, threading.Event] | None:
        """If `data` has a whole line to hold after: where that line ends, and the hold's event."""
        with self._lock:
            for text, held in self._holds:
                if (start := data.find(text)) >= 0 and (end := data.find(b"\n", start)) >= 0:
                    self._holds.remove((text, held))
                    return end + 1, held
        return None

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Connection(BaseRequestHandler):
    server: HoldingProxy

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.server_port)) as upstream:
            threading.Thread(target=self._pass_requests, args=(upstream,), daemon=True).start()
            self._pass_replies(upstream)

    def _pass_requests(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while data := self.request.recv(65536):
                self.server.delay(data)
                upstream.sendall(data)
        with suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)

    def _pass_replies(self, upstream: socket.socket) -> None:
        begun = b""  # the part of the current line that has been passed on
        while data := upstream.recv(65536):
            if hold := self.server.take_hold(begun + data):
                end, held = hold
                self.request.sendall(data[: end - len(begun)])
                held.set()
                while upstream.recv(65536):
                    pass
                return
            self.request.sendall(data)
            begun = (begun + data).rpartition(b"\n")[2]
