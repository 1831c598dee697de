"""Many requests at once: they wait for a slot or for their key's turn, within bounds."""

import resource
import signal
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml

from tests.gateway import raw
from tests.gateway.pools import bearer, endpoint, key, route
from tests.lab.fake_ollama import Runners, Script
from tests.lab.processes import wait_for
from tests.telemetry.observing import logged

EXAMPLE = Path(__file__).parents[2] / "examples/open-webui/limits.yaml"
CHUNK = ("Each chunk of an upload is about a thousand characters of ordinary text. " * 14)[:1000]


class Burst(ExitStack):
    """Clients of a pool whose server answers nothing until `open` is called."""

    def __init__(self, fake, serve):
        super().__init__()
        self._gate, self._serve = threading.Event(), serve
        models = ["m:latest", "free:latest"]
        self.server = fake(
            models=models, loaded=models, scripts={"m:latest": Script(gate=self._gate)}, runners=Runners(8192)
        )
        self.callback(self._gate.set)

    def start(self, *manifests, parallel=8, **options):
        self.place = endpoint("a", self.server, parallel=parallel)
        self.pool = self._serve(self.place, *manifests, **options)
        return self.pool

    def send(self, who, text="Hello", model="m", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}], "stream": False, **fields}
        return self.post(who, "/api/chat", body)

    def post(self, who, path, body):
        return self.enter_context(raw.send(self.pool.port, path, body, bearer(who)))

    def queue(self, who, texts, **fields):
        """Sends each once the one before has arrived."""
        clients = []
        for text in texts:
            before = self._arrived()
            clients.append(self.send(who, text, **fields))
            wait_for(lambda before=before: self._arrived() > before, "the request to arrive", 120)
        return clients

    def expect(self, running, waiting):
        wait_for(lambda: self._counts() == (running, waiting), f"{running} to run and {waiting} to wait", 60)

    def open(self):
        self._gate.set()

    def _counts(self):
        return self.pool.metric("corral_inflight_requests"), self.pool.metric("corral_queue_depth")

    def _arrived(self):
        return sum(self._counts())


@pytest.fixture
def burst(fake, serve):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 4096), before[1]))
    with Burst(fake, serve) as burst:
        yield burst
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def statuses(clients):
    return [raw.read_reply(client)[0] for client in clients]


@pytest.mark.parametrize(("chunks", "limited"), [(28, True), (700, True), (700, False)])
def test_an_upload_from_open_webui_succeeds(burst, chunks, limited):
    limits = yaml.safe_load(EXAMPLE.read_text())["stringData"]
    del limits["serviceAccount"]
    pool = burst.start(key("webui", **(limits if limited else {})), parallel=1, usage=limited)
    [holder] = burst.queue("webui", ["Keeps the slot until the whole upload waits"])
    clients = [burst.post("webui", "/api/embed", {"model": "m", "input": [CHUNK]}) for _ in range(chunks)]
    burst.expect(1, chunks)
    burst.open()
    assert Counter(statuses([holder, *clients])) == {200: chunks + 1}
    assert pool.metric("corral_tokens_total") > chunks * len(CHUNK) / 5
    burst.expect(0, 0)


def test_a_keys_requests_wait_in_plain_sight_and_run_oldest_first(burst):
    pool = burst.start(key("ann", maxConcurrent="1"), key("bob", admin="true"))
    clients = burst.queue("ann", "abcde")
    burst.expect(1, 4)
    status = pool.http.get(f"{pool.admin_url}/status", headers=bearer("bob")).json()
    assert [(q["name"], q["waiting"], q["limit"]) for q in status["queues"]] == [("m:latest", 4, 10_000)]
    assert [(caller["name"], caller["waiting"]) for caller in status["callers"]] == [("ann", 4)]
    burst.open()
    assert statuses(clients) == [200] * 5
    assert [seen.body["messages"][0]["content"] for seen in burst.server.seen] == [*"abcde"]
    assert burst.server.most_at_once == 1
    assert logged(pool, 5)[1]["wait_ms"] >= status["queues"][0]["longest_wait_ms"] > 0


def test_a_keys_full_queue_refuses_only_that_key(burst):
    burst.start(
        route("r", "m", queue={"maxLength": 2}), key("ann", maxConcurrent="1"), key("bob"), parallel=2
    )
    clients = burst.queue("ann", "abc", model="r")
    status, body = raw.read_reply(burst.send("ann", model="r"))
    assert (status, b"this key's requests are waiting" in body) == (503, True)
    clients += burst.queue("bob", "def", model="r")
    burst.expect(2, 4)
    burst.open()
    assert statuses(clients) == [200] * 6
    assert burst.pool.metric("corral_refusals_total", cause="queue_full") == 1


def test_the_wait_for_a_turn_ends_at_the_queue_timeout(burst):
    pool = burst.start(route("r", "m", timeouts={"queue": "200ms"}), key("ann", maxConcurrent="1"))
    burst.queue("ann", "a")
    status, body = raw.read_reply(burst.send("ann", model="r"))
    assert (status, b"no turn within the route's queue timeout" in body) == (503, True)
    assert pool.metric("corral_refusals_total", cause="queue_timeout") == 1
    assert logged(pool, 1)[0]["wait_ms"] >= 190
    burst.expect(1, 0)


def test_bodies_that_wait_for_a_turn_count_against_the_bound(burst):
    burst.start(key("ann", maxConcurrent="1"))
    burst.queue("ann", "a")
    padding = "x" * 90 * 2**20
    burst.queue("ann", "bc", padding=padding)
    assert statuses([burst.send("ann", padding=padding)]) == [503]
    burst.expect(1, 2)


def test_a_client_that_leaves_gives_its_turn_to_the_next(burst):
    burst.start(key("ann", maxConcurrent="1"))
    running, oldest, middle, last = burst.queue("ann", "abcd")
    for client in (middle, oldest):
        client.close()
    burst.expect(1, 1)
    running.close()
    burst.expect(1, 0)
    burst.open()
    assert statuses([last]) == [200]
    assert [seen.body["messages"][0]["content"] for seen in burst.server.seen] == [*"ad"]


def test_waiting_requests_follow_a_changed_limit(burst):
    pool = burst.start(key("ann", maxConcurrent="1"))
    clients = burst.queue("ann", "abcdef")
    pool.change(burst.place, key("ann", maxConcurrent="3"))
    burst.expect(3, 3)
    pool.change(burst.place, key("ann", maxConcurrent="2"))
    clients.pop(0).close()
    burst.expect(2, 3)
    pool.change(burst.place, key("ann"))
    burst.expect(5, 0)
    burst.open()
    assert statuses(clients) == [200] * 5


def test_a_request_whose_turn_comes_goes_where_its_route_points_by_then(burst):
    ann = key("ann", maxConcurrent="1")
    pool = burst.start(route("r", "m"), ann)
    running, waiting = burst.queue("ann", "ab", model="r")
    pool.change(burst.place, route("r", "free"), ann)
    running.close()
    assert statuses([waiting]) == [200]
    assert burst.server.seen[-1].body["model"] == "free:latest"


def test_a_revocation_ends_the_waits_that_it_concerns(burst):
    pool = burst.start(route("r", "m"), key("ann", maxConcurrent="1"), key("bob"))
    kept, narrowed = burst.queue("ann", "abc"), burst.queue("ann", "d", model="r")
    pool.change(burst.place, route("r", "m"), key("ann", maxConcurrent="1", models="m"), key("bob"))
    assert statuses(narrowed) == [401]
    burst.expect(1, 2)
    pool.change(burst.place, key("bob"))
    assert statuses(kept[1:]) == [401, 401]
    burst.expect(1, 0)


def test_a_shutdown_tells_the_requests_that_wait_for_a_turn(burst):
    pool = burst.start(key("ann", maxConcurrent="1"), args=["--shutdown-grace", "0.2"])
    clients = burst.queue("ann", "abc")
    psutil.Process(pool.pid).send_signal(signal.SIGTERM)
    assert statuses(clients) == [503] * 3
    assert len(burst.server.seen) == 1


def test_an_unload_waits_its_turn(burst):
    burst.start(key("ann", maxConcurrent="1"))
    clients = [*burst.queue("ann", "a"), burst.send("ann", messages=[], keep_alive=0)]
    burst.expect(1, 1)
    burst.open()
    assert statuses(clients) == [200, 200]


@pytest.mark.parametrize("limits", [{"maxConcurrent": "1"}, {"maxConcurrent": "16"}, {}], ids=str)
def test_the_reservations_of_waiting_requests_fail_no_other(burst, limits):
    burst.start(key("ann", tokensPerMinute="10000", **limits), parallel=1)
    clients = burst.queue("ann", "abcdefghij", options={"num_predict": 3000})
    burst.expect(1, 9)
    burst.open()
    assert statuses(clients) == [200] * 10


def test_a_rate_is_checked_when_the_turn_comes(burst):
    burst.start(key("ann", maxConcurrent="1", requestsPerMinute="2"))
    clients = burst.queue("ann", "abcd")
    burst.open()
    assert statuses(clients) == [200, 200, 429, 429]
