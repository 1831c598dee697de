"""Days of requests from ServeGen's rates. docs/performance.md says where the file is from."""

import math
import random
from collections import defaultdict
from pathlib import Path

from benchmarks.autoscaling.day import SLOTS, Requests
from benchmarks.fleet.traces import WINDOW, csv_rows

DAY = 24 * 3600
MEAN_SECONDS = 10.0  # for which a request holds a slot
PEAK_LOAD = 0.7  # of a fixed pool's slots, in the busiest window
_SPREAD = 0.8  # of the logarithm of those seconds

Rates = list[float]  # one for each window


def read_rates(path: Path) -> dict[str, dict[str, Rates]]:
    """The rates by model and client."""
    rates: dict[str, dict[str, Rates]] = defaultdict(lambda: defaultdict(lambda: [0.0] * (DAY // WINDOW)))
    for row in csv_rows(path):
        rates[row["model"]][row["client"]][int(row["second"]) // WINDOW] += float(row["rate"])
    return rates


def total(clients: dict[str, Rates]) -> Rates:
    return [sum(window) for window in zip(*clients.values(), strict=True)]


def busiest(clients: dict[str, Rates], count: int) -> list[Rates]:
    return sorted(clients.values(), key=sum, reverse=True)[:count]


def requests_for(rates: Rates, servers: int) -> Requests:
    """Poisson arrivals, at rates that are scaled so that the peak needs this many servers."""
    rng, requests = random.Random(0), []
    factor = PEAK_LOAD * servers * SLOTS / MEAN_SECONDS / max(rates)
    for number, rate in enumerate(rates):
        moment = float(number * WINDOW)
        while rate and (moment := moment + rng.expovariate(rate * factor)) < (number + 1) * WINDOW:
            requests.append((moment, rng.lognormvariate(math.log(MEAN_SECONDS) - _SPREAD**2 / 2, _SPREAD)))
    return requests
