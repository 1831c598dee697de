"""One request on its way through the relay."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import Header, HttpExchange
from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.scheduling.fleet import LoadOptions
from corral_gateway.scheduling.ticket import Ticket
from corral_gateway.wire.dialect import Operation, ParsedRequest
from corral_gateway.wire.usage import Usage
from corral_pool.snapshot import Timeouts

if TYPE_CHECKING:
    from corral_gateway.telemetry.spans import Trace

_DEFAULT_TIMEOUTS = Timeouts()


@dataclass(slots=True, eq=False)
class Call:
    exchange: HttpExchange
    operation: Operation
    request: ParsedRequest
    served_model: ServedModel
    size: int  # of the body
    began: float
    load_options: LoadOptions = ()  # the client's
    ticket: Ticket | None = None
    decided: asyncio.Future[None] | None = None
    waited: float = 0.0  # for slots
    attempts: int = 0
    trace: "Trace | None" = None
    # Of the latest attempt.
    target: Target | None = None
    reason: str = ""
    sent_at: float = 0.0
    cached_share: float = 0.0  # of the prompt, as the scheduler expects
    plain_type: bytes | None = None
    usage: Usage | None = None  # None if the server did no work
    first_byte: float | None = None
    failure: GatewayError | None = None
    refusal: GatewayError | None = None  # what the client was told
    status: int = 500  # how it ended, which for a stream may differ from the status sent

    @property
    def timeouts(self) -> Timeouts:
        return self.served_model.route.timeouts if self.served_model.route else _DEFAULT_TIMEOUTS

    def reply_headers(self) -> list[Header]:
        if self.target is None:
            return []
        headers = [(b"x-corral-endpoint", self.target.server.title.encode())]
        return [*headers, (b"x-corral-reason", self.reason.encode())] if self.reason else headers
