"""What continuing an answer takes, whatever the server."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Raw

from corral_gateway.errors import CannotResume, GatewayError, UpstreamError
from corral_gateway.wire.body import NULL, Fields
from corral_gateway.wire.dialect import Outbound, Reply
from corral_gateway.wire.frames import FrameSplitter

T = TypeVar("T")

# Posts a request to a path of the server that is to go on, and returns the plain reply.
Ask = Callable[[str, Fields], Awaitable[bytes]]


def read_reply(body: bytes, shape: type[T]) -> T:
    """A server's reply to an `Ask`."""
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError):
        raise UpstreamError(502, "it sent a malformed reply") from None


def with_answer(fields: Fields, text: str, thoughts: Fields) -> list[Raw | Fields] | None:
    """A chat's messages, ending in the answer so far. None if they have no such form.

    `thoughts` are the fields of the answer's message that hold its thinking, if it has any.
    """
    try:
        *earlier, last = msgspec.json.decode(fields.get("messages", NULL), type=list[Raw])
        message = msgspec.json.decode(last, type=dict[str, Raw])
        if msgspec.json.decode(message.get("role", NULL)) != "assistant":
            return [*earlier, last, {"role": "assistant", "content": text} | thoughts]
        start = msgspec.json.decode(message.get("content", NULL), type=str | None) or ""  # by the client
    except ValueError:
        return None
    return None if thoughts else [*earlier, message | {"content": start + text}]


class CutAnswer(ABC):
    """An answer that stopped short."""

    @abstractmethod
    async def continuation(self, ask: Ask) -> Outbound | bytes:
        """The request for the rest, or the client's last frames if none is left. Raises CannotResume."""


class Splice(Reply):
    """Reads the rest of an answer into the reader of its start."""

    def __init__(self, first: Reply) -> None:
        self._first, self._splitter = first, FrameSplitter(first.frame_end)
        self.usage, self.transcript, self.model = first.usage, first.transcript, first.model
        self.finished = first.finished = False
        self.failure = first.failure = None
        self.keep_alive_size = 0
        self._has_refused = False

    def begin(self, content_type: bytes, context: int | None = None) -> None:
        self._first.begin(content_type, context)

    def pass_on(self, frame: bytes) -> bytes:
        """The client's frames for a frame that the first server could have sent."""
        first = self._first
        out = first.read_frame(frame)
        self.finished, self.failure, self.held = first.finished, first.failure, first.held
        return out

    def refuse(self, why: str) -> bytes:
        """Ends the stream at a frame which shows that it is not the answer's rest. Earlier frames pass."""
        self.failure, self._has_refused = why, True
        return b""

    def error(self) -> GatewayError:
        return CannotResume("template", self.failure or "") if self._has_refused else super().error()

    def read_plain(self, body: bytes) -> bytes:
        raise ValueError("a continuation always streams")
