"""One JSON line for each request, on standard output."""

import asyncio
import contextlib
import queue
import sys
import threading
from collections.abc import Iterator

import msgspec
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from corral_gateway.telemetry.entry import Entry

_GATHER_SECONDS = 0.2
_MOST_UNWRITTEN_BYTES = 8 << 20

_encoder = msgspec.json.Encoder()


class RequestLog(Collector):
    """A thread writes, so that a reader who falls behind costs lines and not requests."""

    def __init__(self) -> None:
        self._dropped = 0
        self._queued_bytes = self._written_bytes = 0  # each belongs to one thread
        self._entries: list[Entry] = []
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)
        self._entries.append(entry)

    def collect(self) -> Iterator[Metric]:
        text = "Log lines lost because nothing read standard output."
        yield CounterMetricFamily("corral_request_log_dropped", text, self._dropped)

    def close(self) -> None:
        self._flush()
        self._batches.put(None)
        self._writer.join(timeout=1)

    def _flush(self) -> None:
        entries, self._entries = self._entries, []
        if self._queued_bytes - self._written_bytes > _MOST_UNWRITTEN_BYTES:
            self._dropped += len(entries)
            return
        lines = _encoder.encode_lines(entries)
        self._queued_bytes += len(lines)
        self._batches.put(lines)

    def _write(self) -> None:
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as out:
            while (lines := self._batches.get()) is not None:
                out.write(lines)
                out.flush()
                self._written_bytes += len(lines)
