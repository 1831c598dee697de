"""Ending a request from outside its route, wherever its reply has got to."""

import contextlib

from corral_gateway.client import Client
from corral_gateway.errors import Refusal
from corral_gateway.outlet import STATE_KEY
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.operations import dialect_of

SHUTTING_DOWN = Refusal(503, "the gateway shut down before the answer was complete", retry_after=1)
_NAMED_EVENTS = ("/v1/chat", "/v1/agent/run")


async def end_with(client: Client, refusal: Refusal) -> None:
    if client.scope["state"][STATE_KEY].is_closing():
        return
    dialect = dialect_of(client.path)
    with contextlib.suppress(RuntimeError):  # uvicorn's word for a reply that had just ended
        if client.started and client.path in _NAMED_EVENTS:
            await client.write(named_event(b"error", dialect.error_body(refusal)), last=True)
        else:
            await dialect.refuse(client, refusal)
