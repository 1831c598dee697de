"""The ledger's rows as CSV. Pure."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from corral_gateway.api.text import escape_controls
from corral_gateway.api.usage.schemas import COUNTS
from corral_gateway.usage.records import Row

# Where a spreadsheet would begin a formula. In many locales it starts a new cell at a semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def as_csv(by: Sequence[str], rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*by, *COUNTS])
    for row in rows:
        writer.writerow([*(_cell(str(row[field])) for field in by), *(row[count] for count in COUNTS)])
    return text.getvalue().encode()


def _cell(name: str) -> str:
    return _FORMULA.sub("'", escape_controls(name))
