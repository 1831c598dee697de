"""Writes docs/values.md from the comments in values.yaml: python -m tests.chart.values_page

A value with a comment above it is a row. One without must be a group of such values.
"""

import json
from itertools import takewhile

import yaml

from tests.lab.tools import ROOT

VALUES = ROOT / "charts/corral/values.yaml"
PAGE = ROOT / "docs/values.md"

_HEAD = """\
# Chart values

A misspelt or mistyped value is refused, with its name. `python -m tests.chart.values_page` writes this page
from `charts/corral/values.yaml`.

| Value | Default | Meaning |
|---|---|---|
"""


def page(text):
    return _HEAD + "".join(_rows(yaml.compose(text), yaml.safe_load(text), text.splitlines(), ""))


def _rows(group, defaults, lines, prefix):
    for key, value in group.value:
        name, default = prefix + key.value, defaults[key.value]
        above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = [line.removeprefix("# ") for line in takewhile(lambda line: line.startswith("#"), above)]
        if comment:
            cells = (f"`{name}`", f"`{json.dumps(default)}`", " ".join(reversed(comment)))
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"
        elif default and isinstance(default, dict):
            yield from _rows(value, default, lines, f"{name}.")
        else:
            raise ValueError(f"{name} needs a comment in values.yaml")


if __name__ == "__main__":
    PAGE.write_text(page(VALUES.read_text()))
