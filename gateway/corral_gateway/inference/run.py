"""What changes while a job runs. It stays inside the core, which gives out only the `Outcome`."""

from time import monotonic

from msgspec.structs import replace

from corral_gateway.errors import GatewayError
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inference.fit import Refusals
from corral_gateway.inference.job import Job, Outcome, Placement, Sink, Tokens
from corral_gateway.inventory.catalog import Target
from corral_gateway.scheduling.ticket import Ending


class Run:
    """The state of one job."""

    __slots__ = (
        "attempt",
        "attempts",
        "deadline",
        "ending",
        "failure",
        "job",
        "parts",
        "refusals",
        "retried",
        "sink",
        "tokens",
        "waited",
    )

    def __init__(self, job: Job, sink: Sink, deadline: Deadline) -> None:
        self.job, self.sink, self.deadline = job, sink, deadline
        self.attempt: Attempt | None = None  # the latest
        self.attempts = 0
        self.retried: tuple[Target, ...] = ()
        self.failure: GatewayError | None = None  # the latest attempt's, as the caller would be told
        self.ending = Ending.NEUTRAL  # what the end says about the server that holds the job
        self.tokens: Tokens | None = None
        self.waited = 0.0
        self.refusals: Refusals | None = None  # once its prompt has not fitted
        self.parts: list[Outcome] = []  # of a split batch, as they end

    def finish(self, error: GatewayError | None, tail: bytes = b"") -> Outcome:
        attempt = self.attempt
        reply = attempt.reply if attempt else None
        outcome = Outcome(
            error,
            tail,
            reply.plain_type if reply else None,
            self.job.served_model,
            attempt.placement if attempt else None,
            self.attempts,
            self.retried,
            self.tokens,
            self.waited,
            attempt.first_byte if attempt else None,
            monotonic(),
            reply.usage.durations if reply else None,
        )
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
