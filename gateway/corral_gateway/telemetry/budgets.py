"""The metrics of budgets and of the ledger. People's budgets have none, as a person is never a label."""

import time
from collections.abc import Callable, Iterator

from corral_gateway.access.keys import Keyring
from corral_gateway.telemetry.families import Family, counter, gauge
from corral_gateway.usage.meter import Meter


class BudgetMetrics:
    def __init__(self, meter: Meter, keyring: Callable[[], Keyring]) -> None:
        self._meter = meter
        self._keyring = keyring

    def collect(self) -> Iterator[Family]:
        meter, now = self._meter, time.time()
        text = "The part of a key's or a team's budget that the whole pool has used."
        ratio = gauge("budget_used_ratio", text, "key", "team", "period")
        # Until the ledger has been read, a figure would be too low.
        callers = self._keyring().accounts.values() if meter.has_totals else ()
        for budget in dict.fromkeys(budget for caller in callers for budget in caller.budgets):
            kind, name, _ = budget.spender
            if kind != "user":
                labels = [name, ""] if kind == "key" else ["", name]
                ratio.add(meter.spending.used(budget, now) / budget.tokens, *labels, budget.period)
        yield ratio
        text = "Rows of usage that the ledger has failed to take so far."
        yield gauge("usage_unsent_rows", text).add(meter.unsent_rows if meter.is_away else 0)
        text = "Requests whose usage was lost, as the ledger was away and the buffer full."
        yield counter("usage_dropped", text).add(meter.dropped_requests)
