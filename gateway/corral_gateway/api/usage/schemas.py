"""The replies about usage and keys, which the commands read too. Times are RFC 3339, in `--timezone`."""

from datetime import datetime, tzinfo
from typing import Literal

from msgspec import Struct, field

from corral_gateway.access.calendar import Period
from corral_gateway.usage.records import Row


def local_time(seconds: float, zone: tzinfo) -> str:
    return datetime.fromtimestamp(int(seconds), zone).isoformat()


class Usage(Struct, omit_defaults=True):
    start: str = field(name="from")
    end: str = field(name="to")  # the first moment that is not included
    timezone: str
    by: tuple[str, ...]
    rows: list[Row]
    unused_models: list[str] | None = None  # only if `by` has `model`


class BudgetUse(Struct):
    """`used` and `left` are None where they are not known."""

    scope: Literal["key", "team", "user"]
    period: Period
    tokens: int
    used: int | None
    left: int | None
    resets_at: str


class OwnUsage(Struct):
    key: str
    team: str
    user: str | None
    today: dict[str, int]
    this_month: dict[str, int]
    budgets: list[BudgetUse]


class KeyInfo(Struct):
    name: str
    service_account: str  # what the Secret covers, if it has no key
    admin: bool
    team: str
    models: tuple[str, ...] | None  # None for all
    priority: int
    limits: dict[str, int]  # by the name of the Secret's entry
    user_header: str
    budgets: list[BudgetUse]  # its own and each person's
    last_used_at: str | None
    expires_at: str | None
    is_expired: bool


class TeamInfo(Struct):
    name: str
    keys: int
    budgets: list[BudgetUse]
    problem: str


class KeyList(Struct):
    timezone: str
    keys: list[KeyInfo]
    teams: list[TeamInfo]
    ledger_problem: str  # why last uses are missing, and the budgets' use may be behind
