"""The request log while standard output fails."""

import asyncio
import json
import os
import resource
import sys
from contextlib import ExitStack, closing

import pytest

from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.request_log import RequestLog
from tests.gateway.pools import Pool, endpoint
from tests.lab.processes import wait_for
from tests.telemetry.observing import collected, logged

DROPPED = "corral_request_log_dropped_total"


@pytest.mark.parametrize("room", [0, 1, 40])
def test_lines_that_do_not_fit_on_the_disk_are_counted_and_the_rest_stay_whole(serve, fake, room):
    pool = serve(endpoint("a", fake()))

    def ask():
        return pool.chat().headers["x-request-id"]

    first = ask()
    logged(pool, 1)
    usual = resource.prlimit(pool.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pool.pid, resource.RLIMIT_FSIZE, (pool.log_file.stat().st_size + room, usual[1]))
    cut = [ask()] if room else []
    for count in (1, 2):
        ask()
        wait_for(lambda: pool.metric(DROPPED) == count, "the line to be counted", 10)  # noqa: B023
    resource.prlimit(pool.pid, resource.RLIMIT_FSIZE, usual)
    expected = [first, *cut, ask()]
    assert [line["id"] for line in logged(pool, len(expected))] == expected
    assert pool.metric(DROPPED) == 2


def test_the_log_goes_on_when_its_pipe_gets_a_new_reader(tmp_path, fake):
    os.mkfifo(pipe := tmp_path / "stdout")

    def new_reader():
        return os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)

    pool = Pool(tmp_path, [endpoint("a", fake())])
    pool.command = ["sh", "-c", 'exec "$@" > stdout', "sh", *pool.command]
    with ExitStack() as stack:
        with new_reader():
            stack.enter_context(pool)
            pool.http.get("/api/version").raise_for_status()  # by now it has printed its banner
        assert pool.chat().is_success
        wait_for(lambda: pool.metric(DROPPED), "the line to be counted", 10)
        reader = stack.enter_context(new_reader())
        id = pool.chat().headers["x-request-id"]
        wait_for(lambda: id.encode() in (reader.read() or b""), "the next line", 10)


@pytest.fixture
async def log_to(monkeypatch):
    with ExitStack() as stack:

        def start(file):
            monkeypatch.setattr(sys, "stdout", stack.enter_context(open(file, "w")))  # noqa: PTH123
            return stack.enter_context(closing(RequestLog()))

        yield start


def add(log, count):
    for number in range(count):
        log.add(Entry(0, str(number), "ann", "/api/chat", 200))


def dropped(log):
    return collected(log)[0].value


async def test_a_full_pipe_that_does_not_block_loses_nothing(log_to):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with os.fdopen(reading, "rb") as reader:
        log = log_to(writing)
        add(log, 5000)
        await asyncio.sleep(0.4)
        assert [json.loads(reader.readline())["id"] for _ in range(5000)] == [*map(str, range(5000))]
        assert dropped(log) == 0


async def test_every_line_for_a_full_device_is_counted(log_to):
    log = log_to("/dev/full")
    for total in (3, 6):
        add(log, 3)
        await asyncio.to_thread(wait_for, lambda: dropped(log) == total, "the lines to be counted", 10)  # noqa: B023
    assert dropped(log) == 6
