"""A gateway whose ledger has a past, for the tests of the routes, the commands and the view."""

import asyncio
from contextlib import contextmanager
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

from corral_gateway.access.calendar import Calendar
from corral_gateway.storage.threads import Storage
from corral_gateway.usage.database_ledger import DatabaseLedger
from corral_gateway.usage.records import Batch, Counts, Use
from tests.gateway.pools import Pool, endpoint, key, route, secret
from tests.lab.fake_ollama import FakeOllama

# It is about noon there, so no day ends during the tests.
ZONE = ZoneInfo(f"Etc/GMT{datetime.now(UTC).hour - 12:+d}")
AT_NOON = ("--timezone", str(ZONE))
MARKUP = "<img src=x onerror=document.title=1>[/red]\x1b[2J\u202e"
FORMULA = "=1+1"
KEYS = [
    key("boss", admin="true"),
    key("app", team="lab", tokensPerDay="1000000", maxConcurrent="4", models="m", expires="2099-12-31"),
    key("webui", team="lab", userHeader="X-User", userTokensPerDay="20"),
    key("old", expires="2020-01-01"),
    secret("lab-limits", "api-key", team="lab", tokensPerMonth="5000000"),
]


def use(day, prompt, key="webui", user=None, model="m:latest", team="lab", endpoint="a", requests=1):
    """Its answers have a tenth of its prompts' tokens."""
    hour = Calendar(ZONE).start_of(date.fromisoformat(day)) + 9 * 3600
    return Use(hour, day, key, key, team, user, model, endpoint), Counts(requests, prompt, prompt // 10, hour)


MARCH = [
    use("2025-03-01", 100, user="ann"),
    use("2025-03-01", 200, user=MARKUP),
    use("2025-03-02", 300, user=FORMULA),
    use("2025-03-04", 1_234_567_890, key="old", team="", model="big:latest"),
]
# More than one piece of a reply, and more than the page shows.
CROWD = [use("2025-05-01", 10 * (number + 1), user=f"p{number}") for number in range(1100)]


@contextmanager
def seeded_pool(workdir, rows=(*MARCH, *CROWD)):
    url = f"sqlite:///{workdir}/usage.db"
    asyncio.run(_store(url, [*rows]))
    with FakeOllama(models=["m:latest", "big:latest", "idle:latest"]) as server:
        manifests = [endpoint("a", server), route("chat", "m"), *KEYS]
        with Pool(workdir, manifests, "--database", url, "--no-sessions", *AT_NOON) as pool:
            yield pool


async def _store(url, rows):
    storage = Storage(url, 120)
    ledger = DatabaseLedger(storage)
    await ledger.exchange(Batch("seed", 1, rows))
    await ledger.aclose()
    await storage.aclose()
