"""The one grammar for lengths of time, such as `90s`, `1h30m` or `1d`: Go's, with days added."""

import re
from collections.abc import Collection

SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
GO_UNITS = tuple(unit for unit in SECONDS_IN if unit != "d")
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"


def duration_pattern(units: Collection[str] = SECONDS_IN) -> str:
    """The grammar as a regular expression that means the same in Python and in Kubernetes' RE2."""
    return f"({_NUMBER}({'|'.join(units)}))+"


def parse_duration(text: str, units: Collection[str] = SECONDS_IN) -> float | None:
    """The seconds that `text` stands for, or None if it is not a duration in these units."""
    if not re.fullmatch(duration_pattern(units), text):
        return None
    terms = re.findall(f"({_NUMBER})([^0-9]+)", text)
    return sum(float(number) * SECONDS_IN[unit] for number, unit in terms)
