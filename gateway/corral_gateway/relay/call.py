"""One request on its way through the relay."""

from dataclasses import dataclass

from corral_gateway.client import Client
from corral_gateway.inventory.catalog import Offer, Target
from corral_gateway.wire.dialect import Ask, Operation
from corral_gateway.wire.usage import Usage


@dataclass(slots=True, eq=False)
class Call:
    client: Client
    operation: Operation
    ask: Ask
    offer: Offer
    began: float
    # Of the latest attempt.
    target: Target | None = None
    sent_model: str = ""
    plain_type: bytes | None = None
    usage: Usage | None = None  # None if the server did no work
    first_byte: float | None = None
    status: int = 500  # how it ended, which for a stream may differ from the status sent
