"""Counting a job's tokens, and charging them to its caller: reserved by estimate, and settled by count."""

import math

from corral_gateway.access.keys import Caller
from corral_gateway.access.quota import over_limit, reservation
from corral_gateway.inference.job import Outcome, Sink, Tokens
from corral_gateway.inference.plans import JobTicket
from corral_gateway.scheduling.speed import OUTPUT
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.wire.dialect import Reply
from corral_pool.snapshot import Limits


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
        prompt, completion, usage.prompt is None and prompt > 0, usage.completion is None and completion > 0
    )


def total(parts: list[Outcome]) -> Tokens | None:
    """What the parts of a batch used together. None if no server did any work."""
    used = [part.tokens for part in parts if part.tokens]
    if not used:
        return None
    return Tokens(sum(each.prompt for each in used), 0, any(each.prompt_estimated for each in used), False)


async def reserve(coordinator: LocalCoordinator, ticket: JobTicket, limits: Limits, sink: Sink) -> int:
    """Takes an estimate from the caller's quota, or raises 429. `settle` must follow."""
    tokens = reservation(limits, int(ticket.tokens), longest_answer(ticket))
    await _admit(coordinator, ticket.caller, limits, tokens, sink)
    return tokens


def settle(
    coordinator: LocalCoordinator, account: str, limits: Limits, reserved: int, used: Tokens | None
) -> None:
    """Replaces the reservation with what was used."""
    coordinator.settle(account, limits, (used.prompt + used.completion if used else 0) - reserved)


async def count_request(coordinator: LocalCoordinator, caller: Caller, sink: Sink) -> None:
    """Charges a request that reaches a server, but takes no slot and no tokens."""
    if caller.limits:
        await _admit(coordinator, caller.account, caller.limits, 0, sink)
        coordinator.settle(caller.account, caller.limits, 0)


async def _admit(
    coordinator: LocalCoordinator, account: str, limits: Limits, tokens: int, sink: Sink
) -> None:
    balance = await coordinator.admit(account, limits, tokens)
    sink.show_balance(limits, balance)
    if not balance.admitted:
        raise over_limit(limits, balance, tokens, coordinator.split)


def longest_answer(ticket: JobTicket) -> float:
    """The longest that the answer can be. A route's `num_predict` takes the place of the client's."""
    route = ticket.served_model.route
    if not (route and ticket.max_output):
        return ticket.max_output
    bounds = (backend.options.get("num_predict", ticket.max_output) for backend in route.backends)
    return max(bound if isinstance(bound, int | float) and bound > 0 else math.inf for bound in bounds)
