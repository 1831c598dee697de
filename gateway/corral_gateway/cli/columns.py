"""Rows as plain text that fits a terminal. Unlike Rich's tables, it never cuts a number. Pure."""

import itertools
import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from corral_gateway.api.text import escape_controls

# Text may be folded. A number is not, and nor are the lines of a list.
Cell = str | int | list[str]

_GAP = "  "
_NARROWEST_TEXT = 12


def terminal_width() -> int:
    """Unbounded for a pipe, so that a row stays on its line."""
    return shutil.get_terminal_size((sys.maxsize, 0)).columns


def lay_out(names: Sequence[str], rows: Sequence[Sequence[Cell]], width: int) -> Iterator[str]:
    """The lines of a table, or of one paragraph for each row where a table cannot fit."""
    table = [[_lines(cell) for cell in row] for row in (names, *rows)]
    columns = range(len(names))
    widths = [max(cell_len(line) for row in table for line in row[at]) for at in columns]
    foldable = [at for at in columns if all(isinstance(row[at], str) for row in rows)]
    is_number = [any(isinstance(row[at], int) for row in rows) for at in columns]
    while sum(widths) + len(_GAP) * (len(names) - 1) > width:
        widest = max(foldable, key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _NARROWEST_TEXT:
            yield from _paragraphs(names, table[1:], width)
            return
        widths[widest] -= 1
    for row in table:
        cells = ([part for line in row[at] for part in _folded(line, widths[at])] for at in columns)
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            yield _GAP.join(map(_padded, parts, widths, is_number)).rstrip()


def _lines(cell: Cell) -> list[str]:
    if isinstance(cell, int):
        return [f"{cell:,}"]
    return [escape_controls(line) or "-" for line in ([cell] if isinstance(cell, str) else cell or [""])]


def _folded(line: str, width: int) -> list[str]:
    return [line] if cell_len(line) <= width else chop_cells(line, width)


def _padded(text: str, width: int, is_number: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if is_number else text + padding


def _paragraphs(names: Sequence[str], rows: Sequence[Sequence[list[str]]], width: int) -> Iterator[str]:
    for index, row in enumerate(rows):
        if index:
            yield ""
        for name, cell in zip(names, row, strict=True):
            for text in cell:
                line = f"{name}:"
                for word in text.split(" "):  # the terminal would break a line within a number
                    if cell_len(f"{line} {word}") > width:
                        yield line
                        line = " "
                    line += f" {word}"
                yield line
