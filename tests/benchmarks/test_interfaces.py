"""Every case of the interfaces benchmark, small and once, through a real gateway. Times are not judged."""

from benchmarks.interfaces.cases import FAMILIES, NAMES
from benchmarks.interfaces.report import CORRAL, report
from benchmarks.interfaces.run import Plan, run
from tests.lab.corral import COMMANDS


async def test_each_case_passes_its_check_and_gets_a_row(tmp_path, capsys):
    builds = {CORRAL: COMMANDS / "corral"}
    plan = Plan(builds, NAMES, [0.1], seed=2, rounds=1, seconds=0, idle_seconds=0.05, has_router=False)

    report(await run(plan, tmp_path))

    labels = [row.split(" | ")[0].removeprefix("| ") for row in capsys.readouterr().out.splitlines()]
    expected = [case.label for family in FAMILIES.values() for case in family.cases.values()]
    assert [label for label in labels if label in expected] == expected
