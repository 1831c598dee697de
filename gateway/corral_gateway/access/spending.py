"""What is left of each budget: pure sums over the ledger's totals and what this gateway has yet to send.

Replicas learn of each other's spending only through the ledger, about a second late. So each may spend only
an allowance unreported: half of its share of what is left. A request that could pass the allowance reads the
ledger before it runs, and reports before it ends. The others' allowances are held back until they must have
reported. So are their whole shares after an outage of the ledger, or a start that may have followed one.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from corral_gateway import limits
from corral_gateway.access.budgets import Budget, Spender, spenders
from corral_gateway.access.calendar import Calendar, Moment
from corral_gateway.access.keys import Caller
from corral_gateway.errors import GatewayError

_REPORT_SECONDS = 5.0  # within this, a replica has reported what it spent, and has read what others did
_MARGIN = 2048  # tokens by which a request may exceed its estimate and stay within the allowance
_MOST_CALLERS = 4096  # whose tallies are kept at hand


@dataclass(slots=True, eq=False)
class _Tally:
    """One spender's tokens in one day or month."""

    recorded: int = 0  # in the ledger, at the last reading
    unsent: int = 0  # by this gateway, and not in `recorded`
    reserved: int = 0  # the estimates of open requests
    earlier: tuple[tuple[float, int], ...] = ()  # until when `recorded` was what

    def read(self, tokens: int, now: float) -> None:
        recent = tuple(each for each in self.earlier if each[0] > now - _REPORT_SECONDS)
        self.earlier = (*recent, (now, self.recorded)) if tokens != self.recorded else recent
        self.recorded = tokens

    def known_to_all(self, now: float) -> int:
        """The total that every replica has read by now."""
        for until, tokens in self.earlier:
            if until > now - _REPORT_SECONDS:
                return tokens
        return self.recorded


@dataclass(frozen=True, slots=True)
class Tallies:
    """Where one caller's tokens count, today and this month."""

    caller: Caller  # as the shared person, if its key has named too many
    moment: Moment
    every: tuple[_Tally, ...]
    budgeted: tuple[tuple[Budget, _Tally], ...]  # the widest spender's first

    def spend(self, tokens: int) -> None:
        for tally in self.every:
            tally.unsent += tokens

    def reserve(self, tokens: int) -> None:
        """Sets an open request's estimate aside. A negative number takes it back."""
        for _, tally in self.budgeted:
            tally.reserved += tokens


class Spending:
    """What each spender has used today and this month, as far as this gateway knows."""

    def __init__(self, calendar: Calendar) -> None:
        self.calendar = calendar
        self.replicas = 1
        self._tallies: dict[str, dict[Spender, _Tally]] = {}  # by the name of the day or month
        self._by_caller: dict[Caller, Tallies] = {}
        self._people: Counter[str] = Counter()  # by account: the names that it has used this month
        self._moment: Moment | None = None
        self._reconnected_at = -math.inf

    def moment(self, now: float) -> Moment:
        """The current day and month. It drops the tallies of those that are over."""
        if (moment := self.calendar.at(now)) is not self._moment:
            if moment.names["month"] not in self._tallies:
                self._people.clear()
            self._moment, self._by_caller = moment, {}
            self._tallies = {name: self._tallies.get(name, {}) for name in moment.names.values()}
        return moment

    def of(self, caller: Caller, now: float) -> Tallies:
        """The caller's tallies. From now on its person counts among the names of its key."""
        if (known := self._by_caller.get(caller)) is not None and now < known.moment.until:
            return known
        moment, counted = self.moment(now), self.counted_as(caller, now)
        if len(self._by_caller) >= _MOST_CALLERS:
            self._by_caller = {}
        own = [*spenders(counted.account, counted.team, counted.user)]
        self._by_caller[caller] = tallies = Tallies(
            counted,
            moment,
            tuple(self._tally(period, spender) for spender in own for period in moment.names.values()),
            tuple((each, self._tally(moment.names[each.period], each.spender)) for each in counted.budgets),
        )
        return tallies

    def counted_as(self, caller: Caller, now: float) -> Caller:
        """The caller, or the shared person in its place if its name would be one too many."""
        month = self.moment(now).names["month"]
        if not caller.user or Spender("user", caller.account, caller.user) in self._tallies[month]:
            return caller
        return caller if self._people[caller.account] < limits.PEOPLE_PER_KEY else caller.as_user("")

    def used(self, budget: Budget, now: float) -> int:
        period = self.moment(now).names[budget.period]
        tally = self._tallies[period].get(budget.spender)
        return tally.recorded + tally.unsent if tally else 0

    def reconnected(self, now: float) -> None:
        """Notes that the ledger answers for the first time, or again."""
        self._reconnected_at = now

    def read(
        self,
        totals: Iterable[tuple[str, Spender, int]],
        sent: Mapping[tuple[str, Spender], int],
        now: float,
        *,
        is_whole: bool,
    ) -> Iterator[None]:
        """Takes the ledger's totals, which include the tokens that were just `sent`.

        It yields after each, so that other work can run. No token is missing or counts twice then.
        """
        self.moment(now)
        unmatched = dict(sent)
        unlisted: set[_Tally] = set()
        for tallies in self._tallies.values() if is_whole else ():
            unlisted.update(tallies.values())
        for period, spender, tokens in totals:
            if period in self._tallies:
                tally = self._tally(period, spender)
                tally.unsent -= unmatched.pop((period, spender), 0)
                if is_whole:
                    tally.recorded, tally.earlier = tokens, ()
                    unlisted.discard(tally)
                else:
                    tally.read(tokens, now)
            yield
        for tally in unlisted:
            tally.recorded, tally.earlier = 0, ()
        for (period, spender), tokens in unmatched.items():
            if period in self._tallies:
                self._tally(period, spender).unsent -= tokens

    def needs_ledger(self, caller: Caller, tokens: int, now: float) -> bool:
        """Whether this many more tokens could pass this gateway's allowance."""
        if self.replicas == 1:
            return False
        for budget, tally in self.of(caller, now).budgeted:
            allowance = min(self._allowance(budget.tokens - tally.recorded), self._safe(budget, tally, now))
            if tally.unsent + tally.reserved + tokens + _MARGIN > allowance:
                return True
        return False

    def check(self, caller: Caller, now: float, *, is_away: bool) -> Spender | None:
        """The widest spender whose rest may be taken already, by open requests or on other replicas.

        It raises 429 for a budget that is used up, and names the one that resets last. While the ledger is
        away, it raises 503 once this gateway has used its share of one.
        """
        tallies, replicas = self.of(caller, now), self.replicas
        ends, spent, blocker, is_share_used = tallies.moment.ends, None, None, False
        for budget, tally in tallies.budgeted:
            safe = budget.tokens - tally.recorded if replicas == 1 else self._safe(budget, tally, now)
            if tally.recorded + tally.unsent >= budget.tokens:
                spent = budget if spent is None or ends[budget.period] > ends[spent.period] else spent
            elif is_away and tally.unsent * replicas >= safe:
                is_share_used = True
            elif blocker is None and tally.reserved * replicas >= safe - tally.unsent:
                blocker = budget.spender
        if spent is not None:
            raise self._used_up(spent, ends[spent.period], now)
        if is_share_used:
            message = "the usage ledger is away, and this gateway has used its share of a budget of this key"
            raise GatewayError(503, message, retry_after=5)
        return blocker

    def _allowance(self, left: int) -> float:
        allowance = left / (2 * self.replicas)
        return allowance if allowance > _MARGIN else 0

    def _safe(self, budget: Budget, tally: _Tally, now: float) -> float:
        """What the ledger shows as left, less what the other replicas may have spent unreported."""
        left = budget.tokens - tally.known_to_all(now)
        each = left / self.replicas if now < self._reconnected_at + _REPORT_SECONDS else self._allowance(left)
        return budget.tokens - tally.recorded - (self.replicas - 1) * each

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
