"""The one bound on the bodies that are being read or that wait for a slot."""

import gzip
import select
import threading
import time
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.access.body_budget import BodyBudget, HeldBody
from tests.gateway import raw
from tests.gateway.pools import HELLO, bearer, endpoint, key, lines
from tests.lab.corral import Sidecar
from tests.lab.fake_ollama import Script
from tests.lab.processes import free_port, wait_for

MIB = 2**20


class Bodies:
    """A budget of 100 bytes, and the names of the bodies that it has turned away."""

    def __init__(self):
        self.budget, self.held, self.refused = BodyBudget(100), {}, []

    def add(self, name, size, now, account="ann", *, whole=False):
        body = self.held.setdefault(name, HeldBody(account, now, lambda: self.refused.append(name)))
        if not self.budget.charge(body, size, now, whole=whole):
            body.evict()


def test_waiting_bytes_are_bounded():
    bodies = Bodies()
    for number in range(2):
        bodies.add(number, 60, number, whole=True)
    assert (bodies.refused, bodies.budget.used) == ([1], 60)


def test_a_flood_of_bytes_pushes_out_only_its_own():
    bodies = Bodies()
    for number in range(2):
        bodies.add(number, 50, number, "batch", whole=True)
    bodies.add("small", 10, 2, whole=True)
    assert bodies.refused == [1]


def test_a_callers_small_body_outlasts_its_large_ones_and_a_stalled_one_goes_first():
    bodies = Bodies()
    bodies.add("stalled", 33, 0)
    bodies.add("waiting", 33, 1, whole=True)
    bodies.add("moving", 33, 9)
    bodies.add("small", 2, 10)
    assert bodies.refused == ["stalled"]
    bodies.add("moving", 35, 11)
    assert bodies.refused == ["stalled", "moving"]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 70), st.booleans()), max_size=50))
def test_the_budget_counts_exactly_the_bodies_that_it_kept(steps):
    bodies = Bodies()
    for now, (name, size, leaves) in enumerate(steps):
        bodies.add(name, size, now, f"caller-{name % 3}")
        for gone in {*bodies.refused, *([name] if leaves else ())}:
            bodies.budget.release(bodies.held.pop(gone))
        bodies.refused.clear()
        assert bodies.budget.used == sum(body.size for body in bodies.held.values()) <= 100


def _answered(connections):
    return select.select(connections, [], [], 0)[0]


@pytest.mark.parametrize("through", ["gateway", "sidecar"])
@pytest.mark.slow
def test_stalled_uploads_hold_no_more_than_the_bound_and_others_are_served(fake, serve, tmp_path, through):
    pool = serve(endpoint("a", fake()), key("ann"), key("bob"))
    with ExitStack() as stack:
        front = stack.enter_context(Sidecar(tmp_path, pool.url)) if through == "sidecar" else pool
        process, part = psutil.Process(front.pid), b" " * 60_000_000
        before = process.memory_info().rss
        uploads = [stack.enter_context(raw.connect(front.port)) for _ in range(16)]
        for upload in uploads:
            upload.sendall(raw.head("/api/chat", len(part) + 1, bearer("ann")))
            upload.sendall(part)
        assert process.memory_info().rss < before + 330 * MIB
        wait_for(lambda: len(_answered(uploads)) == 12, "the refusals")
        for upload in _answered(uploads):
            status, body = raw.read_reply(upload)
            assert status == 503 and b"too many large request bodies" in body
        time.sleep(1)  # to a sidecar all callers are one, so the uploads must show as stalled
        for who, size in (("ann", 0), ("ann", 1_000_000), ("bob", 40_000_000)):
            body = {"model": "m", "messages": HELLO, "padding": "x" * size}
            assert lines(pool.http.post(f"{front.url}/api/chat", json=body, headers=bearer(who)))[-1]["done"]
        for upload in uploads:
            upload.close()
        wait_for(lambda: process.memory_info().rss < before + 30 * MIB, "the memory to be freed")


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_waiting_bodies_and_uploads_share_the_bound(fake, serve, pack):
    gate = threading.Event()
    pool = serve(endpoint("a", fake(loaded=["m:latest"], script=Script(gate=gate)), parallel=1))
    body = pack(b'{"model": "m", "prompt": "Hi"%s}' % (b" " * 99 * MIB))
    headers = {"Content-Encoding": "gzip"} if pack is gzip.compress else {}
    with ExitStack() as stack:
        stack.enter_context(pool.stream())
        waiting = []
        for count in (1, 2):
            waiting.append(stack.enter_context(raw.send(pool.port, "/api/generate", body, headers)))
            wait_for(lambda count=count: pool.metric("corral_queue_depth") == count, "it to wait")
        waiting.append(stack.enter_context(raw.send(pool.port, "/api/generate", body, headers)))
        assert raw.read_reply(waiting.pop())[0] == 503
        gate.set()
        assert [raw.read_reply(connection)[0] for connection in waiting] == [200, 200]
    assert pool.metric("corral_refusals_total", cause="queue_full") == 1


def test_bodies_that_wait_for_a_gateway_count_against_the_sidecars_bound(tmp_path):
    with Sidecar(tmp_path, f"http://127.0.0.1:{free_port()}") as sidecar, ExitStack() as stack:
        waiting = [
            stack.enter_context(raw.send(sidecar.port, "/api/chat", b" " * 99 * MIB)) for _ in range(3)
        ]
        status, body = raw.read_reply(waiting[-1])
        assert status == 503 and b"too many large request bodies" in body
