"""A reply about usage as JSON or CSV. It comes in pieces, so that a large one holds up no request. Pure."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

import msgspec

from corral_gateway.api.text import escape_controls
from corral_gateway.api.usage.schemas import Usage
from corral_gateway.usage.records import COUNTS, Row

_ROWS_AT_ONCE = 1000
# Where a spreadsheet would begin a formula. In many locales it starts a new cell at a semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def as_json(usage: Usage) -> Iterator[bytes]:
    # Within a JSON string, these quotes would be escaped.
    head, opening, tail = msgspec.json.encode(msgspec.structs.replace(usage, rows=[])).partition(b'"rows":[')
    yield head + opening
    for index, rows in enumerate(_slices(usage.rows)):
        yield (b"," if index else b"") + msgspec.json.encode(rows)[1:-1]
    yield tail


def as_csv(usage: Usage) -> Iterator[bytes]:
    names = [*usage.by, *COUNTS]
    yield _lines([names])
    for rows in _slices(usage.rows):
        yield _lines([_cell(row[name]) for name in names] for row in rows)


def _slices(rows: list[Row]) -> Iterator[list[Row]]:
    return (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))


def _lines(rows: Iterable[Iterable[str | int]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _cell(value: str | int) -> str | int:
    return value if isinstance(value, int) else _FORMULA.sub("'", escape_controls(value))
