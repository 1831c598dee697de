"""The ranges of `/usage`, its CSV, the terminal's tables, and the pace of `/v1/usage`."""

import asyncio
import csv
import random
from datetime import datetime
from urllib.parse import parse_qsl
from zoneinfo import ZoneInfo

import pytest
from rich.cells import cell_len

from corral_gateway import limits
from corral_gateway.access.calendar import Calendar
from corral_gateway.api.usage.export import as_csv
from corral_gateway.api.usage.pacing import Pacer
from corral_gateway.api.usage.question import read_question
from corral_gateway.api.usage.schemas import Usage, local_time
from corral_gateway.cli.columns import lay_out
from corral_gateway.errors import GatewayError

NOW = datetime.fromisoformat("2025-04-02T10:20:00Z").timestamp()


def hours(query, zone="Europe/Berlin"):
    found = read_question(parse_qsl(query, keep_blank_values=True), Calendar(ZoneInfo(zone)), NOW).query
    return [local_time(seconds, ZoneInfo(zone)) for seconds in (found.start, found.end)]


@pytest.mark.parametrize(
    ("query", "start", "end"),
    [
        ("from=&to=&by=", "03-04T00:00:00+01", "04-02T13:00:00+02"),
        ("to=2025-01-30", "01-01T00:00:00+01", "01-31T00:00:00+01"),
        ("from=2025-03-30&to=2025-03-30", "03-30T00:00:00+01", "03-31T00:00:00+02"),
        ("from=7d&to=90m", "03-26T11:00:00+01", "04-02T11:00:00+02"),
        ("from=0s", "04-02T12:00:00+02", "04-02T13:00:00+02"),
        ("from=2025-04-01t08:59:59z&to=2025-04-01T10:00:00Z", "04-01T10:00:00+02", "04-01T12:00:00+02"),
        ("from=2025-04-01T08:00:00+03:00&to=2025-04-01 10:00:01", "04-01T07:00:00+02", "04-01T11:00:00+02"),
    ],
)
def test_a_range_is_whole_hours_and_includes_its_last_date(query, start, end):
    assert hours(query) == [f"2025-{start}:00", f"2025-{end}:00"]


def test_hours_are_those_of_the_zone():
    assert hours("from=1h", "Asia/Kolkata") == ["2025-04-02T14:00:00+05:30", "2025-04-02T16:00:00+05:30"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("from=2025-02-30", "'from' takes a date"),
        ("to=7", "'to' takes a date"),
        ("from=2025-03-02&to=2025-03-01", "must be before 'to'"),
        ("from=2026-01-01", "must be before now"),
        ("from=999999999d", "1970 to 2100"),
        ("from=1d&from=2d", "more than once"),
        ("since=7d", "no parameter 'since'"),
        ("by=key,hour", "not 'hour'"),
        ("format=xml", "json or csv"),
    ],
)
def test_a_bad_parameter_is_named(query, cause):
    with pytest.raises(GatewayError, match=cause) as raised:
        hours(query)
    assert raised.value.status == 400


def test_any_text_gives_a_range_or_a_400():
    pick, calendar, statuses = random.Random(1), Calendar(ZoneInfo("Pacific/Apia")), set()
    starts = ["", "0001-01-01", "1970-01-01", "2011-12-30", "2025-03-30", "9999-12-31", "7", "9" * 9, "\0"]
    rests = ["", "", "T23:59:59", "T00:00", ".5", "Z", "+23:59", " 01:00", "-23:59", "d", "h", "\u0663"]
    for _ in range(3000):
        given = [(name, pick.choice(starts) + "".join(pick.choices(rests, k=2))) for name in ("from", "to")]
        try:
            query = read_question(given, calendar, NOW).query
            assert local_time(query.start, calendar.zone) < local_time(query.end, calendar.zone)
            statuses.add(200)
        except GatewayError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("ann@example.com", "ann@example.com"),
        ('Zoë "Z", Ü', 'Zoë "Z", Ü'),
        *((f"{sign}SUM(A1)", f"'{sign}SUM(A1)") for sign in "=+-@\uff1d"),
        (" =1", "' =1"),
        ("a;=1", "a;'=1"),
        ("\t=1\r\n\x1b", r"\t=1\r\n\x1b"),
    ],
)
def test_no_name_is_a_formula_or_a_control_in_csv(name, cell):
    row = {"user": name, "requests": 1, "prompt_tokens": 2, "completion_tokens": 3}
    text = b"".join(as_csv(Usage("", "", "", ("user",), [row]))).decode()
    assert [*csv.reader(text.splitlines())][1:] == [[cell, "1", "2", "3"]]


def test_at_any_width_each_number_is_whole_on_a_line_that_fits():
    pick = random.Random(1)
    for width in range(20, 120):
        rows = [["".join(pick.choices("ab 名\x1b", k=pick.randrange(90))), 10**power] for power in (2, 12)]
        lines = [*lay_out(["Name", "Completion tokens"], rows, width)]
        for _, number in rows:
            (line,) = [line for line in lines if f"{number:,}" in line.split()]
            assert cell_len(line) <= width


async def test_a_flood_of_polls_runs_one_at_a_time_and_lets_another_key_in():
    pacer, begun, may_end = Pacer(), [], asyncio.Event()

    def poll(account):
        async def call():
            begun.append(account)
            await may_end.wait()

        return asyncio.create_task(pacer.run(account, call))

    first, *flood = [poll("flood") for _ in range(limits.OPEN_USAGE_QUESTIONS)]
    with pytest.raises(GatewayError, match="open already"):
        await poll("flood")
    other = poll("other")
    first.cancel()  # its client leaves, but its query goes on
    await asyncio.sleep(0.05)
    assert begun == ["flood"]

    may_end.set()
    await other
    assert begun.index("other") <= 2
    for each in flood:
        each.cancel()
    await asyncio.wait(flood)
    await poll("flood")
