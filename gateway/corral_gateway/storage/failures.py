"""How a database fails."""

from corral_gateway.errors import GatewayError


class Unavailable(GatewayError):
    """The database failed. `store` is what the caller wanted of it, such as "the chat store"."""

    def __init__(self, place: str, why: str, store: str = "the database") -> None:
        super().__init__(503, f"{store} ({place}) is unavailable: {why}", retry_after=2)
        self.place, self.why = place, why


class DiskFull(Unavailable):
    """The database failed for lack of space."""
