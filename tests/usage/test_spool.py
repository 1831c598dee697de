"""Usage that outlives its gateway while the ledger is away, and how long a stop waits."""

import asyncio
import errno
import os
import signal
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.app import serve
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.storage.location import identity
from corral_gateway.usage.meter import Meter
from corral_gateway.usage.records import Batch
from corral_gateway.usage.spool import Spool
from corral_pool.snapshot import Endpoint, Server, Snapshot
from tests.gateway.pools import HELLO
from tests.lab.processes import wait_for
from tests.sessions.storage import sql
from tests.usage.ledgers import HOUR, row
from tests.usage.seeded import ZONE
from tests.usage.test_ledger_remote import SEAL, remote, under_operator
from tests.usage.test_meter import IN_POD, FailingLedger


@pytest.fixture
def spool(tmp_path):
    with ExitStack() as stack:

        def open_one(ledger=b"one", folder=tmp_path):
            stack.callback((opened := Spool(folder, lambda: ledger)).close)
            return opened

        yield open_one


def meter_of(ledger, spool):
    return Meter(ledger, Calendar(ZONE), lambda: 1, spool)


async def send_leftovers(ledger, spool):
    """Does what a gateway that starts with the folder does."""
    meter = meter_of(ledger, spool)
    await meter._backlog.take_leftovers()
    await meter.drain()


def test_a_replay_counts_all_that_was_saved_and_nothing_twice(spool, tmp_path, monkeypatch):
    monkeypatch.setattr("corral_gateway.usage.backlog._BATCH_ROWS", 2)
    monkeypatch.setattr(os, "fsync", lambda _: None)

    async def check(events):
        ledger, used, saved = FailingLedger(), 0, 0
        meter = meter_of(ledger, first := spool())
        for number, event in enumerate(events):
            if event == "exchange":
                await meter._exchange(ledger)
            elif event == "tick":
                await meter._backlog.update_spool(must_save=meter.is_away)
                saved = used if meter.is_away else saved
            elif event in ("before", "after", None):
                ledger.fault = event
            else:  # a bit for each request, so that one that counts twice shows
                meter.record(Caller("ann"), event, "gpu", 1, 4**number, 0)
                used += 4**number
        first.close()
        ledger.fault = None
        await send_leftovers(ledger, second := spool())
        second.close()
        assert (ledger.tokens() & saved, ledger.tokens() & ~used) == (saved, 0)
        assert not [*tmp_path.iterdir()]

    @settings(max_examples=200)
    @given(
        st.lists(st.sampled_from([*"abcde", "before", "after", None, *["exchange", "tick"] * 3]), max_size=40)
    )
    def run(events):
        asyncio.run(check(["after", *events]))

    run()


async def test_only_a_whole_file_of_an_ended_gateway_goes_and_only_to_its_ledger(spool, tmp_path, caplog):
    ledger, live, ended, newer, damaged = FailingLedger(), spool(), spool(), spool(), spool()
    for each in (live, ended, newer, damaged):
        assert await each.save([Batch("w", 1, [row(7, user="\ud800\n")])])
    assert ended.path.stat().st_mode & 0o777 == 0o600
    for each in (ended, newer, damaged):
        each.close()
    newer.path.write_bytes(newer.path.read_bytes().replace(b'"format":1', b'"format":2'))
    damaged.path.write_bytes(damaged.path.read_bytes()[:-9])
    ended.path.with_suffix(".part").write_bytes(b'{"form')

    await send_leftovers(ledger, spool(b"another"))
    assert not ledger.totals and "is for another database" in caplog.text
    await send_leftovers(ledger, spool())
    assert ledger.tokens() == 14  # for the key, and for the person
    assert {*tmp_path.iterdir()} == {live.path, newer.path, damaged.path}
    assert "format of another release" in caplog.text


async def test_a_batch_that_the_ledger_may_have_forgotten_goes_to_the_log(spool, caplog):
    ledger, ended = FailingLedger(), spool()
    await ended.save([Batch("w", 1, [row(5, HOUR - 30 * 86400)]), Batch("w", 2, [row(7)])])
    ended.close()
    await send_leftovers(ledger, spool())
    assert (ledger.tokens(), caplog.text.count("has not confirmed"), ended.path.exists()) == (7, 1, False)


@pytest.mark.parametrize("fault", ["no folder", "full", "goes with the Pod"])
async def test_usage_that_is_not_safe_on_disk_goes_to_the_log(spool, tmp_path, monkeypatch, caplog, fault):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        (tmp_path / "data").touch()
    elif fault == "full":
        monkeypatch.setattr(os, "fsync", fail)
    ledger, in_pod = FailingLedger(), "Pod" in fault
    ledger.fault, meter = "before", meter_of(ledger, spool(folder=tmp_path / "data"))
    meter.record(Caller("ann"), "m", "gpu", 1, 3, 4)
    await meter.drain(asyncio.sleep(0), folder_lasts=not in_pod)
    assert caplog.text.count("has not confirmed") == 1
    assert meter.is_on_disk == ("Cannot keep" not in caplog.text) == bool([*tmp_path.glob("*/*")]) == in_pod


async def test_a_second_signal_cuts_a_call_in_flight(spool, monkeypatch):
    monkeypatch.setattr(serve, "_LAST_CALL_SECONDS", 0)
    clients = SimpleNamespace(force_exit=False)

    async def hang(batch):
        clients.force_exit = True
        await asyncio.Event().wait()

    meter = meter_of(SimpleNamespace(exchange=hang), own := spool())
    meter.record(Caller("ann"), "m", "gpu", 1, 3, 4)
    await meter.drain(serve._wait_for_second_signal(clients))
    assert own.path.exists()


def test_a_database_is_the_same_with_a_new_password_and_with_no_other_change():
    assert identity("postgres://u:old@h/d") == identity("postgresql://u:new@h/d?sslmode=require&password=x")
    others = ["u@h/d", "v@h/d", "u@i/d", "u@h:1/d", "u@h/e", "u@h/d?options=-csearch_path%3Ds"]
    assert len({identity(f"postgres://{each}") for each in others}) == len(others)


async def test_a_gateway_with_no_database_needs_no_home_folder(monkeypatch):
    def fail():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr("pathlib.Path.home", fail)
    given = {"endpoints": ("http://127.0.0.1:1",), "no_sessions": True}
    await Gateway(Settings(**given, no_usage=True)).aclose()
    with pytest.raises(CannotStart, match="set XDG_DATA_HOME"):
        Gateway(Settings(**given))


async def test_a_pod_waits_while_the_ledgers_gateway_has_an_address(monkeypatch):
    monkeypatch.setattr(limits, "USAGE_DRAIN_SECONDS", (0, 0))
    monkeypatch.setattr(serve, "_LOOKUP_SECONDS", 0)
    answers = [True, False, False, True, False, False, False]

    async def look_up(host, port):
        assert host == "corral-sessions"
        if answers and not answers.pop(0):
            raise socket.gaierror
        return ["an address"]

    async with remote("http://corral-sessions:2330") as ledger:
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
        meter = SimpleNamespace(ledger=ledger, is_wait_futile=False, is_on_disk=True)
        await serve._wait_for_ledger(meter, time.monotonic() + 900, in_pod=False)
        assert len(answers) == 7
        await serve._wait_for_ledger(meter, time.monotonic() + 900, in_pod=True)
        assert not answers
        await serve._wait_for_ledger(meter, time.monotonic(), in_pod=True)  # the grace ends it too


def test_real_gateways_lose_nothing_to_a_kill_or_a_stop_in_an_outage(tmp_path, fake):
    pool = Endpoint(name="one", servers=(Server(name="one", url=fake(loaded=["m:latest"]).url),), parallel=1)
    (tmp_path / "snapshot").write_bytes(SEAL.seal_snapshot(Snapshot(revision=1, endpoints=(pool,))))
    keeper = under_operator(tmp_path / "keeper", "--no-sessions")
    flags = ["--snapshot-file", "snapshot", "--allow-anonymous", "--no-sessions", "--usage-url", keeper.url]
    killed, stopped, cut, pod, successor = [
        under_operator(tmp_path, *flags, env=env) for env in ({}, {}, {}, IN_POD, {})
    ]

    def chat(gateway):
        body = {"model": "m", "messages": HELLO}
        wait_for(lambda: client.post(f"{gateway.url}/api/chat", json=body).is_success, "an answer")

    def files():
        return [*tmp_path.glob("data/corral/*.jsonl")]

    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(trust_env=False, verify=False, timeout=60))
        for gateway in (killed, stopped, cut, pod):
            stack.enter_context(gateway)
        chat(killed)
        wait_for(files, "the usage to be on disk")
        killed.kill()

        chat(stopped)
        chat(stopped)
        stopped.stop(120)
        assert (stopped.returncode, "Unsent usage stays in" in stopped.log()) == (0, True)

        with socket.create_server(("127.0.0.1", keeper.port)):  # it never answers
            chat(cut)
            os.kill(cut.pid, signal.SIGINT)
            cut.stop(120)
        assert (cut.returncode, "Unsent usage stays in" in cut.log()) == (0, True)

        chat(pod)
        pod.wait_for(lambda: "Usage waits" in pod.log(), "a failed call")
        pod._child.terminate()
        pod.wait_for(lambda: "Waiting for the ledger" in pod.log(), "the stop to wait")
        stack.enter_context(keeper)
        assert pod.wait(120) == 0

        stack.enter_context(successor)
        wait_for(lambda: not files(), "the files to be sent")
        stored = "SELECT sum(requests), sum(prompt_tokens), sum(completion_tokens) FROM corral_usage"
        assert sql(str(keeper.cwd / "data/corral/sessions.db"), stored) == [(5, 55, 15)]
        for gateway in (killed, stopped, cut, pod, successor):
            assert "Traceback" not in gateway.log() and "has not confirmed" not in gateway.log()
