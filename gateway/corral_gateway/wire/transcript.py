"""What a client has had of a streamed answer, kept so that another server can go on from there."""

from corral_gateway import limits
from corral_gateway.errors import CannotResume, ResumeOutcome


class Transcript:
    """The texts alone: counting has parsed them already, and their frames are thirty times the size."""

    __slots__ = ("_obstacle", "_text", "_thinking")

    def __init__(self) -> None:
        self._thinking = bytearray()
        self._text = bytearray()
        self._obstacle: tuple[ResumeOutcome, str] | None = None

    def add_text(self, text: str) -> None:
        if len(self._text) <= limits.TRANSCRIPT_BYTES:
            self._text += text.encode()

    def add_thinking(self, thinking: str) -> None:
        if self._text:
            self.rule_out("template", "thinking followed a part of the answer")
        elif len(self._thinking) <= limits.TRANSCRIPT_BYTES:
            self._thinking += thinking.encode()

    def add_tool_call(self) -> None:
        self.rule_out("tool_call", "a tool call had been sent")

    def rule_out(self, outcome: ResumeOutcome, why: str) -> None:
        """Notes that the texts no longer tell what the model wrote, or what the client has had."""
        self._obstacle = outcome, why

    def read(self) -> tuple[str, str]:
        """The thinking and the text. Raises CannotResume if they are not the whole of it."""
        if self._obstacle:
            raise CannotResume(*self._obstacle)
        if len(self._thinking) + len(self._text) > limits.TRANSCRIPT_BYTES:
            raise CannotResume("limit", f"it was longer than {limits.TRANSCRIPT_BYTES >> 20} MiB")
        return self._thinking.decode(), self._text.decode()
