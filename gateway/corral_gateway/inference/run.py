"""What changes while a job runs. It stays inside the core, which gives out only the `Outcome`."""

from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from corral_gateway.errors import GatewayError
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inference.fit import Refusals
from corral_gateway.inference.job import Job, Outcome, Placement, Sink, Tokens
from corral_gateway.inference.resumption import Resumption
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.ticket import Ending, Ticket
from corral_gateway.wire.dialect import Reply


class Run(Struct, eq=False):
    """The state of one job."""

    job: Job
    sink: Sink
    deadline: Deadline
    attempt: Attempt | None = None  # the latest
    attempts: int = 0
    retried: tuple[Target, ...] = ()
    failure: GatewayError | None = None  # the latest attempt's, as the caller would be told
    failed_on: LiveServer | None = None  # where that was, if the job may wait for it to come back
    ending: Ending = Ending.NEUTRAL  # what the end says about the server that holds the job
    tokens: Tokens | None = None
    waited: float = 0.0
    refusals: Refusals | None = None  # once its prompt has not fitted
    parts: list[Outcome] = []  # of a split batch, as they end
    resumption: Resumption | None = None  # once a stream that its caller has seen has stopped short
    lost: LiveServer | None = None  # the latest server that died under it
    returns: int = 0  # times that it was queued again for the servers that had failed it
    losses: int = 0  # failures that the request may have caused, after which it was to go on
    growths: int = 0
    # A plain reply that filled its context, which the caller gets if no longer one comes.
    short_reply: tuple[Attempt, bytes] | None = None

    @property
    def reply(self) -> Reply | None:
        """The reader that has counted the answer."""
        holder = self.resumption or self.attempt
        return holder.reply if holder else None

    def last_placement(self) -> Placement | None:
        """Where the answer came from, or else where the latest attempt went."""
        if self.resumption is None:
            return self.attempt.placement if self.attempt else None
        self.resumption.note_progress(self.attempt)
        return self.resumption.streamed.placement

    async def pause(self, ticket: Ticket, failure: GatewayError | None) -> None:
        """Notes that the latest attempt's stream has stopped short. Raises CannotResume if it must end so."""
        assert self.attempt is not None
        self.resumption = self.resumption or Resumption(self.attempt)
        await self.resumption.pause(self.attempt, failure)
        ticket.resumes = True  # for the scheduler, which knows no runs

    def finish(self, error: GatewayError | None, tail: bytes = b"") -> Outcome:
        attempt, reply, resumption = self.attempt, self.reply, self.resumption
        if resumption is not None:
            resumption.close(attempt)
        outcome = Outcome(
            error,
            tail,
            reply.plain_type if reply else None,
            self.job.served_model,
            self.last_placement(),
            self.attempts,
            self.retried,
            self.tokens,
            self.waited,
            attempt.first_byte if attempt else None,
            monotonic(),
            reply.usage.durations if reply else None,
            reply.usage.load if reply else None,
        )
        if resumption is not None:
            outcome = replace(outcome, first_byte=resumption.first_byte, resumes=resumption.resumes)
        if self.parts:
            outcome = _with_parts(outcome, self.parts)
        if self.job.trace is not None:
            self.job.trace.finished(outcome)
        self.sink.finish(outcome)
        return outcome


def _with_parts(outcome: Outcome, parts: list[Outcome]) -> Outcome:
    """The outcome of a batch as one request: its place is that of the part that says most about its end."""
    placements = [part.placement for part in parts if part.placement]
    if outcome.error is None:
        placement: Placement | None = max(placements, key=lambda each: (each.truncated, each.context or 0))
    else:
        placement = parts[-1].placement and replace(parts[-1].placement, truncated=False)
    return replace(
        outcome,
        placement=placement,
        attempts=bool(placements) + sum(max(part.attempts - 1, 0) for part in parts),
        retried=tuple(target for part in parts for target in part.retried),
        waited=outcome.waited + sum(part.waited for part in parts),
        parts=tuple(parts),
    )
