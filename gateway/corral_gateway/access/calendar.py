"""Where the hours, days and months of one time zone begin. Times are seconds since 1970."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Literal

Period = Literal["day", "month"]

_QUARTER_HOUR = 900  # every zone's hours begin on a multiple of this


@dataclass(frozen=True, slots=True)
class Moment:
    """The hour, the day and the month that a time lies in."""

    hour: int  # its start
    until: int  # before this, nothing here changes
    names: dict[Period, str]  # such as 2027-01-31 and 2027-01
    ends: dict[Period, float]


class Calendar:
    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self._quarter, self._moment = 0, self._compute(0)

    def at(self, now: float) -> Moment:
        if (quarter := int(now // _QUARTER_HOUR)) != self._quarter:
            self._quarter, self._moment = quarter, self._compute(quarter * _QUARTER_HOUR)
        return self._moment

    def start_of(self, day: date) -> int:
        return int(datetime.combine(day, time(), self.zone).timestamp())

    def _compute(self, seconds: int) -> Moment:
        local = datetime.fromtimestamp(seconds, self.zone)
        day = local.date()
        next_month = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
        return Moment(
            seconds - 60 * local.minute,
            seconds + _QUARTER_HOUR,
            {"day": day.isoformat(), "month": day.isoformat()[:7]},
            {"day": self.start_of(day + timedelta(days=1)), "month": self.start_of(next_month)},
        )
