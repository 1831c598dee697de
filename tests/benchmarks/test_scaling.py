"""The simulated day's accounts, and one round of the waking benchmark, whose times are not judged."""

import sys

import pytest

from benchmarks.autoscaling.__main__ import main
from benchmarks.autoscaling.day import SLOTS, STOP_SECONDS, Day
from benchmarks.autoscaling.workloads import PEAK_LOAD, requests_for
from corral_pool.snapshot import Scale
from tests.lab.processes import run
from tests.lab.tools import ROOT


def day(least, most):
    return Day(Scale(kind="StatefulSet", name="ollama", min=least, max=most), start_seconds=60)


def test_a_fixed_pool_is_paid_all_day_and_queues_beyond_its_slots():
    result = day(2, 2).play([(0, 10)] * (2 * SLOTS + 1), 3600)
    assert (result.server_hours, result.waits, result.starts) == (2, [0] * 2 * SLOTS + [10], 0)


def test_a_scaled_server_is_paid_from_its_start_until_it_has_stopped():
    result = day(0, 2).play([(100, 10), (3590, 10)], 3600)
    assert (result.waits, result.starts) == ([60, 60], 2)
    assert result.server_hours * 3600 == pytest.approx(60 + 10 + 600 + STOP_SECONDS + 10, abs=5)


def test_the_busiest_window_has_the_stated_load():
    requests = requests_for([0, 5, 1], servers=50)
    work = [sum(seconds for at, seconds in requests if at // 600 == window) for window in range(3)]
    assert [each / (600 * 50 * SLOTS) for each in work] == pytest.approx([0, PEAK_LOAD, PEAK_LOAD / 5], 0.1)


@pytest.mark.slow
def test_a_file_of_rates_gives_a_row_for_each_model_and_one_for_the_clients(tmp_path, capsys):
    (rates := tmp_path / "rates.csv").write_text("model,client,second,rate\nm,0,600,2\nm,1,43200,1\n")
    main([str(rates), "--servers", "2"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["m", "2 clients, each alone"]
    assert all(row[2].startswith("48, ") and 0 < float(row[3].split()[0]) < 0.1 for row in rows)


def test_a_file_of_something_else_is_refused(tmp_path, capsys):
    (rates := tmp_path / "rates.csv").write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit):
        main([str(rates)])
    assert "is not a day of ServeGen's rates" in capsys.readouterr().err


@pytest.mark.slow
def test_a_round_of_waking_ends_with_its_figures(may_unshare):
    table = run([sys.executable, "-m", "benchmarks.waking", "--rounds", "1"], cwd=ROOT, timeout=280)
    medians = [float(line.split(" | ")[1]) for line in table.splitlines() if line.startswith(("| R", "| S"))]
    assert len(medians) == 4 and min(medians) > 0
