"""Revisions, targets, and gateways that misbehave."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_operator import gateways
from corral_operator.metrics import Metrics
from corral_operator.store import SealedSnapshot, next_revision
from corral_operator.targets import Target, find_targets
from corral_pool.report import Demand, Report
from corral_pool.sealing import CHALLENGE_HEADER, Seal, new_seal_key
from corral_pool.snapshot import Snapshot

KEY = new_seal_key()
SEAL = Seal(KEY)
revisions, digests = st.integers(1, 6), st.sampled_from("ab")


@given(
    digests,
    st.none() | st.builds(SealedSnapshot, revisions, digests, st.just(KEY), st.just(b"")),
    st.lists(st.builds(Report, revision=revisions, digest=digests), max_size=3),
)
def test_the_next_revision_suits_every_gateway_and_then_stays(digest, last, reports):
    revision = next_revision(digest, last, reports)
    for other in [*reports, *filter(None, [last])]:
        assert other.revision < revision or (other.revision, other.digest) == (revision, digest)
    assert next_revision(digest, SealedSnapshot(revision, digest, KEY, b""), reports) == revision


def test_only_running_pods_with_an_address_and_an_admin_port_are_targets():
    def pod(name, port="admin", metadata=(), **status):
        status = {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": "True"}], **status}
        containers = [{"name": "mesh"}, {"ports": [{"name": port, "containerPort": 2331}]}]
        return {
            "metadata": {"name": name, **dict(metadata)},
            "spec": {"containers": containers},
            "status": status,
        }

    pods = [
        pod("v6", podIP="2001:db8::1"),
        pod("leaving", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}),
        pod("starting", conditions=[]),
        pod("evicted", phase="Failed"),
        pod("unscheduled", podIP=""),
        pod("portless", port="http"),
    ]
    assert list(find_targets(pods, ["http://outside:2331"])) == [
        Target("http://outside:2331", "http://outside:2331"),
        Target("v6", "http://[2001:db8::1]:2331", True),
        Target("leaving", "http://192.0.2.1:2331", False),
        Target("starting", "http://192.0.2.1:2331", False),
    ]


def sealed(revision):
    snapshot = Snapshot(revision=revision)
    return SealedSnapshot(revision, snapshot.digest(), KEY, SEAL.seal_snapshot(snapshot))


class FakeGateways:
    """The host name picks the fault."""

    def __init__(self):
        self.held = {}
        self.misses = 0
        self.polls = asyncio.Queue()  # for each long poll, the Event that ends it
        self.waiting = 0

    async def __call__(self, request):
        host = request.url.host
        if host == "hung":
            await asyncio.Event().wait()
        if host == "stranger":
            return httpx2.Response(200, text="<html>")
        if self.misses:
            self.misses -= 1
            raise httpx2.ConnectError("refused")
        if request.method == "PUT":
            snapshot = SEAL.open_snapshot(request.content)
            digest = "without the new fields" if host == "older" else snapshot.digest()
            self.held[host] = Report(revision=snapshot.revision, digest=digest)
            return httpx2.Response(204)
        if "wait" in request.url.params:
            self.polls.put_nowait(rise := asyncio.Event())
            await rise.wait()
        report = self.held.get(host, Report())
        if host == "scaling":
            report = report.model_copy(update={"demand": {"gpu": Demand(waiting=self.waiting)}})
        return httpx2.Response(200, content=SEAL.seal_report(report, request.headers[CHALLENGE_HEADER]))


@asynccontextmanager
async def pusher_for(fake):
    """Yields the pusher, and a queue of its gateways' states at each change."""
    changes = asyncio.Queue()
    client = httpx2.AsyncClient(transport=httpx2.MockTransport(fake))
    async with asyncio.timeout(30), client, asyncio.TaskGroup() as tasks:
        pusher = gateways.SnapshotPusher(
            tasks,
            client,
            Metrics(),
            on_change=lambda: changes.put_nowait([view.state for view in pusher.views()]),
            on_gateway_ahead=lambda: None,
        )
        yield pusher, changes
        pusher.deliver(sealed(0), [])


def pods(*hosts):
    return [Target(host, f"http://{host}", ready=True) for host in hosts]


async def test_a_hung_gateway_delays_neither_the_others_nor_the_next_change(monkeypatch):
    monkeypatch.setattr(gateways, "_CALL_SECONDS", 3600)
    monkeypatch.setattr(gateways, "_POLL_SECONDS", 3600)
    fake = FakeGateways()
    async with pusher_for(fake) as (pusher, changes):
        for revision in (1, 2, 3):
            pusher.deliver(sealed(revision), pods("hung", "sound"))
            while await changes.get() != ["pending", "current"]:
                pass
            assert fake.held["sound"].revision == revision


async def test_a_stranger_at_a_gateways_address_is_reported_and_sent_no_snapshot():
    fake = FakeGateways()
    async with pusher_for(fake) as (pusher, changes):
        pusher.deliver(sealed(1), pods("stranger"))
        assert await changes.get() == ["failed"]
        assert "admin port" in pusher.views()[0].problem
        assert pusher.metrics.registry.get_sample_value("corral_operator_pushes_total") == 0


async def test_an_older_gateway_is_named_and_causes_no_new_revision():
    fake = FakeGateways()
    async with pusher_for(fake) as (pusher, changes):
        stored = sealed(1)
        pusher.deliver(stored, pods("older"))
        assert await changes.get() == ["failed"]
        assert "older release" in pusher.views()[0].problem
        assert next_revision(stored.digest, stored, pusher.last_reports()) == 1

        pusher.deliver(sealed(2), pods("older"))
        while fake.held["older"].revision != 2:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("misses", "states"), [(2, ["current"] * 2), (3, ["current", "failed", "current"])])
async def test_a_gateway_may_miss_two_reads(monkeypatch, misses, states):
    monkeypatch.setattr(gateways, "_POLL_SECONDS", 0.01)
    fake = FakeGateways()
    async with pusher_for(fake) as (pusher, changes):
        pusher.deliver(sealed(1), pods("shaky"))
        assert await changes.get() == ["current"]
        fake.misses = misses
        assert [(await changes.get())[0] for _ in states] == states


async def test_a_long_poll_brings_demand_that_changes_no_view_and_yields_to_a_push(monkeypatch):
    monkeypatch.setattr(gateways, "_POLL_SECONDS", 3600)
    fake = FakeGateways()
    async with pusher_for(fake) as (pusher, changes):
        pusher.deliver(sealed(1), pods("scaling"))
        assert await changes.get() == ["current"]
        rise = await fake.polls.get()
        fake.waiting = 7
        rise.set()
        await fake.polls.get()
        assert pusher.readings()[0].report.demand["gpu"].waiting == 7
        assert changes.empty()

        pusher.deliver(sealed(2), pods("scaling"))
        assert not pusher.readings()[0].is_current
        assert await changes.get() == ["current"]
        assert fake.held["scaling"].revision == 2


async def test_a_gateway_that_reports_no_demand_gets_no_long_poll(monkeypatch):
    monkeypatch.setattr(gateways, "_POLL_SECONDS", 0.01)
    fake, reads = FakeGateways(), asyncio.Queue()
    async with pusher_for(fake) as (pusher, _):
        pusher.on_reading = lambda: reads.put_nowait(None)
        pusher.deliver(sealed(1), pods("sound"))
        for _ in range(3):
            await reads.get()
        assert fake.polls.empty()
