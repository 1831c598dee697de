"""What a failure means to the scheduler, and what the scheduler's denial means to the client."""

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
from corral_gateway.inference.call import Call
from corral_gateway.scheduling.ticket import Denial, Ending, Ticket

_ENDINGS = {
    Unreachable: Ending.UNREACHABLE,
    ConnectionLost: Ending.CUT,
    UpstreamTimeout: Ending.HUNG,
    Unsupported: Ending.UNFIT,
}
_CRASH = re.compile(r"runner (has unexpectedly )?stopped|encountered while running the model")


def ending_of(refusal: GatewayError) -> Ending:
    if not isinstance(refusal, UpstreamError):
        return Ending.NEUTRAL
    return _ENDINGS.get(type(refusal)) or (
        Ending.CRASHED if _CRASH.search(refusal.message) else Ending.FAILED
    )


def denial(call: Call, ticket: Ticket) -> GatewayError:
    if ticket.denial is Denial.QUEUE_FULL:
        # About when one of those ahead will have started.
        capacity = ticket.plan.backends[0][0].server_model.model.capacity
        pause = min(math.ceil(1 / capacity), 60) if capacity > 1e-3 else 5
        return GatewayError(
            503,
            f"too many requests are waiting for model '{call.request.model}'",
            retry_after=pause,
            cause="queue_full",
        )
    if ticket.denial is Denial.REVOKED:
        return revoked()
    return call.failure or unavailable(call)


def revoked() -> GatewayError:
    return GatewayError(401, "the API key was revoked, or lost this model, while this request waited")


def unavailable(call: Call) -> GatewayError:
    servers = {target.server: None for target in call.served_model.targets}
    out = [f"{s.title} ({s.problem or 'draining'})" for s in servers if s.problem or s.endpoint.drain]
    why = f"every server that has it is down: {', '.join(out[:5])}" if out else "no server has it"
    return GatewayError(503, f"model '{call.request.model}' is unavailable: {why}", retry_after=2)
