"""The results as Markdown: a table for each family, with a figure for each size in every cell."""

from collections.abc import Callable, Mapping
from itertools import groupby
from statistics import median

from benchmarks.common.report import print_table
from benchmarks.interfaces.cases import FAMILIES, Family
from benchmarks.interfaces.run import Result, Results

CORRAL, PEER, ROUTER = "corral", "peer", "vllm-router"
Column = Callable[[Mapping[str, Result], str], str]  # from a family's results at one size, and a case


def _cpu(results: Mapping[str, Result], case: str, site: str) -> float | None:
    samples = results[case].cpu_seconds.get(site) if case in results else None
    return median(samples) if samples else None


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 1 if seconds >= 0.001 else 2}f}"


def _columns(family: Family) -> dict[str, Column]:
    def ratio(other: Callable[[str], str], site: str) -> Column:
        def cell(results: Mapping[str, Result], case: str) -> str:
            ours, theirs = _cpu(results, case, CORRAL), _cpu(results, other(case), site)
            return f"{ours / theirs:.2f}" if ours and theirs else ""

        return cell

    def stall(site: str) -> Column:
        def cell(results: Mapping[str, Result], case: str) -> str:
            if not (stalls := results[case].stalls.get(site)):
                return ""
            wall, cpu = (median(each) * 1e3 for each in zip(*stalls, strict=True))
            return f"{wall:.0f} ({cpu:.0f})"

        return cell

    return {
        "CPU, ms": lambda results, case: _milliseconds(_cpu(results, case, CORRAL)),
        "÷ vllm-router": ratio(lambda case: family.cases[case].routed, ROUTER),
        "÷ plain twin": ratio(lambda case: family.cases[case].twin, CORRAL),
        "Stall (its CPU), ms": stall(CORRAL),
        "÷ peer": ratio(lambda case: case, PEER),
        "Peer's stall": stall(PEER),
    }


def report(results: Results) -> None:
    for name, keys in groupby(results, key=lambda key: key[0]):
        family, by_size = FAMILIES[name], {size: results[name, size] for _, size in keys}
        cases = [*next(iter(by_size.values()))]
        columns = {
            title: [
                " / ".join(filter(None, (cell(each, case) for each in by_size.values()))) for case in cases
            ]
            for title, cell in _columns(family).items()
        }
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        head = f"{family.title}: {' / '.join(map(family.unit, by_size))}"
        labels = [family.cases[case].label for case in cases]
        print_table([head, *columns], zip(labels, *columns.values(), strict=True))
        print()
