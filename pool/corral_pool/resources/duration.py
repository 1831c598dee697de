"""Lengths of time, written as Go and Ollama write them and read as seconds."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from corral_pool.resources.base import whole

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_UNIT = "|".join(_SECONDS_IN)
_NUMBER = r"[0-9]{1,6}(?:\.[0-9]{1,9})?"
# Hours come first and once, which keeps the sum within the 292 years that Go can count.
_TERMS = f"{_NUMBER}({_UNIT})({_NUMBER}({_UNIT.removesuffix('|h')})){{0,3}}"
_MOST_SECONDS = 999_999_999
_LONGEST = 80  # more than the pattern allows; it bounds the cost of the CEL rule


@dataclass(frozen=True)
class _Seconds:
    forever: bool = False  # whether -1 is allowed
    positive: bool = False  # whether 0 is refused

    @property
    def _least(self) -> int:
        return -1 if self.forever else 0

    @property
    def _pattern(self) -> str:
        return f"^({self._least}|0|{_TERMS})$"

    @property
    def _advice(self) -> str:
        advice = "must be a duration such as 90s, 30m or 1h30m, or whole seconds without quotes"
        if self.positive:
            return f"{advice}, and above 0"
        return advice + ("; -1 is for ever" if self.forever else "")

    def read(self, written: object) -> float:
        seconds = self._seconds(written)
        if self.positive and not seconds:
            raise ValueError(self._advice)
        return seconds

    def _seconds(self, written: object) -> float:
        written = whole(written)
        if type(written) is int and self._least <= written <= _MOST_SECONDS:
            return float(written)
        if not isinstance(written, str) or not re.fullmatch(self._pattern, written):
            raise ValueError(self._advice)
        terms = re.findall(f"({_NUMBER})({_UNIT})", written)
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in terms) if terms else float(written)

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self.read)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        least, text_rule = (1, "self.matches('[1-9]')") if self.positive else (self._least, "true")
        rule = f"type(self) == int ? self >= {least} && self <= {_MOST_SECONDS} : {text_rule}"
        return {
            "x-kubernetes-int-or-string": True,
            "maxLength": _LONGEST,
            "pattern": self._pattern,
            "x-kubernetes-validations": [{"rule": rule, "message": self._advice}],
        }


Duration = Annotated[float, _Seconds()]
PositiveDuration = Annotated[float, _Seconds(positive=True)]
DurationOrForever = Annotated[float, _Seconds(forever=True)]
