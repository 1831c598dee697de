"""What a failure means: whether to retry, whom to blame, and what to tell the caller. Pure."""

import math
import re
from collections.abc import Iterable

from corral_gateway.errors import (
    CannotResume,
    ConnectionLost,
    GatewayError,
    ResumeOutcome,
    Unreachable,
    Unsupported,
    UpstreamError,
    UpstreamTimeout,
)
from corral_gateway.inference.deadline import queue_timeout
from corral_gateway.inference.job import Job
from corral_gateway.inference.plans import JobTicket
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.scheduling.ticket import NO_SERVER_FAULT, UNCONFIRMED, Denial, Ending, Lease
from corral_gateway.wire.overflow import servers_words

DOES_NOT_FIT = "does_not_fit"
QUARANTINED = "quarantined"
_MOST_REJECTIONS = 2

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


def may_retry(ticket: JobTicket) -> bool:
    """Whether a job goes back to the queue after an UpstreamError.

    It does unless it has itself made two servers fail. The scheduler then denies it if no untried server is
    left, or after `choices.TRIES` failures.
    """
    return not (ticket.background or ticket.rejections >= _MOST_REJECTIONS)


def why_not_resumed(error: GatewayError, ticket: JobTicket) -> tuple[ResumeOutcome, str]:
    """What the error that ended a job means for its cut answer."""
    if isinstance(error, CannotResume):
        return error.outcome, error.message
    if error.cause == QUARANTINED or not may_retry(ticket):
        return "limit", "the request made servers fail twice"
    if ticket.denial in (Denial.UNAVAILABLE, Denial.QUEUE_FULL) or error.cause == "queue_timeout":
        return "no_server", "no server with the same model could take it in time"
    return "failed", f"its continuation failed with status {error.status}"


def ending_of(error: GatewayError, lease: Lease, *, background: bool) -> Ending:
    """What the error says about the server. An error reply says nothing until a check confirms it."""
    ending = _ENDINGS.get(type(error), Ending.NEUTRAL)
    if type(error) is UpstreamError:
        has_fitted = not lease.cold and lease.runner.load_options is not None
        if not has_fitted and _NO_MEMORY.search(servers_words(error.message)) and costly_options(lease):
            return Ending.TOO_LARGE
        ending = Ending.CRASHED if is_crash(error.message) else Ending.REJECTED
    # A load of our own is a minimal request. Only the breaker keeps it from being tried at every probe.
    is_refused_load = background and ending in (*NO_SERVER_FAULT, *UNCONFIRMED) and not error.cause
    return Ending.FAILED if is_refused_load else ending


def kind_of(error: UpstreamError) -> str:
    """How the server failed, in a word of ours, as its own text may quote the prompt."""
    if type(error) is not UpstreamError:
        return error.kind
    if _NO_MEMORY.search(servers_words(error.message)):
        return "server_out_of_memory"
    if is_crash(error.message):
        return "server_crashed"
    return "server_busy" if error.status in (429, 503) else error.kind


def is_crash(message: str) -> bool:
    return _CRASH.search(servers_words(message)) is not None


def costly_options(lease: Lease) -> list[str]:
    """The load options with which the model may need more memory than it usually does."""
    candidate = lease.candidate
    grown = [("num_ctx", lease.num_ctx)] if candidate.is_grown(lease.num_ctx) else []
    return [f"{name} {value:.0f}" for name, value in (*grown, *candidate.costly_options)]


def too_large(job: Job, options: Iterable[str], reason: str) -> GatewayError:
    message = f"model '{job.request.model}' does not fit into memory with {' and '.join(options)}: {reason}"
    return GatewayError(400, message, cause=DOES_NOT_FIT)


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
    too_small = [c for candidates in ticket.plan.backends for c in candidates if not c.floor_fits]
    if too_small and not failure:
        reason = f"a context of {too_small[0].server_model.contexts.no_memory_at} has just run out of it"
        return too_large(ticket.job, [f"num_ctx {too_small[0].floor}"], reason)
    waited = f" after waiting {ticket.waited:.0f} s for {ticket.awaited}" if ticket.awaited else ""
    return failure or unavailable(model, ticket.served_model, waited)


def waited_in_vain(ticket: JobTicket) -> GatewayError:
    model = ticket.job.request.model
    return queue_timeout(
        f"the route's queue timeout passed while model '{model}' waited for {ticket.awaited}"
    )


def revoked() -> GatewayError:
    return GatewayError(401, "the API key was revoked, or lost this model, while this request waited")


def unavailable(model: str, served_model: ServedModel, waited: str = "") -> GatewayError:
    servers = {target.server: None for target in served_model.targets}
    out = [f"{s.title} ({s.problem or 'draining'})" for s in servers if s.problem or s.drains]
    state = "is down" if any(server.problem for server in servers) else "drains"
    why = f"every server that has it {state}: {', '.join(out[:5])}" if out else "no server has it"
    pull = next((t for t in served_model.expected if t.declared and t.declared.problem), None)
    if pull and not out:
        assert pull.declared is not None
        why = f"endpoint {pull.server.endpoint.name} cannot pull {pull.label}: {pull.declared.problem}"
        if not (served_model.described_by or served_model.route):
            return GatewayError(404, f"model '{model}' not found: {why}", cause="unknown_model")
    return GatewayError(503, f"model '{model}' is unavailable{waited}: {why}", retry_after=2)
