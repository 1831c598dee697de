"""The duration fields of a spec: text or whole seconds, checked the same here and by the API server."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from corral_pool.duration import duration_pattern, parse_duration
from corral_pool.resources.base import whole

_MOST_SECONDS = 999_999_999  # when written as a number
_CEILING_SECONDS = 200 * 365 * 86400.0  # Go, and so Ollama, cannot count past 292 years
_LONGEST = 80  # it bounds the cost of the CEL rule


@dataclass(frozen=True)
class _Seconds:
    forever: bool = False  # whether -1 is allowed
    positive: bool = False  # whether 0 is refused

    @property
    def _least(self) -> int:
        return -1 if self.forever else 0

    @property
    def _pattern(self) -> str:
        return f"^({self._least}|0|{duration_pattern()})$"

    @property
    def _advice(self) -> str:
        advice = "must be a duration such as 90s, 1h30m or 1d, or whole seconds without quotes"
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
        if isinstance(written, str) and len(written) <= _LONGEST:
            if written in ("0", str(self._least)):
                return float(written)
            if (seconds := parse_duration(written)) is not None:
                return min(seconds, _CEILING_SECONDS)
        raise ValueError(self._advice)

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
