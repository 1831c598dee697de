"""One JSON line for each request, on standard output."""

import asyncio
import contextlib
import queue
import sys
import threading

import msgspec

from corral_gateway.telemetry.entry import Entry

_GATHER_SECONDS = 0.2
_MOST_BATCHES = 300

_encoder = msgspec.json.Encoder()


class RequestLog:
    """A thread writes, so that a reader who falls a minute behind costs lines and not requests."""

    def __init__(self) -> None:
        self.dropped = 0
        self._entries: list[Entry] = []
        self._batches: queue.Queue[bytes | None] = queue.Queue(_MOST_BATCHES)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)
        self._entries.append(entry)

    def close(self) -> None:
        self._flush()
        with contextlib.suppress(queue.Full):
            self._batches.put_nowait(None)
        self._writer.join(timeout=1)

    def _flush(self) -> None:
        entries, self._entries = self._entries, []
        try:
            self._batches.put_nowait(_encoder.encode_lines(entries))
        except queue.Full:
            self.dropped += len(entries)

    def _write(self) -> None:
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as out:
            while (lines := self._batches.get()) is not None:
                out.write(lines)
                out.flush()
