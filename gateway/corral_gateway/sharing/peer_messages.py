"""What gateways tell each other. It holds names, counts and checksums, and Valkey does not store it."""

import msgspec

from corral_gateway.scheduling.fleet import LoadOptions

Place = tuple[str, str]  # a server's name, and a model's weights


class Took(msgspec.Struct, array_like=True):
    id: int
    place: Place
    load_options: LoadOptions
    chain: list[int]
    size: int
    tokens: float
    output: float
    evicts: str | None


class Freed(msgspec.Struct, array_like=True):
    id: int
    done: bool
    output: int = 0
    timing: tuple[float | None, float | None, float | None] | None = None
    first_byte_after: float | None = None


class Claim(msgspec.Struct, array_like=True):
    """One of its requests waits to load another model in this one's place."""

    place: Place
    waited: float


class Beat(msgspec.Struct, array_like=True):
    holds: list[int]
    claims: list[Claim]


class News(msgspec.Struct, array_like=True):
    wanted: list[list[Took]]  # by slot counter; the script says how many of each were granted
    freed: list[Freed]
    beat: Beat | None = None
