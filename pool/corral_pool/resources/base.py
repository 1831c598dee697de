"""The parts from which specs are built, each read the same way here and by the API server."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, core_schema

DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


@dataclass(frozen=True)
class Matches:
    """A string check that the API server makes too, so the pattern must mean the same in RE2."""

    pattern: str
    longest: int
    advice: str

    def check(self, text: str) -> str:
        if len(text) > self.longest:
            raise ValueError(f"may have at most {self.longest} characters")
        if not re.fullmatch(self.pattern, text):
            raise ValueError(self.advice)
        return text

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "pattern": f"^{self.pattern}$", "maxLength": self.longest}

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return self.schema()


def whole(value: object) -> object:
    """Makes a whole float an int, since to the API server 8192.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_LARGEST = 2**31 - 1
Count = Annotated[int, Field(ge=0, le=_LARGEST), BeforeValidator(whole)]
Size = Annotated[int, Field(ge=1, le=_LARGEST), BeforeValidator(whole)]
ObjectName = Annotated[
    str,
    Matches(
        rf"{DNS_LABEL}(\.{DNS_LABEL})*",
        253,
        "must be lower-case letters, digits, '-' and '.', with a letter or digit at each end",
    ),
]


class Spec(BaseModel):
    """Reads values as the API server does: no coercion, no unknown field, and null means absent."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        strict=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )
    cel_rules: ClassVar[tuple[Mapping[str, str], ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, written: object) -> object:
        if not isinstance(written, Mapping):
            return written
        known = {field.alias for field in cls.model_fields.values()}
        return {name: value for name, value in written.items() if value is not None or name not in known}
