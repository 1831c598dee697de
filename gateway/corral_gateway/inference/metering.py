"""Holding a request to its key's limits: reserved by estimate, and settled by count."""

import math
from time import monotonic

from corral_gateway.access.quota import over_limit, rate_headers, reservation
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.call import Call
from corral_gateway.scheduling.speed import OUTPUT
from corral_gateway.scheduling.ticket import Ticket
from corral_gateway.sharing.local import LocalCoordinator
from corral_pool.snapshot import Limits


async def reserve(sharing: LocalCoordinator, call: Call, limits: Limits, ticket: Ticket) -> int:
    tokens = reservation(limits, int(ticket.tokens), _most_output(call, ticket))
    await _admit(sharing, call.exchange, limits, tokens)
    return tokens


async def count_request(sharing: LocalCoordinator, exchange: HttpExchange) -> None:
    """For one that reaches a server, but takes no slot and no tokens."""
    if limits := exchange.caller.limits:
        await _admit(sharing, exchange, limits, 0)
        sharing.settle(exchange.caller.account, limits, 0)


async def _admit(sharing: LocalCoordinator, exchange: HttpExchange, limits: Limits, tokens: int) -> None:
    balance = await sharing.admit(exchange.caller.account, limits, tokens)
    # A chat turn can make several calls, and shows the balance after the latest.
    others = [header for header in exchange.reply_headers if not header[0].startswith(b"x-ratelimit-")]
    exchange.reply_headers[:] = others + rate_headers(limits, balance)
    if not balance.admitted:
        raise over_limit(limits, balance, tokens, sharing.split)


def _most_output(call: Call, ticket: Ticket) -> float:
    """A route's `num_predict` takes the place of the client's."""
    if not (call.served_model.route and ticket.most_output):
        return ticket.most_output
    bounds = (
        backend.options.get("num_predict", ticket.most_output) for backend in call.served_model.route.backends
    )
    return max(bound if isinstance(bound, int | float) and bound > 0 else math.inf for bound in bounds)


def tokens_used(call: Call, ticket: Ticket) -> int:
    if (usage := call.usage) is None:
        return 0
    output: float = usage.estimated_completion if usage.completion is None else usage.completion
    if usage.prompt is None and not output and not call.request.stream and (lease := ticket.lease):
        # A plain answer that was abandoned shows no tokens, but the server has been writing them.
        output = min(
            (monotonic() - lease.began) / lease.candidate.server_model.speed.seconds(OUTPUT),
            _most_output(call, ticket),
        )
    return int((ticket.tokens if usage.prompt is None else usage.prompt) + output)
