"""What changes while a job runs. It stays inside the core, which gives out only the `Outcome`."""

from time import monotonic

from corral_gateway.errors import GatewayError
from corral_gateway.inference.attempt import Attempt
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inference.fit import Refusals
from corral_gateway.inference.job import Job, Outcome, Sink, Tokens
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
        if self.job.trace is not None:
            self.job.trace.finished(outcome)
        self.sink.finish(outcome)
        return outcome
