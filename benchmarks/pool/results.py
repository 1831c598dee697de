"""What was measured, and its tables."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from benchmarks.pool.contestants import BEST

YARDSTICKS = (BEST, "herd", "herd-tagged")


@dataclass(frozen=True)
class Run:
    first_turns: Sequence[float]  # seconds to the first token
    follow_ups: Sequence[float]
    short: int  # turns that ended before their limit of tokens
    loads: int
    served: Sequence[int]  # requests, by server

    @property
    def figure(self) -> float:
        return mean(self.follow_ups)

    @property
    def with_first_turns(self) -> float:
        return mean([*self.first_turns, *self.follow_ups])

    def __str__(self) -> str:
        return (
            f"{self.figure:.2f} s, {self.with_first_turns:.2f} s with first turns, {self.loads} loads, "
            f"{' + '.join(map(str, self.served))} requests"
        )


@dataclass(frozen=True)
class Step:
    """One workload in one round, as each contestant ran it."""

    workload: str
    after: str
    runs: Mapping[str, Run]


def table(title: str, steps: Sequence[Step], group: Callable[[Step], str]) -> list[list[object]]:
    """A head, and a row for each group of steps and each contestant. Every run has the same weight."""
    groups: defaultdict[str, list[Step]] = defaultdict(list)
    for step in steps:
        groups[group(step)].append(step)
    yardsticks = [name for name in YARDSTICKS if name in steps[0].runs]
    head = [title, "Placement", "First token, s", *(f"÷ {name}" for name in yardsticks)]
    rows: list[list[object]] = [[*head, "With first turns, s", "Each run, s", "Loads", "Short turns"]]
    for label, members in sorted(groups.items()):
        by_name = {name: [step.runs[name] for step in members] for name in members[0].runs}
        figures = {name: mean(run.figure for run in runs) for name, runs in by_name.items()}
        rows += (
            [
                label,
                name,
                f"{figures[name]:.2f}",
                *(f"{figures[name] / figures[other]:.2f}" for other in yardsticks),
                f"{mean(run.with_first_turns for run in runs):.2f}",
                ", ".join(f"{run.figure:.2f}" for run in runs),
                ", ".join(str(run.loads) for run in runs),
                sum(run.short for run in runs),
            ]
            for name, runs in by_name.items()
        )
    return rows


def tables(steps: Sequence[Step]) -> list[list[list[object]]]:
    return [
        table("Workload", steps, lambda step: step.workload),
        table("Shift", steps, lambda step: f"{step.workload} after {step.after}"),
        table("Workloads", steps, lambda _: "all"),
    ]
