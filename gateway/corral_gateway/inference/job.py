"""What goes into `Inference.run`, and what comes out."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from corral_gateway.access.keys import Caller
from corral_gateway.access.quota import Balance
from corral_gateway.errors import GatewayError, ResumeOutcome
from corral_gateway.inference.routing import ModelSource
from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.scheduling.ticket import Ticket
from corral_gateway.wire.dialect import Operation, ParsedRequest
from corral_pool.snapshot import Limits, Timeouts

_DEFAULT_TIMEOUTS = Timeouts()


def timeouts_of(served_model: ServedModel) -> Timeouts:
    return served_model.route.timeouts if served_model.route else _DEFAULT_TIMEOUTS


class Part(Struct, frozen=True):
    """What a job knows of the batch that it is a part of. That has been admitted, and is charged for it."""

    source: ModelSource
    batch_digest: bytes  # of all its texts
    tokens_after: float = 0.0  # estimated, in the texts that no part has taken yet


class Job(Struct, frozen=True):
    """One request for a model's work."""

    operation: Operation
    request: ParsedRequest
    served_model: ServedModel
    caller: Caller
    size: int = 0  # of the body, which counts against a bound while the job waits
    upstream_headers: Mapping[str, str] = {}  # the client's headers that a server may see
    trace: "Trace | None" = None
    # For a load that the scheduler has placed by itself: the ticket whose slot the job takes over.
    placed: Ticket | None = None
    part: Part | None = None


class Tokens(Struct, frozen=True):
    """What a job used. Quotas, metrics, the log and chats all take this one count."""

    prompt: int
    completion: int
    prompt_estimated: bool
    completion_estimated: bool
    cached: int | None = None  # of the prompt's, if the server says


class Placement(Struct, frozen=True):
    """Where one attempt went."""

    target: Target
    reason: str  # why the scheduler chose it
    at: float
    cached_share: float = 0.0  # of the prompt, as the scheduler expects
    context: int | None = None  # if it is known
    truncated: bool = False  # the prompt did not fit, and was cut as asked


class Resume(Struct, frozen=True):
    """What became of a stream that stopped short after its caller had seen a part."""

    outcome: ResumeOutcome
    source: Target  # where it stopped
    target: Target | None = None  # where it went on, if it did
    pause: float = 0.0  # seconds from noticing the stop until it went on, or was given up
    why_not: str = ""  # in our own words, with no text of the request or of a server


class Outcome(Struct, frozen=True):
    """How a job ended. Its times are those of the monotonic clock."""

    error: GatewayError | None
    tail: bytes  # what the sink has not had: the end of a stream, or the whole of a plain reply
    content_type: bytes | None  # of a plain reply, if it is not the dialect's JSON
    served_model: ServedModel
    placement: Placement | None  # of the last attempt
    attempts: int
    retried: tuple[Target, ...]  # those that failed, and were followed by another
    tokens: Tokens | None  # None if no server did any work
    waited: float  # seconds, for its key's turn and for slots
    first_byte: float | None
    ended: float
    durations: tuple[float, float, float] | None  # the server's own seconds to load, to read and to write
    load: float | None = None  # the first of those, for an embedding, of which a server tells no other
    parts: "tuple[Outcome, ...]" = ()  # of a batch that was split, which the other fields sum up
    resumes: tuple[Resume, ...] = ()


class Sink:
    """Takes a job's reply, in the dialect of its operation. This one discards it."""

    def show_balance(self, limits: Limits, balance: Balance) -> None:
        """What is left of the caller's quota, whether or not that was enough."""

    def waiting(self, served_model: ServedModel) -> None:
        """The job waits for its caller's turn or for a slot, at its start or again."""

    def placed(self, placement: Placement) -> None:
        """The job has a slot, for its first attempt or another."""

    def check(self, body: bytes) -> None:
        """Sees a whole plain reply. Raises an UpstreamError if it is of no use, which fails the attempt."""

    def start(self, placement: Placement, raw_type: bytes | None) -> None:
        """A stream begins. With `raw_type` it is plain bytes of that content type, and has no frames."""

    async def keep_alive(self, placement: Placement, frames: bytes) -> None:
        """Takes frames that only show that the server is working. They can come before any `start`."""

    def write_now(self, frames: bytes) -> bool:
        """Takes whole frames if that needs no wait. If it returns False, they go to `write`."""
        return False

    async def write(self, frames: bytes) -> None:
        """Takes whole frames. While this waits, the server is slowed and its deadline stands still."""

    def restart(self) -> bool:
        """Forgets a stream that broke, for another server to begin anew. False if someone has seen it."""
        return False

    def finish(self, outcome: Outcome) -> None:
        """Called exactly once, also when the job is cancelled."""


class Trace(Protocol):
    """Follows the steps of a job. Each step ends where the next begins."""

    def branch(self) -> "Trace":
        """A trace of the same request, for a job that runs beside others."""

    def waiting(self) -> None: ...

    def attempting(self, job: Job, placement: Placement) -> Mapping[str, str]:
        """Returns the headers for the server, with this attempt as their parent span."""

    def failed(self, status: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
