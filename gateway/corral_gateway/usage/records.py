"""What passes between a gateway and its ledger.

Replicas of two releases exchange these during an upgrade: a new field needs a default.
"""

from collections.abc import Iterator
from typing import Literal, Protocol

from msgspec import Struct

from corral_gateway.access.budgets import Spender, spenders

Field = Literal["key", "team", "user", "model", "endpoint", "day"]
NAMES = ("key", "account", "team", "user", "model", "endpoint")  # the fields of a `Use` besides its time
COUNTS = ("requests", "prompt_tokens", "completion_tokens")
LEDGER = "the usage ledger"  # as errors name it
READER_KEPT_SECONDS = 30.0  # a gateway counts among the readers for this long after it has read
WRITER_KEPT_SECONDS = 30 * 86400  # a batch that is repeated later than this would count twice


class Use(Struct, frozen=True, array_like=True):
    """Who used what, and in which hour."""

    hour: int  # its start, in seconds since 1970
    day: str  # such as 2027-01-31, in the gateway's time zone
    key: str  # the caller's name
    account: str  # whose budget it counts against: the key, or the Secret that covers a ServiceAccount
    team: str
    user: str | None  # None for a key that names no people; empty for the person that the unnamed share
    model: str
    endpoint: str

    def counters(self) -> Iterator[tuple[str, Spender]]:
        """The totals that this adds to, each as the name of a day or a month, and a spender."""
        for spender in spenders(self.account, self.team, self.user):
            yield self.day, spender
            yield self.day[:7], spender


class Counts(Struct, array_like=True):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    last_at: float = 0.0  # when the latest of them ended

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Batch(Struct, frozen=True):
    """One gateway's new usage, which may be none, and what it wants to read once that is stored."""

    writer: str  # names one run of one gateway
    number: int  # rises with each batch that has rows. One that the ledger has had is not stored again
    rows: list[tuple[Use, Counts]]  # no `Use` comes twice
    periods: tuple[str, ...] = ()  # the day and the month whose totals it wants, if it has a use for any
    cursor: str = ""  # of its last reading of these periods
    is_last: bool = False  # the gateway stops, and no longer counts among the readers


class Reading(Struct, frozen=True):
    """The totals that have changed since a batch's cursor. They include that batch."""

    totals: list[tuple[str, Spender, int]] = []  # a period's name, a spender, and its tokens
    cursor: str = ""
    is_whole: bool = False  # these are all the totals, as the cursor was empty or not this database's
    readers: int = 1  # the gateways that have asked for totals in the last 30 seconds, this one included


class Query(Struct, frozen=True):
    """Sums the hours that begin from `start` up to, but not at, `end`."""

    start: int
    end: int
    by: tuple[Field, ...] = ()
    key: str | None = None  # only this caller's
    user: str | None = None  # only this person's


# The fields of a query's `by`, then `requests`, `prompt_tokens` and `completion_tokens`.
Row = dict[str, str | int]


class Ledger(Protocol):
    """Every call ends in bounded time, and fails with a GatewayError of 503 that names the cause."""

    async def exchange(self, batch: Batch) -> Reading: ...

    async def query(self, query: Query) -> list[Row]:
        """One row for each combination of the fields in `by`, sorted by them. No usage gives no row.

        A `user` is empty where none was named. Too many rows give 400.
        """

    async def last_uses(self) -> dict[str, float]:
        """When each account was last used."""

    async def aclose(self) -> None: ...
