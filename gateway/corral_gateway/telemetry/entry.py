"""What is kept of one request. The client's text in it is its own id, its person, and an unknown model."""

import time

import msgspec

from corral_gateway.errors import Aborted, GatewayError, UnknownModel, UpstreamError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.job import Outcome, Resume
from corral_gateway.wire.operations import OPERATIONS
from corral_pool.resources.errors import shown

_CAUSES = {
    400: "bad_request",
    401: "bad_key",
    403: "forbidden",
    404: "not_found",
    405: "not_found",
    409: "bad_request",
    413: "too_large",
    415: "bad_request",
    429: "over_limit",
    501: "not_found",
    503: "unavailable",
}
_ABORTS = {408: "client_stalled", 503: "shutdown"}


class ResumeEntry(msgspec.Struct, gc=False):
    """One stop of a request's stream. Servers are written as `endpoint/server`."""

    outcome: str
    source: str
    target: str  # empty if the stream did not go on
    pause_ms: int
    why_not: str


class Entry(msgspec.Struct, gc=False):
    """One line of the request log. Times are in milliseconds, and null where they cannot be told."""

    time: float  # Unix, at its end
    id: str
    caller: str
    path: str
    status: int  # how it ended, which for a stream may differ from the status sent
    method: str = "POST"
    client_id: str = ""
    team: str = ""
    user: str | None = None  # the client's text, so never a label
    error: str = ""  # its kind, in our own words
    refusal: str = ""  # why the gateway itself turned it away
    route: str = ""
    model: str = ""  # the one that ran
    unknown_model: str = ""  # the name that got a 404; the client's text, so never a label
    endpoint: str = ""
    server: str = ""
    reason: str = ""
    attempts: int = 0
    resumes: tuple[ResumeEntry, ...] = ()
    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False
    context: int | None = None
    truncated: bool = False
    wait_ms: int = 0
    load_ms: int | None = None
    prompt_ms: int | None = None
    output_ms: int | None = None
    server_ms: int | None = None  # all of the last attempt, also where the three above cannot be told
    first_token_ms: int | None = None
    total_ms: int = 0


def entry_for(exchange: HttpExchange, error: GatewayError | None, now: float) -> Entry:
    """The request as its client saw it. Of several jobs, counts add up, and the place is the last one's."""
    status, outcomes = error.status if error else exchange.status, exchange.outcomes
    entry = Entry(
        time.time(),
        exchange.id.decode(),
        exchange.caller.name,
        exchange.route,
        status,
        exchange.scope["method"],
        exchange.client_id,
        exchange.caller.team,
        exchange.caller.user,
    )
    entry.total_ms = int(1000 * (now - exchange.began))
    for outcome in outcomes:
        if entry.first_token_ms is None and outcome.first_byte is not None:
            entry.first_token_ms = int(1000 * (outcome.first_byte - exchange.began))
        entry.attempts += outcome.attempts
        entry.wait_ms += int(1000 * outcome.waited)
        if outcome.resumes:
            entry.resumes += tuple(map(_resume_entry, outcome.resumes))
        if (tokens := outcome.tokens) is not None:
            entry.prompt_tokens += tokens.prompt
            entry.completion_tokens += tokens.completion
            entry.estimated |= tokens.prompt_estimated or tokens.completion_estimated
    if outcomes:
        _describe_job(entry, outcomes[-1])
    if error is not None:
        last = outcomes[-1] if outcomes else None
        entry.refusal = _refusal(error, last)
        entry.error = "refused" if entry.refusal else _error_kind(error, last)
    if isinstance(error, UnknownModel) and not exchange.caller.is_own_key(error.model):
        entry.unknown_model = shown(error.model)
    return entry


def _resume_entry(resume: Resume) -> ResumeEntry:
    source, target = resume.source.server.title, resume.target.server.title if resume.target else ""
    return ResumeEntry(resume.outcome, source, target, int(1000 * resume.pause), resume.why_not)


def _describe_job(entry: Entry, outcome: Outcome) -> None:
    served_model, placement = outcome.served_model, outcome.placement
    entry.route = served_model.route.name if served_model.route else ""
    if placement is None:
        entry.model = served_model.name
        return
    server = placement.target.server
    entry.model, entry.reason = placement.target.label, placement.reason
    entry.endpoint, entry.server = server.endpoint.name, server.config.name
    entry.context, entry.truncated = placement.context, placement.truncated
    # A job that failed may have waited again after its last attempt.
    entry.server_ms = min(int(1000 * _seconds_on_servers(outcome)), max(0, entry.total_ms - entry.wait_ms))
    if outcome.first_byte is not None:
        if outcome.first_byte >= placement.at:  # else the stream began on an earlier server
            # With no word from the server, a load counts as part of the prompt's time.
            entry.prompt_ms = int(1000 * (outcome.first_byte - placement.at))
        entry.output_ms = int(1000 * (outcome.ended - outcome.first_byte))
    if outcome.durations:
        entry.load_ms, entry.prompt_ms, entry.output_ms = [int(1000 * part) for part in outcome.durations]
    elif outcome.error is None and (operation := OPERATIONS.get(entry.path)) and operation.embeds:
        # An embedding has no output, so what is not the load is the reading of its texts.
        loads = [part.load for part in outcome.parts or [outcome] if part.load is not None]
        entry.load_ms = min(int(1000 * max(loads)), entry.server_ms) if loads else None
        entry.prompt_ms = entry.server_ms - (entry.load_ms or 0)


def _seconds_on_servers(outcome: Outcome) -> float:
    """How long the last attempt took. For a split batch, how long any of its parts ran."""
    if not outcome.parts:
        return outcome.ended - outcome.placement.at if outcome.placement else 0.0
    seconds = counted_until = 0.0
    for began, ended in sorted((part.placement.at, part.ended) for part in outcome.parts if part.placement):
        seconds += max(0.0, ended - max(began, counted_until))
        counted_until = max(counted_until, ended)
    return seconds


def _error_kind(error: GatewayError, last: Outcome | None) -> str:
    """What ended a request that the gateway did not refuse. docs/logs.md explains each kind."""
    if isinstance(error, Aborted):
        return _ABORTS.get(error.status, "client_left")
    if error.kind:
        return error.kind
    if last and last.placement and last.error:
        return "server_rejected" if error.status < 500 else "server_error"
    return "gateway_error"


def _refusal(error: GatewayError, last: Outcome | None) -> str:
    """The cause, if it was the gateway that turned the request away, and not a server or the client."""
    is_servers = isinstance(error, UpstreamError) or (last and last.placement and last.error)
    return error.cause or ("" if is_servers or isinstance(error, Aborted) else _CAUSES.get(error.status, ""))
