"""The messages that gateways publish to each other: names, counts and checksums, which Valkey does not store.

They are sent as arrays, and two releases read them during a rolling upgrade, so fields keep their order.
"""

import msgspec

from corral_gateway.scheduling.fleet import LoadOptions

ServerModelId = tuple[str, str]  # a server's name, and a model's weights


class SlotAcquired(msgspec.Struct, array_like=True):
    """A request has begun on a server."""

    id: int
    server_model: ServerModelId
    load_options: LoadOptions  # with `num_ctx`
    prefix_chain: list[int]
    prefix_size: int
    tokens: float
    output: float
    evicts: str | None
    streams: bool = True
    slots: int = 1  # how many the sender has seen that model use there
    extra: bool = False  # it tries one more


class SlotReleased(msgspec.Struct, array_like=True):
    """The request with this id has ended."""

    id: int
    done: bool
    output: int = 0
    timing: tuple[float | None, float | None, float | None] | None = None
    first_byte_after: float | None = None
    total: float | None = None
    cached_share: float | None = None
    unloads: bool = False


class SwapClaim(msgspec.Struct, array_like=True):
    """A request waits to load another model in this one's place."""

    server_model: ServerModelId
    waited: float


class Heartbeat(msgspec.Struct, array_like=True):
    """All that the sender holds, which makes up for any message that was lost."""

    slot_ids: list[int]
    claims: list[SwapClaim]


class PeerMessage(msgspec.Struct, array_like=True):
    """What one call to Valkey publishes to the other gateways."""

    requested: list[list[SlotAcquired]]  # by slot counter; the script says how many of each were granted
    released: list[SlotReleased]
    heartbeat: Heartbeat | None = None
