"""What is kept of one request. It holds no text of the client's."""

import time

import msgspec

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.call import Call
from corral_gateway.wire.usage import estimate_tokens

_CAUSES = {
    400: "bad_request",
    401: "bad_key",
    403: "forbidden",
    404: "unknown_model",
    413: "too_large",
    415: "bad_request",
    429: "over_limit",
    503: "unavailable",
}


class Entry(msgspec.Struct, gc=False):
    """Times are in milliseconds, and null where they cannot be told."""

    time: float  # Unix, at its end
    id: str
    caller: str
    path: str
    status: int  # how it ended, which for a stream may differ from the status sent
    refusal: str = ""  # why the gateway itself turned it away
    route: str = ""
    model: str = ""  # the one that ran
    endpoint: str = ""
    server: str = ""
    reason: str = ""
    attempts: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False
    wait_ms: int = 0
    load_ms: int | None = None
    prompt_ms: int | None = None
    output_ms: int | None = None
    first_token_ms: int | None = None
    total_ms: int = 0


def refused_entry(exchange: HttpExchange, refusal: GatewayError) -> Entry:
    """For a request that never got as far as a model."""
    status = refusal.status
    return Entry(
        time.time(), exchange.id.decode(), exchange.caller.name, exchange.path, status, _cause(refusal)
    )


def call_entry(call: Call, now: float) -> Entry:
    exchange, served_model, target, usage = call.exchange, call.served_model, call.target, call.usage
    entry = Entry(time.time(), exchange.id.decode(), exchange.caller.name, exchange.path, call.status)
    entry.wait_ms, entry.total_ms = int(1000 * call.waited), int(1000 * (now - call.began))
    entry.attempts, entry.route = call.attempts, served_model.route.name if served_model.route else ""
    if target is None:
        entry.model, entry.refusal = served_model.name, _cause(call.refusal) if call.refusal else ""
    else:
        entry.model, entry.reason = target.label, call.reason
        entry.refusal = call.refusal.cause if call.refusal else ""  # it can time out in the queue for a retry
        entry.endpoint, entry.server = target.server.endpoint.name, target.server.config.name
    if call.first_byte is not None:
        entry.first_token_ms = int(1000 * (call.first_byte - call.began))
        # With no word from the server, a load counts as part of the prompt's time.
        entry.prompt_ms = int(1000 * (call.first_byte - call.sent_at))
        entry.output_ms = int(1000 * (now - call.first_byte))
    if usage is not None:
        prompt, completion = usage.prompt, usage.completion
        entry.prompt_tokens = estimate_tokens(call.request.prompt) if prompt is None else prompt
        entry.completion_tokens = usage.estimated_completion if completion is None else completion
        entry.estimated = (prompt is None and entry.prompt_tokens > 0) or (
            completion is None and usage.pieces > 0
        )
        if usage.durations:
            entry.load_ms, entry.prompt_ms, entry.output_ms = [int(1000 * part) for part in usage.durations]
    return entry


def _cause(refusal: GatewayError) -> str:
    return refusal.cause or _CAUSES.get(refusal.status, "")
