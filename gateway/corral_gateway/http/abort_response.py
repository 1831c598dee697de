"""Ending a request from outside its route, wherever its reply has got to."""

import contextlib

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.uvicorn_transport import STATE_KEY
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.operations import dialect_of

SHUTTING_DOWN = GatewayError(503, "the gateway shut down before the answer was complete", retry_after=1)
_NAMED_EVENTS = ("/v1/chat", "/v1/agent/run")


async def end_with(exchange: HttpExchange, refusal: GatewayError) -> None:
    if exchange.scope["state"][STATE_KEY].is_closing():
        return
    dialect = dialect_of(exchange.path)
    with contextlib.suppress(RuntimeError):  # uvicorn's word for a reply that had just ended
        if exchange.started and exchange.path in _NAMED_EVENTS:
            await exchange.write(named_event(b"error", dialect.error_body(refusal)), last=True)
        else:
            await dialect.refuse(exchange, refusal)
