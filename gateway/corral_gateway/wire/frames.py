"""Cutting a stream into whole lines or events, wherever the network split it."""

from corral_gateway import limits
from corral_gateway.errors import UpstreamError


class FrameSplitter:
    """Splits a stream into frames. NDJSON lines end in one newline, server-sent events in two."""

    __slots__ = ("_end", "_pending")

    def __init__(self, end: bytes) -> None:
        self._end = end
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The frames that `data` completes, without their ends."""
        # JSON holds no raw CR, so this only turns CRLF into LF.
        data = data.replace(b"\r", b"")
        pending = self._pending
        if pending:
            unsearched = len(pending) - 1
            pending += data
            if pending.find(self._end, unsearched) < 0:
                if len(pending) > limits.UPSTREAM_LINE_BYTES:
                    raise UpstreamError(502, f"it sent a line over {limits.UPSTREAM_LINE_BYTES >> 20} MiB")
                return []
            data = bytes(pending)
            pending.clear()
        frames = data.split(self._end)
        pending += frames.pop()
        return frames


def event_data(event: bytes) -> bytes:
    """The data of a server-sent event; empty for a comment."""
    return b"\n".join(line[5:].strip() for line in event.split(b"\n") if line.startswith(b"data:"))


def event_field(event: bytes, name: bytes) -> bytes | None:
    """The value of the event's first line that starts with `name`, which includes the colon."""
    return next((line[len(name) :].strip() for line in event.split(b"\n") if line.startswith(name)), None)


def event_name(event: bytes) -> bytes:
    return event_field(event, b"event:") or b""


def event_comment(event: bytes) -> bytes:
    """The event's comment lines as a frame; empty if it has none."""
    lines = [line for line in event.split(b"\n") if line.startswith(b":")]
    return b"\n".join(lines) + b"\n\n" if lines else b""


def data_line(data: bytes) -> bytes:
    """An event's line for this JSON, in which a line break is only white space."""
    return b"data: " + data.replace(b"\n", b"")


def named_event(name: bytes, data: bytes) -> bytes:
    """Writes a server-sent event whose data is JSON."""
    return b"%s%s\n\n" % (b"event: %s\n" % name if name else b"", data_line(data))
