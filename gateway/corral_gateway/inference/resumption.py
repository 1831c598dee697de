"""An answer that stopped short after its caller had seen a part, and what became of it."""

from time import monotonic

from corral_gateway.errors import CannotResume, GatewayError, ResumeOutcome
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.job import Placement, Resume
from corral_gateway.wire.dialect import Reply


class Resumption:
    """The state of a job from its first stop on. It is paused until a continuation has had a first byte."""

    __slots__ = ("_failure", "_last_frame", "_paused_at", "first_byte", "reply", "resumes", "streamed")

    def __init__(self, attempt: Attempt) -> None:
        assert attempt.reply is not None
        self.reply: Reply = attempt.reply  # which reads every part of the answer
        self.first_byte = attempt.first_byte
        self.streamed = attempt  # the latest that gave the caller something
        self.resumes: tuple[Resume, ...] = ()
        self._paused_at: float | None = None
        self._failure: GatewayError | None = None  # that caused the pause; None if a context was full
        self._last_frame = b""  # which said so

    async def pause(self, attempt: Attempt, failure: GatewayError | None) -> None:
        """Takes an attempt that streamed and then stopped. Raises CannotResume if the answer cannot go on."""
        self.note_progress(attempt)
        self.streamed, self._failure, self._paused_at = attempt, failure, monotonic()
        self._last_frame, self.reply.held = self.reply.held or b"", None
        await attempt.pause(self.reply)

    def check_place(self, placement: Placement) -> None:
        before = self.streamed.placement
        if before.truncated and placement.context != before.context:
            raise CannotResume("template", "its prompt had been cut for another context")

    def note_progress(self, attempt: Attempt | None) -> None:
        """Ends the pause, if the attempt is a continuation that has streamed."""
        if self._paused_at is None or attempt is None or attempt is self.streamed or not attempt.first_byte:
            return
        source, target = self.streamed.placement.target, attempt.placement.target
        outcome: ResumeOutcome = "resumed" if self._failure else "grown"
        self.resumes += (Resume(outcome, source, target, attempt.first_byte - self._paused_at),)
        self.streamed, self._paused_at = attempt, None

    def give_up(
        self, attempt: Attempt | None, error: GatewayError, outcome: ResumeOutcome, why: str
    ) -> bytes:
        """Ends the answer as it would have ended with no try: in its last frames, or by raising its error."""
        self.note_progress(attempt)
        if self._paused_at is None and isinstance(error, CannotResume):  # its continuation went wrong
            self.resumes += (Resume(outcome, self.streamed.placement.target, None, 0.0, why),)
            raise GatewayError(error.status, f"the answer was cut, and not resumed to its end, as {why}")
        if self._paused_at is None:
            raise error
        pause, self._paused_at = monotonic() - self._paused_at, None
        self.resumes += (Resume(outcome, self.streamed.placement.target, None, pause, why),)
        if (failure := self._failure) is None:
            return self.reply.release(self._last_frame)
        message = f"{failure.message}; the answer was not resumed, as {why}"
        raise GatewayError(failure.status, message, retry_after=failure.retry_after, kind=failure.kind)

    def close(self, attempt: Attempt | None) -> None:
        """Takes the end of the job, which may have been cancelled in a pause."""
        self.note_progress(attempt)
        if self._paused_at is not None:
            pause, source = monotonic() - self._paused_at, self.streamed.placement.target
            self.resumes += (Resume("left", source, None, pause, "the request ended meanwhile"),)
