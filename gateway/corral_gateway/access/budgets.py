"""Token budgets by day and month: pure sums over the ledger's totals and what this gateway has yet to send.

Replicas learn of each other's spending only through the ledger, about a second late. So each may spend only
an allowance unreported: half of its share of what is left. A request that could pass the allowance reads the
ledger before it runs, and reports before it ends. The others' allowances are held back until they must have
reported.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from corral_gateway import limits
from corral_gateway.access.calendar import Calendar, Moment, Period
from corral_gateway.errors import GatewayError
from corral_pool.snapshot import TokenBudget

_REPORT_SECONDS = 3.0  # within this, a replica has reported what it spent, and has read what others did
_MARGIN = 2048  # tokens by which a request may exceed its estimate and stay within the allowance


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


@dataclass(slots=True)
class _Tally:
    """One spender's tokens in one day or month."""

    recorded: int = 0  # in the ledger, at the last reading
    unsent: int = 0  # by this gateway, and not in `recorded`
    earlier: list[tuple[float, int]] = field(default_factory=list)  # until when `recorded` was what

    def read(self, tokens: int, now: float) -> None:
        self.earlier = [each for each in self.earlier if each[0] > now - _REPORT_SECONDS]
        if tokens != self.recorded:
            self.earlier.append((now, self.recorded))
        self.recorded = tokens

    def known_to_all(self, now: float) -> int:
        """The total that every replica has read by now."""
        return next((tokens for at, tokens in self.earlier if at > now - _REPORT_SECONDS), self.recorded)


_UNUSED = _Tally()


class Spending:
    """What each spender has used today and this month, as far as this gateway knows."""

    def __init__(self, calendar: Calendar) -> None:
        self.calendar = calendar
        self.replicas = 1
        self._tallies: dict[str, dict[Spender, _Tally]] = {}  # by the name of the day or month
        self._people: Counter[str] = Counter()  # by account: the names that it has used this month
        self._reserved: Counter[Spender] = Counter()  # the estimates of open requests
        self._moment: Moment | None = None

    def moment(self, now: float) -> Moment:
        """The current day and month. It drops the tallies of those that are over."""
        if (moment := self.calendar.at(now)) is not self._moment:
            if moment.names["month"] not in self._tallies:
                self._people.clear()
            self._moment = moment
            self._tallies = {name: self._tallies.get(name, {}) for name in moment.names.values()}
        return moment

    def person(self, account: str, user: str, now: float) -> str:
        """The person that a name stands for. Past the bound on names, a new one is the shared person."""
        if not user or not self.has_room_for(account, user, now):
            return ""
        self._tally(self.moment(now).names["month"], Spender("user", account, user))
        return user

    def has_room_for(self, account: str, user: str, now: float) -> bool:
        """Whether a name is known this month, or the key is still within its bound on names."""
        month = self.moment(now).names["month"]
        is_known = Spender("user", account, user) in self._tallies[month]
        return is_known or self._people[account] < limits.PEOPLE_PER_KEY

    def used(self, budget: Budget, now: float) -> int:
        tally = self._current(budget, now)
        return tally.recorded + tally.unsent

    def add_unsent(self, counters: Iterable[tuple[str, Spender]], tokens: int) -> None:
        for period, spender in counters:
            if period in self._tallies:
                self._tally(period, spender).unsent += tokens

    def read(self, totals: Iterable[tuple[str, Spender, int]], now: float, *, is_whole: bool) -> None:
        """Takes the ledger's totals."""
        self.moment(now)
        for tallies in self._tallies.values() if is_whole else ():
            for tally in tallies.values():
                tally.recorded, tally.earlier = 0, []
        for period, spender, tokens in totals:
            if period in self._tallies and is_whole:
                self._tally(period, spender).recorded = tokens
            elif period in self._tallies:
                self._tally(period, spender).read(tokens, now)

    def reserve(self, budgets: Iterable[Budget], tokens: int) -> None:
        """Sets an open request's estimate aside. A negative number takes it back."""
        for spender in {budget.spender for budget in budgets}:
            self._reserved[spender] += tokens
            if not self._reserved[spender]:
                del self._reserved[spender]

    def needs_ledger(self, budgets: Iterable[Budget], tokens: int, now: float) -> bool:
        """Whether this many more tokens could pass this gateway's allowance."""
        if self.replicas == 1:
            return False
        for budget in budgets:
            tally = self._current(budget, now)
            allowance = min(self._allowance(budget.tokens - tally.recorded), self._safe(budget, tally, now))
            if tally.unsent + self._reserved[budget.spender] + tokens + _MARGIN > allowance:
                return True
        return False

    def check(self, budgets: Iterable[Budget], now: float, *, is_away: bool) -> None:
        """Raises 429 for a budget that is used up, naming the one that resets last.

        While the ledger is away, it raises 503 once this gateway has used its share of one.
        """
        ends, spent, is_share_used = self.moment(now).ends, None, False
        for budget in budgets:
            tally = self._current(budget, now)
            if tally.recorded + tally.unsent >= budget.tokens:
                spent = budget if spent is None or ends[budget.period] > ends[spent.period] else spent
            elif is_away and tally.unsent * self.replicas >= self._safe(budget, tally, now):
                is_share_used = True
        if spent is not None:
            raise self._used_up(spent, ends[spent.period], now)
        if is_share_used:
            message = "the usage ledger is away, and this gateway has used its share of a budget of this key"
            raise GatewayError(503, message, retry_after=5)

    def blocker(self, budgets: Iterable[Budget], now: float) -> Spender | None:
        """The widest spender whose rest may be taken already, by open requests or on other replicas."""
        for budget in budgets:
            tally = self._current(budget, now)
            if (
                self._reserved[budget.spender] * self.replicas
                >= self._safe(budget, tally, now) - tally.unsent
            ):
                return budget.spender
        return None

    def _allowance(self, left: int) -> float:
        allowance = left / (2 * self.replicas)
        return allowance if allowance > _MARGIN else 0

    def _safe(self, budget: Budget, tally: _Tally, now: float) -> float:
        """What the ledger shows as left, less what the other replicas may have spent unreported."""
        if self.replicas == 1:
            return budget.tokens - tally.recorded
        unseen = (self.replicas - 1) * self._allowance(budget.tokens - tally.known_to_all(now))
        return budget.tokens - tally.recorded - unseen

    def _current(self, budget: Budget, now: float) -> _Tally:
        period = self.moment(now).names[budget.period]
        return self._tallies[period].get(budget.spender, _UNUSED)

    def _tally(self, period: str, spender: Spender) -> _Tally:
        tallies = self._tallies[period]
        if (tally := tallies.get(spender)) is None:
            tally = tallies[spender] = _Tally()
            if spender.user and self._moment and period == self._moment.names["month"]:
                self._people[spender.name] += 1
        return tally

    def _used_up(self, budget: Budget, resets: float, now: float) -> GatewayError:
        spender = budget.spender
        whose = {"key": "this key", "team": f"team {spender.name}", "user": "this user"}[spender.kind]
        entry = f"{'userTokens' if spender.kind == 'user' else 'tokens'}Per{budget.period.title()}"
        when = datetime.fromtimestamp(resets, self.calendar.zone).isoformat()
        message = f"{whose} has used up its budget of {budget.tokens} tokens a {budget.period} ({entry})"
        return GatewayError(
            429, f"{message}; it resets at {when}", retry_after=math.ceil(resets - now), cause="over_budget"
        )
