"""The request log: one JSON line for each request, on standard output."""

import asyncio
import os
import queue
import select
import sys
import threading
from collections.abc import Iterator

import msgspec

from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.families import Family, counter

_BATCH_SECONDS = 0.2
_MOST_UNWRITTEN_BYTES = 8 << 20

_encoder = msgspec.json.Encoder()


class RequestLog:
    """Writes the lines from a thread, so that a slow or broken output costs lines and not requests."""

    def __init__(self) -> None:
        # Of each pair, the event loop changes the first and the writer the second.
        self._overflowed_lines = self._failed_lines = 0
        self._queued_bytes = self._handled_bytes = 0
        self._entries: list[Entry] = []
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_batches, daemon=True)
        self._writer.start()

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._flush)
        self._entries.append(entry)

    def collect(self) -> Iterator[Family]:
        text = "Log lines lost because nothing read standard output, or writing to it failed."
        yield counter("request_log_dropped", text).add(self._overflowed_lines + self._failed_lines)

    def close(self) -> None:
        self._flush()
        self._batches.put(None)
        self._writer.join(timeout=1)

    def _flush(self) -> None:
        entries, self._entries = self._entries, []
        if self._queued_bytes - self._handled_bytes > _MOST_UNWRITTEN_BYTES:
            self._overflowed_lines += len(entries)
            return
        lines = _encoder.encode_lines(entries)
        self._queued_bytes += len(lines)
        self._batches.put(lines)

    def _write_batches(self) -> None:
        unfinished = b""
        while (batch := self._batches.get()) is not None:
            lines = unfinished + batch
            written = _write_stdout(lines)
            # The rest of a line that was cut goes first next time, so that no reader gets half a line.
            is_cut = lines[written - 1] != ord("\n") if written else bool(unfinished)
            dropped_from = lines.index(b"\n", written) + 1 if is_cut else written
            unfinished = lines[written:dropped_from]
            self._failed_lines += lines.count(b"\n", dropped_from)
            self._handled_bytes += len(batch)


def _write_stdout(data: bytes) -> int:
    """Writes until an error, and returns how many bytes went out."""
    written = 0
    while written < len(data) and sys.stdout:  # which is None in a process that began without one
        try:
            written += os.write(sys.stdout.fileno(), memoryview(data)[written:])
        except BlockingIOError:  # whoever shares the pipe has made it non-blocking
            select.select([], [sys.stdout], [])
        except (OSError, ValueError):
            break
    return written
