"""What is kept of one request. Of the client's text it holds only the name of an unknown model."""

import time

import msgspec

from corral_gateway.errors import Aborted, GatewayError, UnknownModel, UpstreamError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.job import Outcome, Resume
from corral_pool.resources.errors import shown
from corral_pool.snapshot import hash_key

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
        entry.refusal = _refusal(error, outcomes[-1] if outcomes else None)
    # A client that is set up wrongly may send its key as the name.
    if isinstance(error, UnknownModel) and hash_key(error.model.encode()) != exchange.caller.key_hash:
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
    if outcome.first_byte is not None:
        if outcome.first_byte >= placement.at:  # else the stream began on an earlier server
            # With no word from the server, a load counts as part of the prompt's time.
            entry.prompt_ms = int(1000 * (outcome.first_byte - placement.at))
        entry.output_ms = int(1000 * (outcome.ended - outcome.first_byte))
    if outcome.durations:
        entry.load_ms, entry.prompt_ms, entry.output_ms = [int(1000 * part) for part in outcome.durations]


def _refusal(error: GatewayError, last: Outcome | None) -> str:
    """The cause, if it was the gateway that turned the request away, and not a server or the client."""
    is_servers = isinstance(error, UpstreamError) or (last and last.placement and last.error)
    return error.cause or ("" if is_servers or isinstance(error, Aborted) else _CAUSES.get(error.status, ""))
