"""The text of a scrape, and the moment that it stands for."""

import asyncio
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from corral_gateway import slices
from corral_gateway.access.keys import Keyring
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.families import SECONDS, counter, histogram
from corral_gateway.telemetry.recorder import Recorder
from corral_pool.probe import probe_for

LABELS = st.text('a"\\\n{}0é, ', max_size=6)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(LABELS, LABELS)
def test_any_label_is_written_as_prometheus_client_writes_it(model, key):
    registry = CollectorRegistry()
    theirs = Histogram("corral_wait_seconds", "Waits.", ["model", "key"], registry=registry, buckets=SECONDS)
    for seconds in (0.01, 4000):
        theirs.labels(model, key).observe(seconds)
    ours = histogram("wait", "Waits.", "model", "key")
    ours.add([1, *[0] * (len(SECONDS) - 1), 1], 4000.01, model, key)
    assert generate_latest(registry).decode().startswith("".join(ours.text()))


def test_a_family_keeps_the_numbers_that_it_was_given():
    counts, family = Counter({("ann", 200): 2}), counter("requests", "Requests.", "model", "key", "status")
    family.add_each(counts, "m")
    counts["ann", 200] += 1
    assert [*family.text()][1:] == ['corral_requests_total{key="ann",model="m",status="200"} 2.0\n']


async def test_requests_go_on_during_a_scrape_and_are_left_for_the_next(monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_SECONDS", -1)
    keyring = Keyring([], required=False, keyless=None)
    recorder = Recorder(Inventory(probe_for), [], request_log=False)
    recorder.counters.ended(Entry(0, "id", "", "/api/chat", 404, refusal="unknown_model"), [], 0, 0)
    scraping = asyncio.create_task(recorder.scrape(keyring))
    await asyncio.sleep(0)
    assert not scraping.done()
    recorder.counters.ended(Entry(0, "id", "", "/api/chat", 404, refusal="unknown_model"), [], 0, 0)
    for count, text in (1, await scraping), (2, await recorder.scrape(keyring)):
        assert b'path="/api/chat",status="404"} %d.0\n' % count in text
        assert b'corral_refusals_total{cause="unknown_model"} %d.0\n' % count in text
