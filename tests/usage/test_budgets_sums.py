"""Budgets and calendars as pure sums, with replicas that meet only in a ledger."""

from collections import Counter
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.access.budgets import Budget, Spender
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.access.spending import Spending
from corral_gateway.errors import GatewayError

NOON = datetime(2027, 1, 30, 12, tzinfo=UTC).timestamp()
DAY, MONTH = "2027-01-30", "2027-01"
ANN = Spender("key", "ann")


class Replica:
    """Follows the rules of the meter and of admission, with a ledger that answers at once."""

    def __init__(self, ledger, replicas, budget):
        self.ledger, self.caller, self.unsent = ledger, Caller("ann", budgets=(budget,)), 0
        self.spending = Spending(Calendar(UTC))
        self.spending.replicas = replicas
        self.sync(NOON)

    def sync(self, now):
        self.ledger[DAY] += self.unsent
        sent, self.unsent = {(DAY, ANN): self.unsent}, 0
        list(self.spending.read([(DAY, ANN, self.ledger[DAY])], sent, now, is_whole=False))

    def serve(self, tokens, now, is_away):
        """Returns the status, or None for a request that would wait."""
        if not is_away and self.spending.needs_ledger(self.caller, tokens, now):
            self.sync(now)
        try:
            if self.spending.check(self.caller, now, is_away=is_away):
                return None
        except GatewayError as error:
            return error.status
        self.unsent += tokens
        self.spending.of(self.caller, now).spend(tokens)
        if not is_away and self.spending.needs_ledger(self.caller, 0, now):
            self.sync(now)
        return 200


def pool_of(count, limit):
    ledger = Counter()
    return [Replica(ledger, count, Budget(ANN, "day", limit)) for _ in range(count)]


# A replica, the size of its requests, how many it gets in a row, and the pause after each.
BURSTS = st.tuples(
    st.integers(0, 4), st.integers(1, 9000), st.integers(1, 30), st.sampled_from([0, 0.01, 0.4])
)


@given(st.integers(1, 5), st.integers(1, 400_000), st.lists(BURSTS, max_size=20))
def test_a_budget_is_passed_by_one_request_at_most_and_refuses_none_before_its_end(count, limit, bursts):
    replicas, now, used, largest = pool_of(count, limit), NOON, 0, 0
    for number, tokens, repeats, pause in bursts:
        for _ in range(repeats):
            status = replicas[number % count].serve(tokens, now, is_away=False)
            assert status in (200, None) or (status, used >= limit) == (429, True)
            if status == 200:
                used, largest = used + tokens, max(largest, tokens)
                assert used < limit + largest
            now, before = now + pause, now
            for replica in replicas if int(now) != int(before) else ():
                replica.sync(now)
    for second in range(1, 9):
        for replica in replicas:
            replica.sync(now + second)
    assert replicas[0].serve(1, now + 8, is_away=False) == (200 if used < limit else 429)


@given(st.integers(1, 5), st.integers(1000, 100_000), st.integers(0, 200), st.integers(100, 900))
def test_while_the_ledger_is_away_each_replica_keeps_to_its_share(count, limit, before, tokens):
    replicas = pool_of(count, limit)
    used = sum(tokens for n in range(before) if replicas[n % count].serve(tokens, NOON, False) == 200)
    for replica in replicas:
        while (status := replica.serve(tokens, NOON + 1, is_away=True)) == 200:
            used += tokens
        assert status in (429, 503)
    assert limit / 2 <= used < limit + count * count * tokens
    # The first to find the ledger again must leave the others their shares, which they have yet to report.
    replicas[0].spending.reconnected(NOON + 9)
    replicas[0].sync(NOON + 9)
    while replicas[0].serve(tokens, NOON + 9, is_away=False) == 200:
        used += tokens
    assert used < limit + count * count * tokens


def test_open_requests_hold_back_others_but_never_the_only_one():
    spending, caller = Spending(Calendar(UTC)), Caller("ann", budgets=(Budget(ANN, "day", 100),))
    assert spending.check(caller, NOON, is_away=False) is None
    spending.of(caller, NOON).reserve(5000)
    assert spending.check(caller, NOON, is_away=False) == ANN
    spending.of(caller, NOON).reserve(-5000)
    assert spending.check(caller, NOON, is_away=False) is None


def test_a_refusal_names_the_budget_that_resets_last_and_is_over_by_then():
    spending = Spending(Calendar(ZoneInfo("Asia/Kolkata")))
    daily, monthly = Budget(ANN, "day", 10), Budget(Spender("team", "ml"), "month", 20)
    list(spending.read([(DAY, ANN, 10), (MONTH, monthly.spender, 20)], {}, NOON, is_whole=True))
    for budgets, words in (
        ([daily], r"this key .* 10 tokens a day \(tokensPerDay\); it resets at 2027-01-31T00:00:00\+05:30"),
        ([daily, monthly], r"team ml .* \(tokensPerMonth\); it resets at 2027-02-01T00:00:00\+05:30"),
    ):
        with pytest.raises(GatewayError, match=words) as refusal:
            spending.check(caller := Caller("ann", team="ml", budgets=budgets), NOON, is_away=False)
    resets = NOON + refusal.value.retry_after
    with pytest.raises(GatewayError, match="team ml"):
        spending.check(caller, resets - 1, is_away=False)
    spending.check(caller, resets, is_away=False)


def test_past_the_bound_new_names_share_a_person_until_the_next_month(monkeypatch):
    monkeypatch.setattr(limits, "PEOPLE_PER_KEY", 2)
    spending = Spending(Calendar(UTC))
    list(spending.read([(MONTH, Spender("user", "ui", "stored"), 5)], {}, NOON, is_whole=True))

    def person(name, now=NOON, key="ui"):
        return spending.of(Caller(key, user_header=b"x-user").as_user(name), now).caller.user

    assert [*map(person, ("a", "b", "stored", "a"))] == ["a", "", "stored", "a"]
    assert person("b", key="other") == "b"
    assert [person("b", NOON + days * 86400) for days in (1, 2)] == ["", "b"]


ZONES = [
    "UTC",
    "Asia/Kathmandu",
    "America/Havana",
    "Australia/Lord_Howe",
    "Pacific/Kiritimati",
    "Europe/Berlin",
]


@given(st.sampled_from(ZONES), st.integers(1_790_000_000, 1_830_000_000))
def test_an_hour_lies_within_its_day_and_a_period_ends_when_its_name_changes(zone, now):
    calendar = Calendar(ZoneInfo(zone))
    moment = calendar.at(now)
    assert now - 3600 < moment.hour <= now
    assert calendar.at(moment.hour).names == moment.names
    for period, end in moment.ends.items():
        assert calendar.at(end - 1).names[period] == moment.names[period] != calendar.at(end).names[period]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_long_reading_pauses_and_every_token_counts_once_meanwhile(is_whole):
    spending, gone = Spending(Calendar(UTC)), Spender("key", "gone")
    list(spending.read([(DAY, ANN, 100), (DAY, gone, 5)], {}, NOON, is_whole=True))
    spending.of(Caller("ann"), NOON).spend(7)
    others = [(DAY, Spender("user", "ui", str(number)), 1) for number in range(3)]
    sent = {(DAY, ANN): 7, (MONTH, ANN): 7}
    pauses = spending.read([*others, (DAY, ANN, 107), *others], sent, NOON, is_whole=is_whole)
    assert [spending.used(Budget(ANN, "day", 200), NOON) for _ in pauses] == [107] * 7
    assert spending.used(Budget(ANN, "day", 200), NOON) == 107
    assert spending.used(Budget(gone, "day", 200), NOON) == (0 if is_whole else 5)
