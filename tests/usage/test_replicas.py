"""Three gateways under load, while one of them, Valkey and the database are each restarted."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from corral_pool.compiler import compile_pool
from corral_pool.sealing import Seal, new_seal_key
from tests.gateway.pools import HELLO, bearer, endpoint, key, secret
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama
from tests.lab.postgres import Postgres
from tests.lab.processes import free_port, wait_for
from tests.lab.valkey import Valkey
from tests.usage.seeded import AT_NOON

pytestmark = pytest.mark.slow

TOKENS = 14  # of each of the fake's answers
BUDGET = 60 * TOKENS
CALLERS = 2  # of one key, on each gateway
# Each fault has a budget of its own to run out under it, and each of those is of another kind.
KEYS = (
    key("boss", admin="true"),
    key("free", userHeader="x-user"),
    key("gateway", tokensPerMonth=str(BUDGET)),
    key("valkey", team="ml", maxConcurrent="4"),
    secret("ml", "api-key", team="ml", tokensPerMonth=str(BUDGET)),
    key("database", userHeader="x-user", userTokensPerMonth=str(BUDGET)),
)


class Site(ExitStack):
    """With `keeper`, the first gateway has the ledger in SQLite, and the others send it sealed batches."""

    def __init__(self, home, kind):
        super().__init__()
        self.home, self.kind = home, kind
        self.replies, self.refused = [], set()

    def start(self):
        server = self.enter_context(FakeOllama(loaded=["m:latest"]))
        self.valkey = self.enter_context(Valkey(self.home))
        snapshot = compile_pool([endpoint("a", server, parallel=16), *KEYS]).snapshot
        (self.home / "seal-key").write_bytes(seal_key := new_seal_key())
        (self.home / "snapshot").write_bytes(Seal(seal_key).seal_snapshot(snapshot))
        shared = ["--seal-key-file", "seal-key", "--snapshot-file", "snapshot", "--no-sessions"]
        shared += ["--valkey", self.valkey.url, "--replicas", "3", *AT_NOON]
        if self.kind == "keeper":
            self.database = Gateway(self.home, *shared, port=free_port())
            others = [Gateway(self.home, *shared, "--usage-url", self.database.url) for _ in range(2)]
            self.gateways = [self.database, *others]
        else:
            self.database = self.enter_context(Postgres(self.home))
            url = self.database.new_database()
            self.gateways = [Gateway(self.home, *shared, "--database", url) for _ in range(3)]
        for gateway in self.gateways:
            self.callback(gateway.kill)
            gateway.start()
        self.http = self.enter_context(httpx.Client(trust_env=False, verify=False, timeout=120))

    @contextmanager
    def load(self, name, callers):
        stop = threading.Event()
        with ThreadPoolExecutor(3 * callers) as threads:
            calls = [threads.submit(self._ask, each, name, stop) for each in self.gateways * callers]
            try:
                yield
            finally:
                stop.set()
        for call in calls:
            call.result()

    def _ask(self, gateway, name, stop):
        body, headers = {"model": "m", "messages": HELLO, "stream": False}, bearer(name) | {"x-user": "ann"}
        while not stop.wait(0.02):
            with suppress(httpx.TransportError):  # its gateway is being restarted
                reply = self.http.post(f"{gateway.url}/api/chat", json=body, headers=headers)
                if reply.status_code == 200:
                    counts = reply.json()
                    self.replies.append((name, gateway, counts["prompt_eval_count"], counts["eval_count"]))
                elif reply.status_code == 429:
                    self.refused.add((name, gateway))
                else:
                    assert name != "free" and "has used its share" in reply.text, reply.text

    def wait_for_answers(self, name, *gateways):
        seen = len(self.replies)
        wanted = {(name, gateway) for gateway in gateways}
        wait_for(lambda: wanted <= {reply[:2] for reply in self.replies[seen:]}, f"answers for {name}", 120)

    def stop(self, part):
        if isinstance(part, Postgres):
            part.crash()
        elif isinstance(part, Gateway):
            part.stop(timeout=120)
            assert part.returncode == 0
        else:
            part.kill()

    def counted(self):
        sums = Counter()
        for name, _, prompt, completion in self.replies:
            sums.update({(name, "requests"): 1, (name, "prompt_tokens"): prompt})
            sums[name, "completion_tokens"] += completion
        return sums

    def recorded(self):
        query = {"by": "key", "from": "2d"}
        reply = self.http.get(f"{self.gateways[1].admin_url}/usage", params=query, headers=bearer("boss"))
        rows = reply.raise_for_status().json()["rows"]
        return {(row["key"], field): row[field] for row in rows for field in row if field != "key"}


@pytest.mark.parametrize("kind", ["postgresql", "keeper"])
def test_the_ledger_equals_the_replies_and_budgets_hold_through_restarts(tmp_path, kind):
    with Site(tmp_path, kind) as site:
        site.start()
        parts = {"gateway": site.gateways[2], "valkey": site.valkey, "database": site.database}
        with site.load("free", 1):
            for name, part in parts.items():
                wait_for(
                    lambda: not any(g.metric("corral_usage_unsent_rows") for g in site.gateways), "the ledger"
                )
                site.wait_for_answers("free", *site.gateways)
                with site.load(name, CALLERS):
                    wait_for(
                        lambda name=name: site.counted()[name, "requests"] >= 5, "some of the budget", 120
                    )
                    site.stop(part)
                    site.wait_for_answers("free", *(each for each in site.gateways if each is not part))
                    part.start()
                    everywhere = {(name, gateway) for gateway in site.gateways}
                    wait_for(lambda all=everywhere: all <= site.refused, "the budget to run out", 120)
                used = site.counted()[name, "requests"] * TOKENS
                assert BUDGET <= used <= BUDGET + 3 * CALLERS * TOKENS, name
        with suppress(TimeoutError):
            wait_for(lambda: site.recorded() == site.counted(), "the last batches")
        assert site.recorded() == site.counted()
        assert not any("Traceback" in gateway.log() for gateway in site.gateways)
