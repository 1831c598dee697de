"""Counting a job's work: the most tokens that its answer can have, and the tokens and time that it used."""

import math

from corral_gateway.inference.job import Outcome, Tokens
from corral_gateway.inference.plans import JobTicket
from corral_gateway.scheduling.speed import OUTPUT, Timing
from corral_gateway.wire.dialect import Reply


def tokens_used(reply: Reply | None, ticket: JobTicket, now: float) -> Tokens | None:
    """The server's counts, or else estimates. None if no server did any work."""
    if reply is None:
        return None
    usage = reply.usage
    prompt = int(ticket.tokens) if usage.prompt is None else usage.prompt
    completion = usage.estimated_completion if usage.completion is None else usage.completion
    if not (reply.finished or completion or ticket.job.request.stream) and (lease := ticket.lease):
        # A plain answer that was abandoned shows no tokens, but the server has been writing them.
        written = (now - lease.began) / lease.candidate.server_model.speed.seconds(OUTPUT)
        completion = int(min(written, longest_answer(ticket)))
    return Tokens(
        prompt,
        completion,
        usage.prompt is None and prompt > 0,
        usage.completion is None and completion > 0,
        usage.cached,
    )


def timing(reply: Reply | None) -> Timing:
    """What the server has said of its work. The scheduler goes by the clock for the rest."""
    if reply is None:
        return Timing()
    usage = reply.usage
    load, prompt, output = usage.durations or (None, None, None)
    cached_share = usage.cached / usage.prompt if usage.prompt and usage.cached is not None else None
    return Timing(load, prompt, output, usage.total_duration, cached_share)


def total(parts: list[Outcome]) -> Tokens | None:
    """What the parts of a batch used together. None if no server did any work."""
    used = [part.tokens for part in parts if part.tokens]
    if not used:
        return None
    return Tokens(sum(each.prompt for each in used), 0, any(each.prompt_estimated for each in used), False)


def longest_answer(ticket: JobTicket) -> float:
    """The longest that the answer can be. A route's `num_predict` takes the place of the client's."""
    route = ticket.served_model.route
    if not (route and ticket.max_output):
        return ticket.max_output
    bounds = (backend.options.get("num_predict", ticket.max_output) for backend in route.backends)
    return max(bound if isinstance(bound, int | float) and bound > 0 else math.inf for bound in bounds)
