"""Reads the parameters of `/usage`. Pure."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import get_args

from corral_gateway.access.calendar import Calendar
from corral_gateway.errors import GatewayError
from corral_gateway.usage.records import Field, Query
from corral_pool.duration import parse_duration

_FIELDS: dict[str, Field] = {field: field for field in get_args(Field)}
_DEFAULT_DAYS = 30
_HOUR = 3600
_EARLIEST, _LATEST = -24 * _HOUR, 4_133_980_800  # the years 1970 to 2100, in any zone
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# In a URL, the + of an offset arrives as a space unless it was escaped.
_LOST_PLUS = re.compile(r"(?<=:\d\d)(\.\d+)? (?=\d\d:\d\d$)")


@dataclass(frozen=True)
class Question:
    query: Query
    as_csv: bool


def read_question(parameters: Iterable[tuple[str, str]], calendar: Calendar, now: float) -> Question:
    """An empty parameter counts as absent."""
    given: dict[str, list[str]] = {"from": [], "to": [], "by": [], "format": []}
    for name, value in parameters:
        if name not in given:
            raise GatewayError(400, f"there is no parameter {_quoted(name)}: use {', '.join(given)}")
        if value.strip():
            given[name].append(value.strip())
    since, until, form = (_single(name, given[name]) for name in ("from", "to", "format"))
    if form not in ("", "json", "csv"):
        raise GatewayError(400, f"'format' takes json or csv, not {_quoted(form)}")
    return Question(Query(*_hours(since, until, calendar, now), _fields(given["by"])), form == "csv")


def _single(name: str, values: Sequence[str]) -> str:
    if len(values) > 1:
        raise GatewayError(400, f"'{name}' is given more than once")
    return values[0] if values else ""


def _fields(lists: Sequence[str]) -> tuple[Field, ...]:
    names = dict.fromkeys(name.strip() for each in lists for name in each.split(","))
    for name in names:
        if name not in _FIELDS:
            raise GatewayError(400, f"'by' takes any of {', '.join(_FIELDS)}, not {_quoted(name)}")
    return tuple(_FIELDS[name] for name in names)


def _hours(since: str, until: str, calendar: Calendar, now: float) -> tuple[int, int]:
    """The range, widened to the ledger's whole hours."""
    end = _instant("to", until, calendar, now) if until else math.floor(now) + 1
    last_second = math.ceil(end) - 1
    if since:
        start = _instant("from", since, calendar, now)
    else:
        last_day = datetime.fromtimestamp(last_second, calendar.zone).date()
        start = calendar.start_of(last_day - timedelta(days=_DEFAULT_DAYS - 1))
    if start >= end:
        raise GatewayError(400, "the range is empty: 'from' must be before " + ("'to'" if until else "now"))
    # The gateway's own calendar remembers the present for the request path, and is left there.
    hours = Calendar(calendar.zone)
    return hours.at(start).hour, hours.at(last_second).hour + _HOUR


def _instant(name: str, text: str, calendar: Calendar, now: float) -> float:
    seconds = None
    with contextlib.suppress(ValueError, OverflowError):
        if (age := parse_duration(text)) is not None:
            seconds = now - age
        elif _DATE.fullmatch(text):  # as the end of a range, a date includes its day
            seconds = calendar.start_of(date.fromisoformat(text) + timedelta(days=name == "to"))
        elif _DATE.match(text):
            moment = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+", text.upper()))
            seconds = moment.replace(tzinfo=moment.tzinfo or calendar.zone).timestamp()
    if seconds is None:
        forms = "a date such as 2027-01-31, a time such as 2027-01-31T09:00:00Z, or an age such as 7d or 12h"
        raise GatewayError(400, f"'{name}' takes {forms}, not {_quoted(text)}")
    if not _EARLIEST <= seconds <= _LATEST:
        raise GatewayError(400, f"'{name}' must be in the years 1970 to 2100")
    return seconds


def _quoted(text: str) -> str:
    return repr(text[:60])
