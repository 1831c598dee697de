"""Token budgets by day and month, and whom they are for."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from corral_gateway.access.calendar import Period
from corral_pool.snapshot import TokenBudget


class Spender(NamedTuple):
    """A key, a team, or one person of a key."""

    kind: Literal["key", "team", "user"]
    name: str  # of the team, or else of the key's account
    user: str = ""


def spenders(account: str, team: str, user: str | None) -> Iterator[Spender]:
    yield Spender("key", account)
    if team:
        yield Spender("team", team)
    if user is not None:
        yield Spender("user", account, user)


class Budget(NamedTuple):
    spender: Spender
    period: Period
    tokens: int


def budgets_of(spender: Spender, budget: TokenBudget | None) -> Iterator[Budget]:
    if budget and budget.per_day:
        yield Budget(spender, "day", budget.per_day)
    if budget and budget.per_month:
        yield Budget(spender, "month", budget.per_month)
