"""What a failure means: whether to retry, whom to blame, and what to tell the caller. Pure."""

import hashlib
import math
import re

from corral_gateway.errors import (
    ConnectionLost,
    GatewayError,
    Unreachable,
    Unsupported,
    UpstreamError,
    UpstreamTimeout,
)
from corral_gateway.inference.job import Job
from corral_gateway.inference.plans import JobTicket, TargetCandidate, candidate_of
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.scheduling.scheduler import MOST_CRASHES
from corral_gateway.scheduling.ticket import NO_SERVER_FAULT, Denial, Ending, Lease

QUARANTINE_SECONDS = 60
_MOST_QUARANTINED = 1024
_SMALLEST_DEFAULT_CONTEXT = 2048
_DOES_NOT_FIT = "does_not_fit"

_ENDINGS: dict[type[GatewayError], Ending] = {
    Unreachable: Ending.UNREACHABLE,
    ConnectionLost: Ending.CUT,
    UpstreamTimeout: Ending.HUNG,
    Unsupported: Ending.UNFIT,
}
_CRASH = re.compile(r"runner (has unexpectedly )?stopped|encountered while running the model")
# Ollama's and llama.cpp's words for too little memory. A runner is killed by the kernel for lack of it.
_NO_MEMORY = re.compile(
    r"requires more \w+ memory|out ?of ?(device )?memory|(not enough|insufficient) memory|memory layout"
    r"|(alloc|allocation) failed|(failed|unable) to allocate|failed to reserve graph|too large for"
    r"|terminated: signal: killed|failed to load, this may be due to resource limitations",
    re.IGNORECASE,
)


def may_retry(ticket: JobTicket, *, was_seen: bool) -> bool:
    """Whether a job goes back to the queue after an UpstreamError. No other error is ever retried.

    It does unless its caller has seen a part of the answer. The scheduler then denies it if no untried
    server is left, after `choices.TRIES` failures, or after `MOST_CRASHES` crashes.
    """
    return not (was_seen or ticket.background)


def ending_of(error: GatewayError, lease: Lease, *, background: bool) -> Ending:
    """What the error says about the server, for its breakers."""
    ending = _ENDINGS.get(type(error), Ending.NEUTRAL)
    if type(error) is UpstreamError:
        candidate = candidate_of(lease)
        has_fitted = not lease.cold and lease.runner.load_options == candidate.load_options
        if not has_fitted and _NO_MEMORY.search(error.message) and _costly_options(candidate):
            return Ending.TOO_LARGE
        return Ending.CRASHED if _CRASH.search(error.message) else Ending.FAILED
    # Only the breaker keeps the scheduler from trying its own load again at every probe.
    is_refused_load = background and ending in NO_SERVER_FAULT and not error.cause
    return Ending.FAILED if is_refused_load else ending


def _costly_options(candidate: TargetCandidate) -> list[str]:
    """The client's own load options that can make a model need more memory than it usually does."""
    server_model = candidate.server_model
    usual = server_model.context or server_model.host.default_context or _SMALLEST_DEFAULT_CONTEXT
    return [
        f"{name} {value:.0f}"
        for name, value in candidate.client_options
        if name not in ("num_thread", "use_mmap") and (name != "num_ctx" or value > usual)
    ]


def too_large(job: Job, candidate: TargetCandidate, error: UpstreamError) -> GatewayError:
    options = " and ".join(_costly_options(candidate))
    message = f"model '{job.request.model}' does not fit into memory with {options}: {error.message}"
    return GatewayError(400, message, cause=_DOES_NOT_FIT)


def denial(ticket: JobTicket, failure: GatewayError | None) -> GatewayError:
    """Why the scheduler gave the job no slot. `failure` is that of its latest attempt."""
    model = ticket.job.request.model
    if ticket.denial is Denial.QUEUE_FULL:
        # The pause lasts until about one of those ahead will have started.
        capacity = ticket.plan.backends[0][0].server_model.model.capacity if ticket.plan.backends else 0
        pause = min(math.ceil(1 / capacity), 60) if capacity > 1e-3 else 5
        message = f"too many requests are waiting for model '{model}'"
        return GatewayError(503, message, retry_after=pause, cause="queue_full")
    if ticket.denial is Denial.REVOKED:
        return revoked()
    return failure or unavailable(model, ticket.served_model)


def revoked() -> GatewayError:
    return GatewayError(401, "the API key was revoked, or lost this model, while this request waited")


def unavailable(model: str, served_model: ServedModel) -> GatewayError:
    servers = {target.server: None for target in served_model.targets}
    out = [f"{s.title} ({s.problem or 'draining'})" for s in servers if s.problem or s.endpoint.drain]
    why = f"every server that has it is down: {', '.join(out[:5])}" if out else "no server has it"
    return GatewayError(503, f"model '{model}' is unavailable: {why}", retry_after=2)


class Quarantine:
    """Refuses, for a while, a repeat of a job that harmed every server it met.

    SDKs retry by themselves. A prompt that crashes runners would crash the rest, and a load that does not
    fit may first evict every other model.
    """

    def __init__(self) -> None:
        self._held: dict[object, tuple[float, str]] = {}  # until when, and why

    def note(self, ticket: JobTicket, failure: GatewayError | None, now: float) -> None:
        """Takes a job that has ended without an answer."""
        if ticket.crashes >= MOST_CRASHES:
            self._hold(
                _prompt_key(ticket), f"this prompt has just crashed the model on {MOST_CRASHES} servers", now
            )
        elif failure and failure.cause == _DOES_NOT_FIT and ticket.denial is Denial.UNAVAILABLE:
            self._hold(_options_key(ticket), failure.message, now)

    def check(self, ticket: JobTicket, now: float) -> None:
        while self._held and next(iter(self._held.values()))[0] <= now:
            del self._held[next(iter(self._held))]
        if not self._held:
            return
        if held := self._held.get(_options_key(ticket)):
            raise GatewayError(400, held[1], cause=_DOES_NOT_FIT)
        if held := self._held.get(_prompt_key(ticket)):
            raise GatewayError(503, held[1], retry_after=QUARANTINE_SECONDS, cause="quarantined")

    def _hold(self, key: object, reason: str, now: float) -> None:
        self._held.pop(key, None)  # so that the earliest to end stays first
        self._held[key] = now + QUARANTINE_SECONDS, reason
        if len(self._held) > _MOST_QUARANTINED:
            del self._held[next(iter(self._held))]


def _prompt_key(ticket: JobTicket) -> object:
    return ticket.served_model.name, hashlib.sha256(ticket.job.request.prompt).digest()


def _options_key(ticket: JobTicket) -> object:
    return ticket.served_model.name, ticket.caller, ticket.load_options
