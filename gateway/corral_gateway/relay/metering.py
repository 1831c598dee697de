"""Holding a request to its key's limits: reserved by estimate, and settled by count."""

from time import monotonic

from corral_gateway.access.quota import over_limit, rate_headers, reservation
from corral_gateway.relay.call import Call
from corral_gateway.scheduling.pace import OUTPUT
from corral_gateway.scheduling.ticket import Ticket
from corral_gateway.sharing.alone import Alone
from corral_pool.snapshot import Limits


async def reserve(sharing: Alone, call: Call, limits: Limits, ticket: Ticket) -> int:
    tokens = reservation(limits, int(ticket.tokens), ticket.most_output)
    balance = await sharing.admit(call.client.caller.account, limits, tokens)
    call.client.reply_headers += rate_headers(limits, balance)
    if not balance.admitted:
        raise over_limit(limits, balance, tokens, sharing.split)
    return tokens


def tokens_used(call: Call, ticket: Ticket) -> int:
    if (usage := call.usage) is None:
        return 0
    output: float = usage.estimated_completion if usage.completion is None else usage.completion
    if usage.prompt is None and not output and not call.ask.stream and (lease := ticket.lease):
        # A plain answer that was abandoned shows no tokens, but the server has been writing them.
        output = min((monotonic() - lease.began) / lease.option.lane.pace.seconds(OUTPUT), ticket.most_output)
    return int((ticket.tokens if usage.prompt is None else usage.prompt) + output)
