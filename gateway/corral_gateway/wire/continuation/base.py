"""What continuing an answer takes, whatever the server."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from corral_gateway.wire.body import Fields
from corral_gateway.wire.dialect import Outbound, Reply
from corral_gateway.wire.frames import FrameSplitter

# Posts a request to a path of the server that is to go on, and returns the plain reply.
Ask = Callable[[str, Fields], Awaitable[bytes]]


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

    def pass_on(self, frame: bytes) -> bytes:
        """The client's frames for a frame that the first server could have sent."""
        first = self._first
        out = first.read_frame(frame)
        self.finished, self.failure, self.held = first.finished, first.failure, first.held
        return out

    def read_plain(self, body: bytes) -> bytes:
        raise ValueError("a continuation always streams")
