"""Metrics as they were at one moment, and their text in Prometheus's format. Pure.

A family only copies numbers, so that its text can be written later, a piece at a time. prometheus-client
writes all of it in one call, and takes ten times as long.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

# The upper bounds of each histogram's buckets, but for the last.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
           30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 3600.0)  # fmt: skip
_BOUNDS = [*map(str, SECONDS), "+Inf"]

Labels = tuple[str | int, ...]


class Collector(Protocol):
    def collect(self) -> Iterable["Family"]: ...


class Family:
    """The series of one metric. Each has a value for every label, in the order of `labels`."""

    def __init__(self, kind: str, name: str, text: str, labels: Sequence[str]) -> None:
        self._name, self._labels = name, labels
        self._head = f"# HELP {name} {text}\n# TYPE {name} {kind}\n"

    def text(self) -> Iterator[str]:
        """The family's lines, in short pieces."""
        yield self._head

    def _template(self, suffix: str, value: int, **fixed: str) -> str:
        """A line for `str.format`, whose arguments are the labels' values and then the numbers."""
        fields = {label: f"{{{place}}}" for place, label in enumerate(self._labels)} | fixed
        pairs = ",".join(f'{label}="{field}"' for label, field in sorted(fields.items()))
        braced = "{{" + pairs + "}}" if pairs else ""
        return f"{self._name}{suffix}{braced} {{{len(self._labels) + value}}}\n"


class Numbers(Family):
    """A counter or a gauge."""

    def __init__(self, kind: str, name: str, text: str, labels: Sequence[str]) -> None:
        super().__init__(kind, name, text, labels)
        self._values: dict[Labels, float] = {}
        self._groups: dict[Labels, Mapping[Labels, float]] = {(): self._values}  # by their first labels

    def add(self, value: float, *labels: str) -> "Numbers":
        self._values[labels] = value
        return self

    def add_each(self, values: Mapping[Any, float], *labels: str) -> None:
        """Adds a series for each key of `values`, which is a tuple of the remaining labels."""
        self._groups[labels] = dict(values)

    def text(self) -> Iterator[str]:
        yield from super().text()
        line = self._template("", 0).format
        for first, values in self._groups.items():
            for rest, value in values.items():
                yield line(*map(_escaped, first + rest), float(value))


class Histograms(Family):
    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        super().__init__("histogram", name, text, labels)
        self._series: list[tuple[Labels, tuple[int, ...], float]] = []

    def add(self, counts: Iterable[int], total: float, *labels: str) -> None:
        """`counts` has what fell into each bucket alone."""
        self._series.append((labels, tuple(counts), total))

    def text(self) -> Iterator[str]:
        yield from super().text()
        buckets = "".join(self._template("_bucket", place, le=bound) for place, bound in enumerate(_BOUNDS))
        lines = buckets + self._template("_count", len(SECONDS)) + self._template("_sum", len(_BOUNDS))
        for labels, counts, total in self._series:
            yield lines.format(*map(_escaped, labels), *map(float, itertools.accumulate(counts)), total)


def counter(name: str, text: str, *labels: str) -> Numbers:
    return Numbers("counter", f"corral_{name}_total", text, labels)


def gauge(name: str, text: str, *labels: str) -> Numbers:
    return Numbers("gauge", f"corral_{name}", text, labels)


def histogram(name: str, text: str, *labels: str) -> Histograms:
    return Histograms(f"corral_{name}_seconds", text, labels)


@lru_cache(maxsize=4096)
def _escaped(label: str | int) -> str:
    return str(label).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
