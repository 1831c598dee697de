"""Holding a request to its key's limits: reserved by estimate, and settled by count."""

import math
from time import monotonic

from corral_gateway.access.quota import over_limit, rate_headers, reservation
from corral_gateway.client import Client
from corral_gateway.relay.call import Call
from corral_gateway.scheduling.pace import OUTPUT
from corral_gateway.scheduling.ticket import Ticket
from corral_gateway.sharing.alone import Alone
from corral_pool.snapshot import Limits


async def reserve(sharing: Alone, call: Call, limits: Limits, ticket: Ticket) -> int:
    tokens = reservation(limits, int(ticket.tokens), _most_output(call, ticket))
    await _admit(sharing, call.client, limits, tokens)
    return tokens


async def count_request(sharing: Alone, client: Client) -> None:
    """For one that reaches a server, but takes no slot and no tokens."""
    if limits := client.caller.limits:
        await _admit(sharing, client, limits, 0)
        sharing.settle(client.caller.account, limits, 0)


async def _admit(sharing: Alone, client: Client, limits: Limits, tokens: int) -> None:
    balance = await sharing.admit(client.caller.account, limits, tokens)
    # A chat turn can make several calls, and shows the balance after the latest.
    others = [header for header in client.reply_headers if not header[0].startswith(b"x-ratelimit-")]
    client.reply_headers[:] = others + rate_headers(limits, balance)
    if not balance.admitted:
        raise over_limit(limits, balance, tokens, sharing.split)


def _most_output(call: Call, ticket: Ticket) -> float:
    """A route's `num_predict` takes the place of the client's."""
    if not (call.offer.route and ticket.most_output):
        return ticket.most_output
    bounds = (backend.options.get("num_predict", ticket.most_output) for backend in call.offer.route.backends)
    return max(bound if isinstance(bound, int | float) and bound > 0 else math.inf for bound in bounds)


def tokens_used(call: Call, ticket: Ticket) -> int:
    if (usage := call.usage) is None:
        return 0
    output: float = usage.estimated_completion if usage.completion is None else usage.completion
    if usage.prompt is None and not output and not call.ask.stream and (lease := ticket.lease):
        # A plain answer that was abandoned shows no tokens, but the server has been writing them.
        output = min(
            (monotonic() - lease.began) / lease.option.lane.pace.seconds(OUTPUT), _most_output(call, ticket)
        )
    return int((ticket.tokens if usage.prompt is None else usage.prompt) + output)
